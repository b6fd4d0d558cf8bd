"""4-bit groups as the NPU holds them: a step for each row, and a scale of 1 to 16 steps a group.

The stage here moves the quantized weights onto that grid, so that calibration, the compiler and
verification all see the same numbers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.engine.step import Job
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.spec import Floats, ModelSpec

_STEPS = 16
_ROWS = 1024  # at a time


def split_scales(scale: Floats) -> tuple[Floats, NDArray[np.uint8]]:
    """Each row's step and each group's count of steps, for scales that are on the grid."""
    step = scale.max(1) / np.float32(_STEPS)
    return step, np.rint(scale / step[:, None]).astype(np.uint8)


def snap(matrix: Quantized) -> Quantized:
    """Move each scale down or up to the grid, whichever keeps its group's weights better."""
    wanted = matrix.dequantize().reshape(*matrix.scale.shape, -1)
    step = np.abs(matrix.scale).max(1, keepdims=True) / np.float32(_STEPS)
    exact = np.abs(matrix.scale) / step
    scales = np.clip([np.floor(exact), np.ceil(exact)], 1, _STEPS) * step
    integers = np.clip(np.rint(wanted / scales[..., None]), -8, 7)
    errors = np.square(integers * scales[..., None] - wanted).sum(-1)
    up = errors[1] < errors[0]
    q = np.where(up[..., None], integers[1], integers[0]).astype(np.int8)
    return Quantized(q.reshape(matrix.q.shape), np.where(up, scales[1], scales[0]))


def run(job: Job[ModelSpec]) -> dict[str, Any]:
    source, shapes = QuantizedFile(job.files["tensors"][FILE_NAME]), job.params.shapes()
    with QuantizedWriter(job.out, job.params, source.layout) as writer:
        for done, (name, shape) in enumerate(shapes.items()):
            form = source.layout.get(name)
            on_npu = form and form.bits == 4 and name != "embedding"
            for first in range(0, shape[0], _ROWS):
                rows = slice(first, first + _ROWS)
                value = source.quantized(name, rows) if form else source.read(name, rows)
                snapped = snap(value) if on_npu and isinstance(value, Quantized) else value
                writer.write(name, snapped, first)
            job.progress(done + 1, len(shapes))
    return {}
