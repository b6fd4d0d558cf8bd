"""The model's graph expanded to a dozen static-shape operations, which each compiler translates.

Describing blocks this way takes microseconds, where tracing and lowering takes seconds for each,
and no operation can be left on the CPU unnoticed: a compiler takes the whole graph or fails.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from edgemake.graph import ops
from edgemake.graph.rope import Rope, rope_tables
from edgemake.graph.spec import Floats, ModelSpec

# Those of the model's graph that `_Expansion` has, and that need no more than every compiler's.
OPERATIONS = (
    *("lookup", "linear", "norm", "rope", "cache", "attention", "reshape"),
    *("add", "multiply", "scale", "silu"),
)

Op = Literal[
    "input",
    "past",  # the cache of its argument's earlier values, which grows along `axis`
    "linear",  # by the matrix `weight`
    "bias",  # adds the vector `weight`
    "norm",  # RMS norm over the last axis, with gain `weight` and epsilon `value`
    "scale",  # by `value`
    "add",
    "multiply",
    "sigmoid",
    "gelu",
    "matmul",
    "softmax",  # over the last axis of the first argument, where the second is true
    "reshape",
    "transpose",  # by `order`
    "slice",  # along the last axis, from `start`
    "concat",  # along `axis`
]


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of rank 4. Its name does not depend on the graph's sizes or on its other layers."""

    name: str
    op: Op
    shape: tuple[int, ...]
    arguments: tuple["Node", ...] = ()
    weight: str = ""
    value: float = 0.0
    axis: int = 3
    start: int = 0
    order: tuple[int, ...] = ()


@dataclass
class Graph:
    """Nodes in an order in which they can be computed. The last is the result."""

    nodes: list[Node] = field(default_factory=list)

    def of(self, op: Op) -> list[Node]:
        return [node for node in self.nodes if node.op == op]


def mask_name(window: int | None) -> str:
    return f"mask_{window}" if window else "mask"


def _table_names(spec: ModelSpec) -> dict[tuple[Rope, int], tuple[str, str]]:
    nodes = (node for part in spec.parts for node in part.graph.nodes)
    kinds = dict.fromkeys((node.rope, node.shape[1]) for node in nodes if node.rope)
    return {kind: (f"cos{at or ''}", f"sin{at or ''}") for at, kind in enumerate(kinds)}


