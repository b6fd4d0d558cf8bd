import pytest

from edgemake.commands.sweep.timing import combine
from edgemake.evaluate.metrics import SPEED


def run(rate, error=1.0):
    return {SPEED.name: rate, SPEED.error: error}


def test_a_single_run_keeps_its_own_error():
    assert combine({1: [run(100)], 2: [run(200, 3)]}, {1: "a", 2: "b"}) == {
        1: run(100),
        2: run(200, 3),
    }


def test_the_spread_among_equal_kernels_widens_every_error():
    runs = {1: [run(100)], 2: [run(110)], 3: [run(200)]}
    found = combine(runs, {1: "a", 2: "a", 3: "b"})
    assert not SPEED.ties(runs[1][0], runs[2][0]) and SPEED.ties(found[1], found[2])
    assert found[3][SPEED.error] == pytest.approx(200 * 0.0674, rel=0.05)
    assert SPEED.beats(found[3], found[2])


def test_a_points_speed_is_the_median_of_its_runs():
    assert combine({1: [run(40), run(101), run(100)]}, {1: "a"})[1][SPEED.name] == 100


def test_a_file_that_was_not_timed_has_no_speed():
    assert combine({1: [run(None, None)]}, {1: "a"}) == {1: run(None, None)}
