"""The figures that tasks have in common."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemake.evaluate.metrics import COSINE, NEIGHBOURS, RECALL, Metric
from edgemake.evaluate.statistics import rounded, share_error
from edgemake.graph.spec import Floats
from edgemake.tasks.common.model import Attempts

_NEIGHBOURS = 10


def figure(metric: Metric, values: ArrayLike) -> dict[str, float]:
    """The mean of independent observations, and its standard error. Of none, nothing."""
    found = np.asarray(values, np.float64)
    if not found.size:
        return {}
    error = found.std(ddof=1) / math.sqrt(found.size) if found.size > 1 else 0.0
    if metric.is_share and np.isin(found, (0, 1)).all():
        error = share_error(float(found.mean()), error, found.size)
    return {metric.name: rounded(found.mean(), 7), metric.error: rounded(error, 2)}


def share_right(metric: Metric, done: Attempts) -> dict[str, float]:
    """The share of the user's examples that the file gets right, and that the float model does."""
    got, exact = ([each.right for each in some or ()] for some in (done.got, done.exact))
    return figure(metric, got) | figure(metric.of_float, exact) if done.are_users else {}


def best_kept(got: Floats, exact: Floats, most: int) -> list[float]:
    """The share of the best by `exact` that are among the best by `got`; of two or more scores."""
    if not (count := min(most, len(exact) // 2)):
        return []
    ours, theirs = (set(np.argsort(-each, kind="stable")[:count]) for each in (got, exact))
    return [len(ours & theirs) / count]


def _unit(rows: Floats) -> Floats:
    wide = rows.astype(np.float64)
    units: Floats = wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)
    return units


# More is nearer. sentence-transformers' names.
SIMILARITIES: dict[str, Callable[[Floats, Floats], Any]] = {
    "cosine": lambda rows, row: _unit(rows) @ _unit(row[None])[0],
    "dot": lambda rows, row: rows @ row,
    "euclidean": lambda rows, row: -np.linalg.norm(rows - row, axis=1),
    "manhattan": lambda rows, row: -np.abs(rows - row).sum(1),
}


def kept_close(got: Floats, exact: Floats, similarity: str = "cosine") -> dict[str, float]:
    """Each embedding's cosine to the float model's, and the share kept of its nearest others."""
    if similarity == "cosine":
        got, exact, similarity = _unit(got), _unit(exact), "dot"
    kept, nearness = [], SIMILARITIES[similarity]
    for at in range(len(got)):
        ours, theirs = (np.delete(nearness(rows, rows[at]), at) for rows in (got, exact))
        kept += best_kept(ours, theirs, _NEIGHBOURS)
    return figure(COSINE, (_unit(got) * _unit(exact)).sum(1)) | figure(NEIGHBOURS, kept)


def recall(
    firsts: Callable[[Floats], Sequence[bool]], got: Floats, exact: Floats | None
) -> dict[str, float]:
    """`firsts` says, from a model's outputs, whether each query's own document comes first."""
    of_float = {} if exact is None else figure(RECALL.of_float, firsts(exact))
    return figure(RECALL, firsts(got)) | of_float
