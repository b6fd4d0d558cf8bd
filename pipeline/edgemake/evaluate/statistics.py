"""Means of per-token figures, with standard errors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_RUN = 32  # neighbouring tokens share a topic, so runs of them count as one observation
_FEWEST_RUNS = 8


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
