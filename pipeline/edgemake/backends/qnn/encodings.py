"""How real numbers become the integers that the Hexagon NPU computes with.

It holds 4-bit groups as a step for each row, and a scale of 1 to 16 steps a group. The stage here
moves the weights onto that grid, so that calibration, the compiler and verify see the same numbers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.engine.step import Job
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.ops import Graph, Node
from edgemake.graph.spec import Floats, ModelSpec

RANGES = "ranges.json"
_STEPS = 16
_ROWS = 1024  # at a time

Ranges = dict[str, tuple[float, float]]  # by the name of a node of the static form


def origin(graph: Graph, node: Node) -> Node:
    """The node that computed these values, which others may since have moved about."""
    while node.op in ("reshape", "transpose", "slice", "after_past"):
        node = graph.nodes[node.inputs[0]]
    return node


@dataclass(frozen=True)
class Encoding:
    """A value is scale * (q - zero), with q unsigned."""

    scale: float
    zero: int
    bits: int = 16

    def quantize(self, values: Floats) -> NDArray[np.uint16]:
        integers: Floats = np.rint(values / self.scale) + self.zero
        return np.clip(integers, 0, 2**self.bits - 1).astype(np.uint16)


_UNIT = Encoding(2.0**-16, 0)
# What the NPU demands of these operations' results.
FIXED = {"sigmoid": _UNIT, "masked_softmax": _UNIT, "tanh": Encoding(2.0**-15, 2**15)}


def covering(low: float, high: float, *, bits: int = 16, symmetric: bool = False) -> Encoding:
    """An encoding that holds zero exactly and clips nothing from `low` to `high`.

    Its scale is rounded up to 5 significant bits. Ranges differ in their last digits between
    CPUs, and this keeps nearly all such differences out of the file.
    """
    low, high, steps = min(low, 0.0), max(high, 0.0), 2**bits - 2
    span = 2 * max(-low, high) if symmetric else high - low
    fraction, exponent = math.frexp(max(span, 1e-4) / steps)
    scale = math.ldexp(math.ceil(fraction * 32) / 32, exponent)
    return Encoding(scale, 2 ** (bits - 1) if symmetric else math.ceil(-low / scale), bits)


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
