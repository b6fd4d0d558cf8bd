"""The graph: what a model computes, as plain data.

Every value has an axis of tokens first. No shape lists it, so nothing can mistake another for it.
For a clip or a picture it has a fixed number of rows, which the part's input states.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from edgemake.graph.rope import Rope

Role = Literal["matrix", "table", "norm", "bias", "constant"]

# Each operation's meaning is its method in `interpreter.operations.Interpreter`.
INPUTS = ("input", "shared_cache", "samples")
VARIANTS = ("soft_cap", "norm_without_gain", "second_input")  # that a backend lists by themselves
PADDED = -30000.0  # what `padding` adds to a padded token's scores; finite in fp16
ELEMENTWISE = ("add", "multiply", "scale", "sigmoid", "tanh", "silu", "gelu", "softplus")


@dataclass(frozen=True)
class Weight:
    """`name` lacks its part's prefix. A `sensitive` matrix stays float unless a rule names it."""

    name: str
    shape: tuple[int, ...]
    role: Role
    sensitive: bool = False


@dataclass(frozen=True)
class Node:
    """`inputs` are indices of earlier nodes. `shape` is one token's: a width, or heads of one."""

    op: str
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    weights: tuple[Weight, ...] = ()
    value: float = 0.0  # a norm's epsilon, or the factor of `scale`, `rope` and `attention`
    window: int | None = None  # how many tokens a query sees, its own included
    cap: float | None = None  # attention's scores become cap * tanh(scores / cap)
    rope: Rope | None = None
    axis: int = 0  # of a slice, within `shape`
    start: int = 0
    sizes: tuple[int, ...] = ()  # an input's fixed rows, or as the operation says
    order: tuple[int, ...] = ()  # of the axes after `rearrange`


@dataclass(frozen=True)
class Graph:
    """Nodes in running order."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def of(self, *ops: str) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op in ops]

    @cached_property
    def users(self) -> list[list[int]]:
        """The nodes that read each node. An output is read by -1."""
        found: list[list[int]] = [[-1] * self.outputs.count(i) for i in range(len(self.nodes))]
        for index, node in enumerate(self.nodes):
            for argument in node.inputs:
                found[argument].append(index)
        return found

    @property
    def weights(self) -> list[Weight]:
        return [weight for node in self.nodes for weight in node.weights]

    @property
    def matrices(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.role == "matrix"]

    def walk(self, visitor: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, where each node is `visitor.OP(node, *arguments)`."""
        values: dict[int, Any] = dict(zip(self.of(*INPUTS), inputs, strict=True))
        for index, node in enumerate(self.nodes):
            if index not in values:
                values[index] = getattr(visitor, node.op)(node, *(values[i] for i in node.inputs))
            for argument in set(node.inputs):
                if -1 not in (users := self.users[argument]) and users[-1] == index:
                    del values[argument]
        return [values[index] for index in self.outputs]


@dataclass(frozen=True)
class Part:
    """A graph's place in a model. Each input is the latest output of that name, or "tokens"."""

    prefix: str
    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    method: str = "forward"

    @property
    def is_block(self) -> bool:
        return "layers." in self.prefix


def operations(parts: Sequence[Part]) -> list[str]:
    """What a backend must have to compute these parts, in order of first use."""
    found = []
    for graph in dict.fromkeys(part.graph for part in parts):
        for node in graph.nodes:
            found += [node.op, *["soft_cap"] * bool(node.cap)]
            found += ["norm_without_gain"] * (node.op == "norm" and not node.weights)
        found += ["second_input"] * (len(graph.of("input")) > 1)
    return [name for name in dict.fromkeys(found) if name != "input"]
