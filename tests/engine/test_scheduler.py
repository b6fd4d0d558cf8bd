import os
import pty
import signal
from dataclasses import replace

import psutil
import pytest

from edgemake.engine import machine, pool, progress
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Failure, Output, Stage, Step
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, VerificationError

ONE_AT_A_TIME = ["start a", "end a", "start b", "end b"]


def test_outcomes_come_in_dependency_order_and_earlier_tasks_start_first(toys, root):
    a = toys("a")
    b, c = toys("b", a), toys("c")
    with Engine(Store(root), workers=1) as engine:
        assert list(engine.run([b, c])) == [a, b, c]
    assert toys.started == ["a", "b", "c"]


def test_tasks_with_one_key_run_once(toys, root):
    twins = [toys.light("b", toys.light("a", argument=number)) for number in range(3)]
    with Engine(Store(root)) as engine:
        outcomes = engine.run(twins)
    assert sorted(toys.started) == ["a", "a", "a", "b"]
    assert sorted(outcomes[twin].cached for twin in twins) == [False, True, True]


def test_workers_stay_warm_between_runs_and_end_with_the_engine(toys, root):
    with Engine(Store(root), workers=2) as engine:
        engine.run([toys("a")])
        engine.run([toys("b")])
    assert toys.pids["a"] == toys.pids["b"] != os.getpid()
    assert not psutil.pid_exists(toys.pids["a"])


def test_hits_and_light_tasks_start_no_process(toys, build, monkeypatch):
    build(toys("a"))
    monkeypatch.setattr(pool, "Worker", None)
    build(toys.light("b", toys("a")))
    assert toys.pids["b"] == os.getpid()


def test_a_cache_hit_is_silent_and_imports_nothing_heavy(toys, build, script):
    build(toys("a"))
    heavy = "{'torch', 'numpy', 'psutil', 'rich', 'fsspec', 'ray'}"
    process = script(f"build(toys('a')); print(set(sys.modules) & {heavy})")
    assert process.communicate() == ("set()\n", "")


