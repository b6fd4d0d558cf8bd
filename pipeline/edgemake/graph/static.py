"""The static form: a rewrite for the compilers that take only fixed shapes.

A call's tokens become the rows of one token's shape: a width is [1, 1, rows, width], and heads are
[1, heads, rows, width]. RoPE and attention become products, whose tables and masks are inputs.
"""

import zlib
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.graph.builder import Builder, Value
from edgemake.graph.decompositions import decomposed
from edgemake.graph.ops import INPUTS, Graph, Node, Part
from edgemake.graph.rope import rope_tables
from edgemake.graph.spec import Floats

REWRITTEN = ("rope", "cache", "attention", "capped_attention", "full_attention")


def rope_table(node: Node, context: int) -> Floats:
    """What a `rope_rows` takes its rows from: cos, or with `axis` 1, sin.

    The sine carries the rotation's sign. That saves operations, and keeps OpenVINO from fusing
    them into one that reads out of bounds once it has been exported and imported.
    """
    assert node.rope
    cos, sin = rope_tables(node.rope, node.shape[3], np.arange(context), node.value)
    sin[:, : node.rope.dim // 2] *= -1
    return sin if node.axis else cos


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def caches(graph: Graph) -> list[tuple[Node, tuple[int, ...], tuple[int, ...]]]:
    """Each `after_past`, with the shapes of its cache and of the rows that a call adds to it."""
    nodes = (graph.nodes[index] for index in graph.of("after_past"))
    return [(n, resized(n.shape, n.axis, n.start), graph.nodes[n.inputs[0]].shape) for n in nodes]


def _transpose(x: Value, *order: int) -> Value:
    return x.apply("transpose", shape=tuple(x.shape[axis] for axis in order), order=order)


def _reshape(x: Value, *shape: int) -> Value:
    return x.apply("reshape", shape=shape)


def _matmul(x: Value, y: Value) -> Value:
    return x.apply("matmul", y, shape=(*x.shape[:3], y.shape[3]))


class _Static(Builder):
    def __init__(self, rows: int, past: int) -> None:
        super().__init__()
        self.rows, self.past, self.prefix, self.count = rows, past, "", 0
        self._given: dict[str, Value] = {}

    def add(self, node: Node) -> Value:
        """A node's name depends neither on the sizes nor on the parts around its own."""
        self.count += node.op not in INPUTS
        if node.op in ("reshape", "after_past") and node.shape == self.nodes[node.inputs[0]].shape:
            return Value(self, node.inputs[0])
        return super().add(replace(node, name=node.name or self.named(f"{self.count}_{node.op}")))

    def named(self, word: str) -> str:
        return (self.prefix.replace(".", "_") or "tail_") + word

    def given(self, op: str, name: str, *shape: int, source: str = "", **fields: Any) -> Value:
        """An input, which the CPU makes from the positions or from the value called `source`."""
        if name not in self._given:
            self._inputs.append(source)
            self._given[name] = self.add(Node(op, (), (1, 1, *shape), name=name, **fields))
        return self._given[name]

    def rope(self, node: Node, x: Value) -> Value:
        assert node.rope
        half, width = node.rope.dim // 2, node.shape[1]
        kind = zlib.crc32(repr((node.rope, node.value, width)).encode())
        how: dict[str, Any] = {"rope": node.rope, "value": node.value}
        cos, sin = (
            self.given("rope_rows", f"{table}_{kind:x}", self.rows, width, axis=axis, **how)
            for axis, table in enumerate(("cos", "sin"))
        )
        swapped = x.slice(half, half).apply(
            "concat", x.slice(0, half), shape=(*x.shape[:3], 2 * half)
        )
        if 2 * half < width:
            swapped = swapped.apply("concat", x.slice(2 * half, width - 2 * half), shape=x.shape)
        return x * cos + swapped * sin

    def attention(self, node: Node, q: Value, k: Value, v: Value, padding: str = "") -> Value:
        (heads, width), rows, past = node.shape, self.rows, 0 if padding else self.past
        op, queries = "padding_mask" if padding else "causal_mask", rows
        if padding and not node.window:
            queries = 1
        name, how = f"{op}_{node.window or 'all'}", {"window": node.window}
        mask = self.given(op, name, queries, past + rows, source=padding, **how)
        k, v = (
            x.apply("after_past", shape=resized(x.shape, axis, past + rows), axis=axis, start=past)
            for axis, x in ((3, _transpose(k, 0, 1, 3, 2)), (2, v))
        )
        # The query heads that share a KV head are stacked as rows, so the cache is never repeated.
        stacked = (1, k.shape[1], heads // k.shape[1] * rows)
        scores = _matmul(_reshape(q * (node.value / (node.cap or 1)), *stacked, width), k)
        scores = scores.apply("tanh") * node.cap if node.cap else scores
        shares = _reshape(scores, 1, heads, rows, past + rows).apply("masked_softmax", mask)
        return _reshape(_matmul(_reshape(shares, *stacked, past + rows), v), *q.shape)

    def rewrite(self, node: Node, x: Value, *others: Any) -> Value:
        weights = tuple(replace(each, name=self.prefix + each.name) for each in node.weights)
        shape = resized(x.shape, 3, node.shape[-1])
        match node.op:
            case "rope":
                return self.rope(node, x)
            case "cache":  # attention keeps it, as keys and values grow along different axes
                return x
            case "attention" | "full_attention":
                return self.attention(node, x, *others)
            case "linear":
                y = x.apply("linear", shape=shape, weights=weights[:1])
                return y.apply("bias", weights=weights[1:]) if weights[1:] else y
            case "slice":
                axis = 3 if node.axis == len(node.shape) - 1 else 1
                return x.slice(node.start, node.shape[node.axis], axis)
            case "reshape":
                x = _transpose(x, 0, 2, 1, 3) if x.shape[1] > 1 else x
                if len(node.shape) == 1:
                    return _reshape(x, 1, 1, self.rows, *node.shape)
                return _transpose(_reshape(x, 1, self.rows, *node.shape), 0, 2, 1, 3)
        return x.apply(node.op, *others, shape=shape, weights=weights, value=node.value)


def static(parts: Sequence[Part], native: Container[str], rows: int, past: int) -> Part:
    """The parts as one, for `rows` tokens that see each other and `past` cached positions.

    It gives the new rows of each cache, and then the last part's output.
    """
    b, values = _Static(rows, past), dict[str, Any]()
    for part in parts:
        b.prefix, b.count, graph = part.prefix, 0, decomposed(part.graph, native)
        paddings = {graph.nodes[index].inputs[3] for index in graph.of("full_attention")}
        for index, name in zip(graph.of("input"), part.inputs, strict=True):
            if index in paddings:
                values[name] = name  # from which the CPU makes a mask
            elif name not in values:
                shape = graph.nodes[index].shape
                values[name] = b.given("input", b.named(f"input{index}"), rows, *shape, source=name)
        results = graph.walk(b.rewrite, [values[name] for name in part.inputs])
        values |= dict(zip(part.outputs, results, strict=True))
    for node in b.nodes:
        if node.op == "after_past":
            b.output(node.name, Value(b, node.inputs[0]))
    b.output(parts[-1].outputs[0], results[0])
    return b.part()
