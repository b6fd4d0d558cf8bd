"""Means of per-token figures, with standard errors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.evaluate.metrics import Metric

_RUN = 32  # neighbouring tokens share a topic, so runs of them count as one observation
_FEWEST_RUNS = 8
_Z = 1.96  # standard errors to each side of a 95% interval


def mean_and_error(values: NDArray[Any]) -> tuple[float, float]:
    """The error comes from the means of runs of 32 values; of single ones if runs are too few."""
    values = values.astype(np.float64)
    runs = len(values) // _RUN
    samples = values
    if runs >= _FEWEST_RUNS:
        samples = np.array([run.mean() for run in np.array_split(values, runs)])
    spread = float(samples.std(ddof=1)) if len(samples) > 1 else 0.0
    return float(values.mean()), spread / math.sqrt(len(samples))


def rounded(value: float, digits: int = 5) -> float:
    """Significant digits. Later ones change with the order of a sum."""
    return float(f"{value:.{digits}g}")


def ratio_and_error(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """The mean over all tokens of some examples. Each example counts as one observation."""
    totals, sizes, count = np.array(sums, np.float64), np.array(counts), len(sums)
    mean = float(totals.sum() / sizes.sum())
    squares = float(np.square(totals - mean * sizes).sum())
    return mean, math.sqrt(squares * count / max(count - 1, 1)) / float(sizes.sum())


def share_error(share: float, error: float, count: int) -> float:
    """`error`, or more, so that 1.96 of it cover Wilson's 95% interval for `count` trials.

    The spread of a sample is 0 where all of it is right, however small the sample.
    """
    share, weight = min(share, 1), _Z**2 / count
    shift = weight * abs(share - 0.5)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(error, (shift + half) / (1 + weight) / _Z)


def share(metric: Metric, sums: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
    """A mean over the words or tokens of some examples, each of which is one observation."""
    if not sums:
        return {}
    counts = counts if any(counts) else [1] * len(counts)
    mean, error = ratio_and_error(sums, counts)
    if metric.is_share:
        error = share_error(mean, error, sum(counts))
    return {metric.name: rounded(mean), metric.error: rounded(error, 3)}