def test_tasks_run_side_by_side_and_share_the_cores(toys, build, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    a, b = toys("a", then="meet", argument="b"), toys("b", then="meet", argument="a")
    build(toys("c", a, b))
    assert toys.column(3) == {"a": "4", "b": "4", "c": "8"}


def test_a_wide_task_gets_every_core_beside_a_short_one(toys, build, monkeypatch):
    monkeypatch.setattr("edgemake.engine.machine.cores", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    build(toys.light("short"), toys.light("long", wide=True))
    assert toys.column(3) == {"short": "2", "long": "4"}


def test_tasks_that_do_not_fit_in_memory_together_take_turns(toys, build):
    a = toys("a", then="sleep", argument=0.3, memory=3 * 10**9)  # too large even alone
    build(a, toys.light("b", memory=10**9), workers=2, memory_gb=2)
    assert toys.timeline == ONE_AT_A_TIME


def test_an_exclusive_task_runs_alone(toys, build):
    alone = [toys(name, exclusive=True, then="sleep", argument=0.2) for name in "ab"]
    build(*alone, toys("c", then="sleep", argument=0.2), toys.light("d"), workers=4)
    assert toys.timeline[4:] == ONE_AT_A_TIME


@pytest.fixture
def slow_import(tmp_path, monkeypatch):
    source = "import time\nfrom toy_stages import step\ntime.sleep(0.5)"
    (tmp_path / "slow_stage.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    return "slow_stage:step"


def test_a_task_goes_to_the_worker_that_has_imported_its_module(toys, root, slow_import):
    with Engine(Store(root), workers=2) as engine:
        engine.run([toys("a", then="meet", argument="b"), toys("b", run=slow_import)])
        engine.run([toys("c", run=slow_import)])
        engine.run([toys("d")])
    assert toys.pids["a"] == toys.pids["d"] != toys.pids["b"] == toys.pids["c"]


def test_a_spare_worker_loads_ahead_for_all_the_tasks_that_need_the_module(
    toys, build, tmp_path, monkeypatch
):
    log = tmp_path / "importers"
    source = f"import os\nprint(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)"
    (tmp_path / "large_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    a = toys("a", then="wait_for_file", argument=str(log))  # so it ends only if that is loaded
    b = toys("b", a, loads="large_library")
    build(toys("c", b, toys("plain", a), loads="large_library"), workers=2)
    assert log.read_text().split() == [str(toys.pids["b"])]
    assert toys.pids["a"] == toys.pids["plain"] != toys.pids["b"] == toys.pids["c"]


def test_a_core_does_not_wait_long_for_a_warm_worker(toys, build, slow_import):
    a = toys("a", run=slow_import, then="meet", argument="b")
    build(a, toys("b", run=slow_import), toys("c"), workers=2)
    assert toys.started.index("c") < toys.started.index("b")
    assert toys.pids["a"] != toys.pids["b"]


def test_an_idle_worker_that_holds_much_memory_is_retired(toys, build, monkeypatch):
    monkeypatch.setattr(pool, "_WARM_BYTES", 10**8)
    a = toys("a")
    b = toys("b", a, then="hoard", argument=15 * 10**7)
    build(toys("c", b), workers=1)
    assert toys.pids["a"] == toys.pids["b"] != toys.pids["c"]


@pytest.mark.parametrize(
    ("memory", "other_module", "inherits"),
    [(10**9, True, False), (10**9, False, True), (10**6, True, True)],
)
def test_a_large_task_does_not_inherit_another_stages_libraries(
    toys, build, monkeypatch, slow_import, memory, other_module, inherits
):
    monkeypatch.setattr(pool, "_WARM_BYTES", 3 * 10**8)
    a = toys("a", then="hoard", argument=15 * 10**7, memory=10**6)
    build(toys("b", a, memory=memory, **({"run": slow_import} if other_module else {})), workers=1)
    assert (toys.pids["a"] == toys.pids["b"]) is inherits


def test_a_killed_worker_fails_only_its_own_task(toys, root):
    killed = toys("a", then="die", argument=int(signal.SIGKILL))
    after, other = toys("b", killed), toys("c")
    with Engine(Store(root), workers=1) as engine:
        outcomes = engine.run([after, other], keep_going=True)
    assert "a was killed, most likely for lack of memory" in str(outcomes[killed].error)
    assert isinstance(outcomes[after], Failure) and outcomes[after].step is killed
    assert isinstance(outcomes[other], Output)


def test_a_worker_that_died_while_idle_is_replaced(toys, root, until):
    with Engine(Store(root), workers=1) as engine:
        engine.run([toys("a")])
        worker = psutil.Process(toys.pids["a"])
        worker.kill()
        until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
        engine.run([toys("b")])
    assert toys.timeline == ONE_AT_A_TIME


def test_the_first_error_stops_the_other_tasks(toys, build, capfd):
    endless = toys("a", then="wait_for_file", argument="/never")
    failing = toys("c", toys("b", then="meet", argument="a"), then="refuse")
    with pytest.raises(VerificationError, match="the logits differ") as caught:
        build(endless, failing, workers=2)
    assert "chatter" not in str(caught.value) + "".join(capfd.readouterr())
    assert not psutil.pid_exists(toys.pids["a"])


def test_a_failure_is_not_cached(toys, build):
    for _ in range(2):
        assert isinstance(build(toys.light("a", then="refuse"), keep_going=True), Failure)
    assert toys.started == ["a", "a"]


@pytest.mark.parametrize(
    "then, argument, words",
    [
        ("crash", 0, ["a failed: KeyError: 'oops'", "a clue from C++"]),
        ("die", int(signal.SIGTERM), ["its process ended (Terminated", "last words"]),
    ],
)
def test_an_unexpected_failure_shows_the_workers_log(then, argument, words, toys, build):
    with pytest.raises(EdgemakeError) as caught:
        build(toys("a", then=then, argument=argument))
    assert all(word in str(caught.value) for word in words)
    with open(caught.value.problems[0].where) as log:  # noqa: PTH123
        assert words[1] in log.read()


def test_a_stage_that_cannot_be_imported_is_reported(build, tmp_path, monkeypatch):
    (tmp_path / "broken_stage.py").write_text("import no_such_library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EdgemakeError, match="No module named 'no_such_library'"):
        build(Step(Stage("s", "broken_stage:run"), None))


def test_a_library_that_loads_only_once_is_reported_by_its_first_fault(
    build, tmp_path, monkeypatch
):
    (tmp_path / "loads_once.py").write_text(
        "import sys\n"
        "if hasattr(sys, 'tried'): raise ImportError('can only be initialized once')\n"
        "sys.tried = True\n"
        "raise OSError('libcudnn.so.9: cannot open')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EdgemakeError, match=r"s failed: OSError: libcudnn\.so\.9"):
        build(Step(Stage("s", "loads_once:run"), None))


@pytest.mark.parametrize("verbose", ["", "1"])
def test_libraries_are_heard_only_when_asked(verbose, toys, build, capfd, monkeypatch):
    monkeypatch.setenv("EDGEMAKE_VERBOSE", verbose)
    build(toys("a", then="chatter"))
    out, err = capfd.readouterr()
    assert (out, "from Python" in err, "from C++" in err) == ("", bool(verbose), bool(verbose))


def test_a_log_gets_plain_lines_with_the_time_left(toys, capsys, monkeypatch):
    clock = iter([0, 10, 30, 60])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    steps = [replace(toys("quantize"), label=f"g{size}") for size in (32, 64, 96)]
    shown = progress.Progress(steps, workers=1)
    shown.start(steps[0])
    shown.advance(steps[0], 1, 10)
    shown.advance(steps[0], 5, 10)
    shown.finish(steps[0], "done")
    assert capsys.readouterr().err.splitlines() == [
        "[0/3] quantize g32: started",
        "[0/3] quantize g32: 50%, about 25 s left",
        "[1/3] quantize g32: done in 1 min; about 2 min left",
    ]


def test_a_terminal_gets_bars(script, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    process = script("build(toys('[bold]a'))", stderr=terminal)
    os.close(terminal)
    shown = b""
    try:
        while chunk := os.read(screen, 65536):
            shown += chunk
    except OSError:  # how Linux ends a terminal's output
        pass
    os.close(screen)
    assert process.wait() == 0
    assert "━" in shown.decode() and "[bold]a: done" in shown.decode()
