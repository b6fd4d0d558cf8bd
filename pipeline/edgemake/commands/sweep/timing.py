"""The speed of each point, with an error that covers what changes from one run to the next."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgemake.build.stages import Plan
from edgemake.engine.step import Step
from edgemake.errors import Problem
from edgemake.evaluate.metrics import PREFILL, SPEED, Metric
from edgemake.evaluate.steps import speed_step
from edgemake.graph.spec import TEXT_TASK
from edgemake.tasks.common.planning import as_timing
from edgemake.tasks.media import planning as media

Timing = Mapping[str, Any]  # the result of a speed task

_BUSY_CORES = 0.25
_SHORTEST_WATCH = 2.0  # seconds; the system counts processor time in coarse ticks


def timing_step(plan: Plan, run: int) -> Step:
    task = speed_step(plan.steps.link, plan.upstream.tokenizer)
    task = replace(task, params=(task.params, run)) if run else task
    if plan.checked.model.checkpoint.reading:
        return as_timing(task)
    target = plan.checked.target
    return task if target.spec.task == TEXT_TASK else media.as_timing(task, media.setup_of(target))


def kernels(plan: Plan) -> str:
    """Equal for points that differ only in the values of their weights, and so not in speed."""
    target = plan.checked.target
    return repr((target.spec, target.scheme, target.layout, target.export, target.options))


def _spread(groups: Sequence[set[float]]) -> float:
    """The relative standard deviation of one run, pooled over groups that should be equal."""
    repeated = [[math.log(value) for value in group] for group in groups if len(group) > 1]
    freedom = sum(len(group) - 1 for group in repeated)
    squares = sum(statistics.variance(group) * (len(group) - 1) for group in repeated)
    return math.sqrt(squares / freedom) if freedom else 0.0


def _rates(runs: Sequence[Timing], metric: Metric) -> list[float]:
    return [run[metric.name] for run in runs if run.get(metric.name)]


def combine(runs: Mapping[int, Sequence[Timing]], kinds: Mapping[int, str]) -> dict[int, Timing]:
    """One timing a point, by number: the median of its runs. `kinds` has each point's `kernels`.

    The steps of one run agree more closely than two runs do. So the error is the larger of a
    run's own and of the spread among all runs of equal kernels.
    """
    combined = {number: dict(own[0]) for number, own in runs.items()}
    for metric in (SPEED, PREFILL):
        groups: defaultdict[str, set[float]] = defaultdict(set)  # equal files share their runs
        for number, own in runs.items():
            groups[kinds[number]].update(_rates(own, metric))
        spread = _spread(list(groups.values()))
        for number, own in runs.items():
            if rates := _rates(own, metric):
                rate = statistics.median(rates)
                within = statistics.median(run.get(metric.error) or 0 for run in own)
                error = max(within, spread * rate) / math.sqrt(len(rates))
                combined[number] |= {metric.name: rate, metric.error: float(f"{error:.2g}")}
    return dict(combined)


def _seconds_of_others() -> float:
    """Processor time used on this machine by all but this process and those under it."""
    import psutil

    times, process = psutil.cpu_times(), psutil.Process()
    total: float = times.user + times.nice + times.system
    for own in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total -= sum(own.cpu_times()[:4])  # with the children that have ended
    return total


@contextlib.contextmanager
def watching_load(warn: Callable[[Problem], None]) -> Iterator[None]:
    """The engine runs nothing beside a timing, but it cannot stop other programs."""
    start, before = time.monotonic(), _seconds_of_others()
    yield
    seconds = time.monotonic() - start
    cores = (_seconds_of_others() - before) / max(seconds, _SHORTEST_WATCH)
    if seconds >= _SHORTEST_WATCH and cores > _BUSY_CORES:
        message = f"other programs kept {cores:.1f} cores busy while speeds were measured"
        fix = "close them and raise sweep.speed_runs; a point's speed is the median of its runs"
        warn(Problem(message, fix, key="sweep.speed_runs", severity="warning"))