def rotation_tables(spec: ModelSpec, context: int) -> dict[str, Floats]:
    """The rows of the "cos" and "sin" inputs, each as wide as a head.

    The sine carries the rotation's sign. That saves operations, and keeps OpenVINO from fusing
    them into one that reads out of bounds once it has been exported and imported.
    """
    tables = {}
    for (rope, width), (cos, sin) in _table_names(spec).items():
        tables[cos], tables[sin] = rope_tables(rope, width, np.arange(context))
        tables[sin][:, : rope.dim // 2] *= -1
    return tables


def windows_of(parts: Sequence[ops.Part]) -> list[int | None]:
    nodes = (node for part in parts for node in part.graph.nodes)
    return list(dict.fromkeys(node.window for node in nodes if node.op == "attention"))


class _Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self._scope, self._count = "", 0

    def enter(self, scope: str) -> None:
        self._scope, self._count = scope, 0

    def name(self, op: Op) -> str:
        self._count += 1
        return f"{self._scope}_{self._count}_{op}"

    def keep(self, node: Node) -> Node:
        self.graph.nodes.append(node)
        return node

    def input(self, name: str, *shape: int) -> Node:
        return self.keep(Node(name, "input", shape))

    def each(self, op: Op, *arguments: Node, weight: str = "", value: float = 0.0) -> Node:
        """An operation whose result is shaped as its first argument."""
        return self.keep(Node(self.name(op), op, arguments[0].shape, arguments, weight, value))

    def matmul(self, a: Node, b: Node) -> Node:
        return self.keep(Node(self.name("matmul"), "matmul", (*a.shape[:3], b.shape[3]), (a, b)))

    def reshape(self, x: Node, *shape: int) -> Node:
        if shape == x.shape:
            self._count += 1
            return x
        return self.keep(Node(self.name("reshape"), "reshape", shape, (x,)))

    def transpose(self, x: Node, *order: int) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self.keep(Node(self.name("transpose"), "transpose", shape, (x,), order=order))

    def slice(self, x: Node, start: int, stop: int) -> Node:
        shape = (*x.shape[:3], stop - start)
        return self.keep(Node(self.name("slice"), "slice", shape, (x,), start=start))

    def concat(self, parts: list[Node], axis: int) -> Node:
        shape = _resized(parts[0], axis, sum(part.shape[axis] for part in parts))
        return self.keep(Node(self.name("concat"), "concat", shape, tuple(parts), axis=axis))

    def after_past(self, new: Node, axis: int, length: int) -> Node:
        past = Node(self.name("past"), "past", _resized(new, axis, length), (new,), axis=axis)
        return self.concat([self.keep(past), new], axis)


def _resized(node: Node, axis: int, size: int) -> tuple[int, ...]:
    return (*node.shape[:axis], size, *node.shape[axis + 1 :])


class _Expansion:
    """One part's operations. A width is [1, 1, rows, width], and heads [1, heads, rows, width]."""

    def __init__(self, b: _Builder, prefix: str, given: Mapping[Any, Any]) -> None:
        self._b, self._prefix, self._given = b, prefix, given

    def __call__(self, node: ops.Node, *arguments: Node) -> Any:
        return getattr(self, node.op)(node, *arguments)

    def lookup(self, node: ops.Node, rows: Node) -> Node:
        return rows  # the CPU has looked them up

    def linear(self, node: ops.Node, x: Node) -> Node:
        b, (weight, *bias) = self._b, (self._prefix + weight.name for weight in node.weights)
        y = b.keep(Node(b.name("linear"), "linear", (*x.shape[:3], *node.shape), (x,), weight))
        return b.each("bias", y, weight=bias[0]) if bias else y

    def norm(self, node: ops.Node, x: Node) -> Node:
        return self._b.each("norm", x, weight=self._prefix + node.weights[0].name, value=node.value)

    def reshape(self, node: ops.Node, x: Node) -> Node:
        b, rows = self._b, x.shape[2]
        x = b.transpose(x, 0, 2, 1, 3) if x.shape[1] > 1 else x
        if len(node.shape) == 1:
            return b.reshape(x, 1, 1, rows, *node.shape)
        return b.transpose(b.reshape(x, 1, rows, *node.shape), 0, 2, 1, 3)

    def rope(self, node: ops.Node, x: Node) -> Node:
        assert node.rope
        b, turned, width = self._b, node.rope.dim, node.shape[1]
        cos, sin = self._given[node.rope, width]
        parts = [b.slice(x, turned // 2, turned), b.slice(x, 0, turned // 2)]
        if turned < width:
            parts.append(b.slice(x, turned, width))
        kept = b.each("multiply", x, cos)
        return b.each("add", kept, b.each("multiply", b.concat(parts, 3), sin))

    def cache(self, node: ops.Node, x: Node) -> Node:
        return x  # attention keeps it, as keys and values grow along different axes

    def attention(self, node: ops.Node, q: Node, k: Node, v: Node) -> Node:
        b, mask, (heads, width) = self._b, self._given[node.window], node.shape
        q, (rows, keys) = b.each("scale", q, value=node.value), mask.shape[2:]
        k = b.after_past(b.transpose(k, 0, 1, 3, 2), 3, keys - rows)
        v = b.after_past(v, 2, keys - rows)
        # The query heads that share a KV head are stacked as rows, so the cache is never repeated.
        stacked = (1, k.shape[1], heads // k.shape[1] * rows)
        scores = b.matmul(b.reshape(q, *stacked, width), k)
        weights = b.each("softmax", b.reshape(scores, 1, heads, rows, keys), mask)
        return b.reshape(b.matmul(b.reshape(weights, *stacked, keys), v), 1, heads, rows, width)

    def silu(self, node: ops.Node, x: Node) -> Node:
        return self._b.each("multiply", x, self._b.each("sigmoid", x))

    def _as_it_is(self, node: Any, *arguments: Node) -> Node:
        return self._b.each(node.op, *arguments, value=node.value)

    add = multiply = scale = gelu = _as_it_is


def blocks_graph(spec: ModelSpec, layers: range, rows: int, past: int) -> Graph:
    """`layers` over `rows` new tokens, which see `past` cached positions and each other.

    "hidden_0" is the embedding's rows, so the rest of its part comes before layer 0.
    """
    b, parts = _Builder(), spec.blocks[layers.start : layers.stop]
    x = b.input(f"hidden_{layers.start}", 1, 1, rows, spec.dim)
    used = {(node.rope, node.shape[-1]) for part in parts for node in part.graph.nodes if node.rope}
    given: dict[Any, Any] = {
        kind: [b.input(name, 1, 1, rows, kind[1]) for name in names]
        for kind, names in _table_names(spec).items()
        if kind in used
    }
    given |= {w: b.input(mask_name(w), 1, 1, rows, past + rows) for w in windows_of(parts)}
    scopes = {f"layer{index}": part for index, part in zip(layers, parts, strict=True)}
    for scope, part in (scopes if layers.start else {"head": spec.parts[0], **scopes}).items():
        b.enter(scope)
        (x,) = part.graph.walk(_Expansion(b, part.prefix, given), [x])
    return b.graph


def classifier_graph(spec: ModelSpec, rows: int) -> Graph:
    b = _Builder()
    b.enter("tail")
    spec.parts[-1].graph.walk(_Expansion(b, "", {}), [b.input("final", 1, 1, rows, spec.dim)])
    return b.graph
