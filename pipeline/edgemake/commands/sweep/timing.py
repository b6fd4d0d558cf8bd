"""The speed of each point, with an error that covers what changes from one run to the next."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from edgemake.commands.sweep.results import Point, named
from edgemake.errors import Problem
from edgemake.evaluate.metrics import LATENCY, PREFILL, SPEED, Metric

Timing = Mapping[str, Any]  # the result of a speed step

_BUSY_CORES = 0.25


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
    for number, own in runs.items():
        if loads := [run["busy_cores"] for run in own if run.get("busy_cores") is not None]:
            combined[number]["busy_cores"] = statistics.median_high(loads)
        if degrees := [run["temperature_c"] for run in own if run.get("temperature_c")]:
            combined[number]["temperature_c"] = max(degrees)
    for metric in (SPEED, PREFILL, LATENCY):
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


def busy_warning(points: Iterable[Point]) -> list[Problem]:
    """The engine runs nothing beside a timing, but it cannot stop other programs."""
    loads = {point.number: point.metrics.get("busy_cores", 0) for point in points}
    if not (busy := [number for number, cores in loads.items() if cores > _BUSY_CORES]):
        return []
    message = (
        f"other programs kept up to {max(loads.values()):.1f} cores busy while speeds were "
        f"measured, for {named(busy)}"
    )
    fix = "close them and raise sweep.speed_runs; a point's speed is the median of its runs"
    return [Problem(message, fix, key="sweep.speed_runs", severity="warning")]
