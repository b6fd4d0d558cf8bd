"""How real numbers become the integers that the Hexagon NPU computes with."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.ops import Graph, Node
from edgemake.graph.spec import Floats

RANGES = "ranges.json"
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
