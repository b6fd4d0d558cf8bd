"""Writing a graph as expressions: `x + x.norm("ffn_norm", eps).linear("up", rows).gelu()`."""

import math
import traceback
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.graph.ops import Graph, Node, Part, Role, Weight, misuse
from edgemake.graph.rope import Rope


def _refuse(op: str, why: str) -> None:
    """At the line of the family that asked for the node."""
    frames = reversed(traceback.extract_stack())
    caller = next(f for f in frames if Path(f.filename).parent != Path(__file__).parent)
    fix = "correct the family's graph; the manual's page on operations has each one's shapes"
    message = f"the model's graph misuses the operation {op}: {why}"
    raise InputError(Problem(message, fix, where=f"{caller.filename}:{caller.lineno}"))


class Builder:
    """One part. `biases` names the matrices and convolutions that have one."""

    def __init__(self, biases: Container[str] = ()) -> None:
        self.biases = biases
        self.nodes: list[Node] = []
        self._inputs: list[str] = []
        self._outputs: dict[str, int] = {}

    def add(self, node: Node) -> "Value":
        if why := misuse(node, [self.nodes[index] for index in node.inputs]):
            _refuse(node.op, why)
        self.nodes.append(node)
        return Value(self, len(self.nodes) - 1)

    def input(self, name: str, *shape: int, rows: int = 0) -> "Value":
        """With `rows`, it has that many in place of the call's tokens."""
        self._inputs.append(name)
        return self.add(Node("input", (), shape, sizes=(rows,) if rows else ()))

    def samples(self, name: str, most: int) -> "Value":
        """Sound, as one axis of floats."""
        self._inputs.append(name)
        return self.add(Node("samples", (), (), sizes=(most,)))

    def shared_cache(self, name: str, heads: int, width: int, window: int | None) -> "Value":
        """A cache that an earlier part fills, and gives as its output `name`."""
        self._inputs.append(name)
        return self.add(Node("shared_cache", (), (heads, width), window=window))

    def output(self, name: str, value: "Value") -> None:
        self._outputs[name] = value.index

    def part(self, prefix: str = "", method: str = "forward") -> Part:
        graph = Graph(tuple(self.nodes), tuple(self._outputs.values()))
        return Part(prefix, graph, tuple(self._inputs), tuple(self._outputs), method)


@dataclass(frozen=True)
class Value:
    builder: Builder
    index: int

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.index]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    def apply(
        self, op: str, *others: "Value", shape: tuple[int, ...] = (), **fields: Any
    ) -> "Value":
        """Any operation. By default its result is shaped as this value."""
        if any(value.builder is not self.builder for value in others):
            _refuse(op, "an input belongs to another part")
        inputs = tuple(value.index for value in (self, *others))
        return self.builder.add(Node(op, inputs, shape or self.shape, **fields))

    def __add__(self, other: "Value") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Value") -> "Value":
        return self.apply("subtract", other)

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return self.apply("multiply", other)
        return self if other == 1 else self.apply("scale", value=float(other))

    def _biased(self, weight: Weight, bias: bool | None = None) -> tuple[Weight, ...]:
        if not (weight.name in self.builder.biases if bias is None else bias):
            return (weight,)
        return weight, Weight(f"{weight.name}.bias", weight.shape[:1], "bias")

    def lookup(self, name: str, rows: int, width: int) -> "Value":
        return self.apply("lookup", shape=(width,), weights=(Weight(name, (rows, width), "table"),))

    def linear(
        self,
        name: str,
        rows: int,
        *,
        bias: bool | None = None,
        sensitive: bool = False,
        role: Role = "matrix",
    ) -> "Value":
        """Unless `bias` says, the matrix has one if the builder's `biases` name it.

        No scheme quantizes a matrix whose role is "constant".
        """
        matrix = Weight(name, (rows, self.shape[-1]), role, sensitive)
        return self.apply("linear", shape=(rows,), weights=self._biased(matrix, bias))

    def norm(self, name: str | None, eps: float) -> "Value":
        """RMS norm over the last axis, with the gain `name` if there is one."""
        weights = (Weight(name, self.shape[-1:], "norm"),) if name else ()
        return self.apply("norm", weights=weights, value=eps)

    def layer_norm(self, name: str, eps: float, *, bias: bool = True) -> "Value":
        """LayerNorm over the last axis, with the gain `name`."""
        weights = self._biased(Weight(name, self.shape[-1:], "norm"), bias)
        return self.apply("layer_norm", weights=weights, value=eps)

    def rearrange(self, sizes: tuple[int, ...], order: tuple[int, ...], width: int) -> "Value":
        """All the fixed rows as one array of `sizes`, transposed, and cut into rows of `width`."""
        return self.apply("rearrange", shape=(width,), sizes=sizes, order=order)

    def heads(self, width: int) -> "Value":
        return self.apply("reshape", shape=(math.prod(self.shape) // width, width))

    def flat(self) -> "Value":
        return self.apply("reshape", shape=(math.prod(self.shape),))

    def slice(self, start: int, size: int, axis: int = -1) -> "Value":
        axis %= len(self.shape)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.apply("slice", shape=shape, axis=axis, start=start)

    def split(self, *sizes: int) -> list["Value"]:
        return [self.slice(sum(sizes[:i]), size) for i, size in enumerate(sizes)]

    def rope(self, rope: Rope | None) -> "Value":
        return self.apply("rope", rope=rope, value=1.0) if rope else self

    def cache(self, window: int | None) -> "Value":
        """These heads after those of the earlier tokens. Only attention can read the result."""
        return self.apply("cache", window=window)

    def attend(
        self, keys: "Value", values: "Value", scale: float, cap: float | None = None
    ) -> "Value":
        """Causal attention of these queries to two caches, within their window."""
        return self.apply("attention", keys, values, value=scale, window=keys.node.window, cap=cap)

    def conv(self, name: str, taps: int) -> "Value":
        """Each channel's own filter over its last `taps` tokens."""
        kernel = Weight(name, (self.shape[0], 1, taps), "constant")
        return self.apply("conv", weights=self._biased(kernel))

    def gain(self, name: str, size: int) -> "Value":
        return self.apply("gain", weights=(Weight(name, (size,), "constant"),))

    def bias(self, name: str) -> "Value":
        return self.apply("bias", weights=(Weight(name, self.shape[-1:], "bias"),))

    def soft_cap(self, cap: float | None) -> "Value":
        return self.apply("soft_cap", value=cap) if cap else self
