"""Operations in terms of simpler ones. A backend lists its own, and gets the rest from here."""

import math
from collections.abc import Callable, Container, Sequence

from edgemake.graph.builder import Value
from edgemake.graph.ops import Graph, Node
from edgemake.graph.rewrites import rebuilt

_GELU = 2 * math.sqrt(2 / math.pi)


def _gelu(node: Node, x: Value) -> Value:
    """The tanh form, as x * sigmoid(_GELU * (x + 0.044715 x^3))."""
    factor = (x.apply("square") * (_GELU * 0.044715)).apply("shift", value=_GELU)
    return x * (x * factor).apply("sigmoid")


def _layer_norm(node: Node, x: Value) -> Value:
    centred = x - x.apply("mean", shape=(*x.shape[:-1], 1))
    normed = centred.apply("norm", weights=node.weights[:1], value=node.value)
    return normed.apply("bias", weights=node.weights[1:]) if node.weights[1:] else normed


def _softplus(node: Node, x: Value) -> Value:
    """max(x, 0) - log(sigmoid(|x|)), which cannot overflow."""
    size = x.apply("abs")
    return (x + size) * 0.5 - size.apply("sigmoid").apply("log")


DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "relu": lambda node, x: (x + x.apply("abs")) * 0.5,
    "silu": lambda node, x: x * x.apply("sigmoid"),
    "soft_cap": lambda node, x: (x * (1 / node.value)).apply("tanh") * node.value,
    "softplus": _softplus,
}


def decomposed(graph: Graph, native: Container[str]) -> Graph:
    """With each operation that is not `native` replaced, if the table has a row for it."""

    def rule(index: int, values: Sequence[Value]) -> Value | None:
        node = graph.nodes[index]
        row = None if node.op in native else DECOMPOSITIONS.get(node.op)
        return row(node, *(values[i] for i in node.inputs)) if row else None

    return rebuilt(graph, rule)
