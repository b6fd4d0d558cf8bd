"""The figures that tasks have in common."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from edgemake.evaluate.metrics import RECALL, Metric
from edgemake.evaluate.statistics import ratio_and_error, rounded, share_error
from edgemake.graph.spec import Floats


def figure(metric: Metric, values: ArrayLike) -> dict[str, float]:
    """The mean of independent observations, and its standard error. Of none, nothing."""
    found = np.asarray(values, np.float64)
    if not found.size:
        return {}
    error = found.std(ddof=1) / math.sqrt(found.size) if found.size > 1 else 0.0
    if metric.is_share and np.isin(found, (0, 1)).all():
        error = share_error(float(found.mean()), error, found.size)
    return {metric.name: rounded(found.mean(), 7), metric.error: rounded(error, 2)}


def share(metric: Metric, sums: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
    """A mean over the words or tokens of some examples, each of which is one observation."""
    if not sums:
        return {}
    counts = counts if any(counts) else [1] * len(counts)
    mean, error = ratio_and_error(sums, counts)
    if metric.is_share:
        error = share_error(mean, error, sum(counts))
    return {metric.name: rounded(mean), metric.error: rounded(error, 3)}


def best_kept(got: Floats, exact: Floats, most: int) -> list[float]:
    """The share of the best by `exact` that are among the best by `got`; of two or more scores."""
    if not (count := min(most, len(exact) // 2)):
        return []
    ours, theirs = (set(np.argsort(-each, kind="stable")[:count]) for each in (got, exact))
    return [len(ours & theirs) / count]


def recall(
    firsts: Callable[[Floats], Sequence[bool]], got: Floats, exact: Floats | None
) -> dict[str, float]:
    """`firsts` says, from a model's outputs, whether each query's own document comes first."""
    of_float = {} if exact is None else figure(RECALL.of_float, firsts(exact))
    return figure(RECALL, firsts(got)) | of_float
