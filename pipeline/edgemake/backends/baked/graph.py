"""The decoder as a graph of a dozen static-shape operations, which each compiler translates.

Describing blocks this way takes microseconds, where tracing and lowering takes seconds for each,
and no operation can be left on the CPU unnoticed: a compiler takes the whole graph or fails.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from edgemake.graph.rope import rope_tables
from edgemake.graph.spec import Floats, ModelSpec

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


def rotation_tables(spec: ModelSpec, context: int) -> tuple[Floats, Floats]:
    """The rows of the "cos" and "sin" inputs, each as wide as a head.

    The sine carries the rotation's sign. That saves operations, and keeps OpenVINO from fusing
    them into one that reads out of bounds once it has been exported and imported.
    """
    cos, sin = rope_tables(spec.rope, context)
    still = np.zeros((context, spec.head_dim - spec.rope.dim), np.float32)
    return np.hstack([cos, cos, still + 1]), np.hstack([-sin, sin, still])


class _Builder:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.graph = Graph()
        self._shapes = spec.shapes()
        self._scope, self._count = "", 0

    def enter(self, scope: str) -> None:
        self._scope, self._count = scope, 0

    def _name(self, op: Op) -> str:
        self._count += 1
        return f"{self._scope}_{self._count}_{op}"

    def _keep(self, node: Node) -> Node:
        self.graph.nodes.append(node)
        return node

    def input(self, name: str, *shape: int) -> Node:
        return self._keep(Node(name, "input", shape))

    def each(self, op: Op, *arguments: Node, weight: str = "", value: float = 0.0) -> Node:
        """An operation whose result is shaped as its first argument."""
        return self._keep(Node(self._name(op), op, arguments[0].shape, arguments, weight, value))

    def norm(self, x: Node, weight: str) -> Node:
        return self.each("norm", x, weight=weight, value=self.spec.norm_eps)

    def linear(self, x: Node, weight: str) -> Node:
        shape = (*x.shape[:3], self._shapes[weight][0])
        y = self._keep(Node(self._name("linear"), "linear", shape, (x,), weight))
        bias = f"{weight}.bias"
        return self.each("bias", y, weight=bias) if bias in self._shapes else y

    def matmul(self, a: Node, b: Node) -> Node:
        return self._keep(Node(self._name("matmul"), "matmul", (*a.shape[:3], b.shape[3]), (a, b)))

    def reshape(self, x: Node, *shape: int) -> Node:
        if shape == x.shape:
            self._count += 1
            return x
        return self._keep(Node(self._name("reshape"), "reshape", shape, (x,)))

    def transpose(self, x: Node, *order: int) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self._keep(Node(self._name("transpose"), "transpose", shape, (x,), order=order))

    def slice(self, x: Node, start: int, stop: int) -> Node:
        shape = (*x.shape[:3], stop - start)
        return self._keep(Node(self._name("slice"), "slice", shape, (x,), start=start))

    def concat(self, parts: list[Node], axis: int) -> Node:
        shape = _resized(parts[0], axis, sum(part.shape[axis] for part in parts))
        return self._keep(Node(self._name("concat"), "concat", shape, tuple(parts), axis=axis))

    def after_past(self, new: Node, axis: int, length: int) -> Node:
        past = Node(self._name("past"), "past", _resized(new, axis, length), (new,), axis=axis)
        return self.concat([self._keep(past), new], axis)


def _resized(node: Node, axis: int, size: int) -> tuple[int, ...]:
    return (*node.shape[:axis], size, *node.shape[axis + 1 :])


def _rotate(b: _Builder, x: Node, cos: Node, sin: Node) -> Node:
    """The tables are those of `rotation_tables`."""
    turned, width = b.spec.rope.dim, x.shape[3]
    parts = [b.slice(x, turned // 2, turned), b.slice(x, 0, turned // 2)]
    if turned < width:
        parts.append(b.slice(x, turned, width))
    return b.each("add", b.each("multiply", x, cos), b.each("multiply", b.concat(parts, 3), sin))


def _attention(b: _Builder, layer: str, x: Node, cos: Node, sin: Node, mask: Node) -> Node:
    spec, (rows, keys) = b.spec, mask.shape[2:]

    def heads(name: str, count: int) -> Node:  # [1, count, rows, head_dim]
        y = b.reshape(b.linear(x, f"{layer}.{name}"), 1, rows, count, spec.head_dim)
        if spec.qk_norm and name != "v":
            y = b.norm(y, f"{layer}.{name}_norm")
        return b.transpose(y, 0, 2, 1, 3)

    q = b.each("scale", _rotate(b, heads("q", spec.n_heads), cos, sin), value=spec.head_dim**-0.5)
    k = b.transpose(_rotate(b, heads("k", spec.n_kv_heads), cos, sin), 0, 1, 3, 2)
    k = b.after_past(k, 3, keys - rows)
    v = b.after_past(heads("v", spec.n_kv_heads), 2, keys - rows)
    # The query heads that share a KV head are stacked as rows, so the cache is never repeated.
    stacked = (1, spec.n_kv_heads, spec.n_heads // spec.n_kv_heads * rows)
    scores = b.matmul(b.reshape(q, *stacked, spec.head_dim), k)
    weights = b.each("softmax", b.reshape(scores, 1, spec.n_heads, rows, keys), mask)
    y = b.matmul(b.reshape(weights, *stacked, keys), v)
    y = b.transpose(b.reshape(y, 1, spec.n_heads, rows, spec.head_dim), 0, 2, 1, 3)
    return b.linear(b.reshape(y, 1, 1, rows, spec.n_heads * spec.head_dim), f"{layer}.o")


def _feed_forward(b: _Builder, layer: str, x: Node) -> Node:
    gate = b.linear(x, f"{layer}.gate")
    gate = b.each("multiply", gate, b.each("sigmoid", gate))
    return b.linear(b.each("multiply", gate, b.linear(x, f"{layer}.up")), f"{layer}.down")


def blocks_graph(spec: ModelSpec, layers: range, rows: int, past: int) -> Graph:
    """`layers` over `rows` new tokens, which see `past` cached positions and each other."""
    b = _Builder(spec)
    x = b.input(f"hidden_{layers.start}", 1, 1, rows, spec.dim)
    cos, sin = (b.input(name, 1, 1, rows, spec.head_dim) for name in ("cos", "sin"))
    windows = dict.fromkeys(spec.window(index) for index in layers)
    masks = {window: b.input(mask_name(window), 1, 1, rows, past + rows) for window in windows}
    for index in layers:
        layer, mask = f"layers.{index}", masks[spec.window(index)]
        b.enter(f"layer{index}")
        attended = _attention(b, layer, b.norm(x, f"{layer}.attn_norm"), cos, sin, mask)
        x = b.each("add", x, attended)
        x = b.each("add", x, _feed_forward(b, layer, b.norm(x, f"{layer}.ffn_norm")))
    return b.graph


def classifier_graph(spec: ModelSpec, rows: int) -> Graph:
    b = _Builder(spec)
    b.enter("tail")
    b.linear(b.norm(b.input("final", 1, 1, rows, spec.dim), "norm"), "classifier")
    return b.graph
