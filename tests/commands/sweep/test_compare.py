from hypothesis import given
from hypothesis import strategies as st

from edgemake.commands.sweep.compare import compare, dominates, pareto_front
from edgemake.commands.sweep.goal import Goal
from edgemake.commands.sweep.results import Point
from edgemake.evaluate.metrics import KL, SIZE, SPEED, parse_constraint


def points(*rows, error=0.0):
    return [
        Point(
            number,
            {},
            (),
            "built",
            metrics={SIZE.name: size, KL.name: kl, KL.error: error, SPEED.name: speed},
            sha256=str((size, kl, speed)),
        )
        for number, (size, kl, speed) in enumerate(rows, 1)
    ]


ROWS = st.lists(st.tuples(*[st.integers(1, 6)] * 3), min_size=1, max_size=12)


@given(ROWS)
def test_without_errors_the_front_is_the_textbook_one(rows):
    def beaten(row):
        return any(r != row and r[0] <= row[0] and r[1] <= row[1] and r[2] >= row[2] for r in rows)

    assert pareto_front(points(*rows)) == {i for i, row in enumerate(rows, 1) if not beaten(row)}


@given(ROWS, st.floats(0, 1))
def test_a_point_off_the_front_is_dominated_by_one_on_it(rows, error):
    found = points(*rows, error=error)
    front = [point for point in found if point.number in pareto_front(found)]
    assert front
    assert all(
        any(dominates(each, point) for each in front) for point in found if point not in front
    )


def test_a_gain_within_the_error_is_a_tie_and_earns_no_place_on_the_front():
    found = points((90, 0.40, 9), (120, 0.39, 9), (150, 0.30, 9), (90, 0.40, 9), error=0.01)
    judged, choice = compare(found, Goal(KL, (parse_constraint("size_mb <= 120"),)))
    assert [point.front for point in judged] == [True, False, True, True]
    assert [point.ranks["kl"] for point in judged] == [2, 2, 1, 2]
    assert [point.same_as for point in judged] == [None, None, None, 1]
    assert [point.excluded for point in judged] == [(), (), ("size_mb<=120",), ()]
    assert (choice.point, choice.ties) == (2, (1, 4))


def test_float_models_tie_whatever_their_rounding_noise():
    judged, choice = compare(points((95, 0.0, 9), (90, 3e-8, 9), error=1e-9), Goal(KL, ()))
    assert [point.ranks["kl"] for point in judged] == [1, 1]
    assert (choice.point, choice.ties) == (2, (1,))


def test_the_objective_knows_which_way_is_better():
    found = points((90, 0.5, 100), (95, 0.2, 300), (99, 0.1, 200))
    assert [compare(found, Goal(best, ()))[1].point for best in (SIZE, SPEED, KL)] == [1, 2, 3]
    assert compare(found, Goal(KL, (parse_constraint("size_mb<90"),)))[1].point is None
