"""The stage that holds weights that were only rounded to the checkpoint's, row by row."""

import math
from typing import Any, NoReturn

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.graph.layout import Format
from edgemake.graph.spec import Floats
from edgemake.quant.orders import open_both
from edgemake.verify.steps import Quantization

# Of each tensor, so many runs of rows of so many weights. All would take as long as rounding.
_RUNS, _WEIGHTS = 4, 1 << 15
_FIX = "run `edgemake cache --clear`; if it happens again, report it with the recipe"


def fail(name: str, error: float, limit: float, fix: str = _FIX) -> NoReturn:
    raise VerificationError(
        Problem(
            f"verification failed: the quantized {name} is too far from the checkpoint's",
            fix,
            f"Its relative error is {error:.3g}; this scheme explains at most {limit:.3g}.",
        )
    )


def step_sizes(rows: Floats, form: Format) -> Floats:
    """[rows, groups]: the grid that holds each group's largest weight. With outlier columns,
    each column has an entry."""
    if form.outliers:
        pieces = [
            (step_sizes(rows[:, own], f), len(own)) for _, f, own in form.pieces(rows.shape[1])
        ]
        return np.hstack([steps.repeat(count // steps.shape[1], 1) for steps, count in pieces])
    low, high = form.limits
    peaks, size = np.abs(rows).ravel(), form.group_size or rows.shape[1]
    while size % 2 == 0:  # several times as fast as a maximum along a short axis
        peaks, size = np.maximum(peaks[0::2], peaks[1::2]), size // 2
    steps: Floats = peaks.reshape(len(rows), -1, size).max(2) / np.float32((high - low) // 2)
    return steps


def _mean_squares(rows: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
    return squares


def verify(job: Job[Quantization]) -> dict[str, Any]:
    spec, layout = job.params.spec, job.params.layout
    original, quantized = open_both(job.files, spec)
    for done, (name, shape) in enumerate(spec.shapes().items(), 1):
        width = math.prod(shape[1:])
        count = min(max(1, _WEIGHTS // width), shape[0])
        starts = {(shape[0] - count) * run // (_RUNS - 1) for run in range(_RUNS)}
        for rows in (slice(start, start + count) for start in sorted(starts)):
            wanted, got = (w.read(name, rows).reshape(-1, width) for w in (original, quantized))
            # Rounding moves a weight by half a step at most, and a scale's own by 2 ** -8 of it.
            # The last term is for rows below the smallest scale that fp16 holds.
            size = _mean_squares(wanted)
            steps = _mean_squares(step_sizes(wanted, layout[name])) if name in layout else 0
            limits = steps / 3 + size * 2.0**-16 + 2.0**-29
            errors = _mean_squares(got - wanted)
            if not (errors <= limits).all():
                row = np.argmin(errors <= limits)
                fail(name, *np.sqrt(np.array([errors[row], limits[row]]) / (size[row] or 1)))
        job.progress(done, len(spec.shapes()))
    return {"checks": ["rows from all over each tensor are within half a step of the checkpoint's"]}
