"""The graph: what a model computes, as plain data.

Every value has an axis of tokens first. No shape lists it, so nothing can mistake another for it.
For a clip or a picture it has a fixed number of rows, which the part's input states.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

from edgemake.graph.rope import Rope

Role = Literal["matrix", "table", "norm", "bias", "constant"]

INPUTS = ("input", "shared_cache", "samples", "rope_rows", "causal_mask", "padding_mask")
PADDED = -30000.0  # added to a score that is hidden: far below any other, and finite in fp16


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
    name: str = ""  # in the static form


@dataclass(frozen=True)
class Operation:
    """What a node may be. `interpreter.operations` gives it its meaning.

    In a shape a letter is an extent, `*` and `#` are any leading axes, and `_` is no axis: one id,
    mask value or sample. A `?` follows a weight or an attribute that may be left out.
    """

    shapes: str
    weights: str = ""
    attributes: str = ""
    rule: str = ""  # what `holds` asks of the node and of its inputs' shapes
    holds: Callable[..., bool] = lambda node, *shapes: True


_UNARY, _POOLING = Operation("* -> *"), Operation("c, _ -> c")
_BINARY = Operation(
    "*, # -> *",
    rule="each extent of the second input must be 1 or the first input's",
    holds=lambda _, x, y: len(x) == len(y) and all(b in (1, a) for a, b in zip(x, y, strict=True)),
)
_GROUPED = "h must be a multiple of g", lambda node, q, k, *rest: q[0] % k[0] == 0
OPERATIONS = {
    "input": Operation("-> *", attributes="sizes?"),
    "lookup": Operation("_ -> c", "nc"),
    "linear": Operation("*c -> *r", "rc, r?"),
    "norm": Operation("*c -> *c", "c?", "value?"),
    "layer_norm": Operation("*c -> *c", "c, c?", "value?"),
    "softmax": Operation("*c -> *c"),
    "mean": Operation("*c -> *1"),
    "reshape": Operation(
        "* -> #",
        rule="the number of values must stay the same",
        holds=lambda node, x: math.prod(x) == math.prod(node.shape),
    ),
    "slice": Operation(
        "* -> #",
        attributes="axis? start?",
        rule="the slice must lie inside its input",
        holds=lambda n, x: 0 <= n.start <= x[n.axis] - n.shape[n.axis],
    ),
    "concat": Operation(
        "*a, *b -> *c",
        rule="its shape must be given, and end in the sum of its inputs' last axes",
        holds=lambda n, x, y: n.shape[-1] == x[-1] + y[-1],
    ),
    # Element by element
    **dict.fromkeys(("add", "subtract", "multiply"), _BINARY),
    **dict.fromkeys(("scale", "shift"), Operation("* -> *", attributes="value?")),
    **dict.fromkeys(("abs", "log", "square", "sigmoid", "tanh", "as_float32"), _UNARY),
    **dict.fromkeys(("relu", "silu", "gelu", "exact_gelu", "softplus"), _UNARY),
    "soft_cap": Operation("* -> *", attributes="value"),
    "bias": Operation("*c -> *c", "#c"),
    "gain": Operation(
        "*c -> *c",
        "n",
        rule="n must be 1 or c",
        holds=lambda node, x: node.weights[0].shape[0] in (1, x[-1]),
    ),
    # Positions, and state
    **dict.fromkeys(("add_positions", "position_bias"), Operation("c -> c", "nc")),
    "rope": Operation(
        "hw -> hw",
        attributes="rope value",
        rule="the RoPE must turn an even number of a head's channels",
        holds=lambda node, x: node.rope.dim in range(0, x[1] + 1, 2),
    ),
    "cache": Operation("hw -> hw", attributes="window?"),
    "shared_cache": Operation("-> hw", attributes="window?"),
    "attention": Operation("hw, gw, gw -> hw", "", "value window? cap?", *_GROUPED),
    "conv": Operation("c -> c", "c1t, c?"),
    "delta_rule": Operation("gk, gk, hw, h, h -> hw"),
    # A whole text in one call
    "padding": Operation("_ -> 1"),
    "full_attention": Operation("hw, gw, gw, 1 -> hw", "nh?", "value window?", *_GROUPED),
    **dict.fromkeys(("mean_of_tokens", "max_of_tokens", "first_token", "last_token"), _POOLING),
    # A clip or a picture
    "samples": Operation("-> _", attributes="sizes"),
    "log_mel": Operation("_ -> f", attributes="sizes value?"),
    "rearrange": Operation("* -> #", attributes="sizes order"),
    "neighbours": Operation("c -> n", attributes="sizes"),
    "heads_as_rows": Operation("hw -> rw"),
    "attend_to_all": Operation("hw, rw, rw -> hw", attributes="value"),
    "keep": Operation("* -> *", attributes="sizes"),
    # Only in the static form
    "rope_rows": Operation("-> 11tw", attributes="rope value axis?"),
    **dict.fromkeys(("causal_mask", "padding_mask"), Operation("-> 11tk", attributes="window?")),
    "after_past": Operation("* -> #", attributes="axis start"),
    "matmul": Operation("*mk, *kn -> *mn"),
    "masked_softmax": Operation("*k, #k -> *k"),
    "transpose": Operation("* -> #", attributes="order"),
}
_UNSET = {field.name: field.default for field in fields(Node)[4:-1]}


def _match(patterns: str, shapes: Sequence[tuple[int, ...]], bound: dict[str, Any]) -> bool:
    """Whether the shapes are those listed. Each letter's first extent is kept in `bound`."""
    wanted = patterns.replace(",", " ").split()
    if not len(wanted) - patterns.count("?") <= len(shapes) <= len(wanted):
        return False
    for pattern, shape in zip(wanted, shapes, strict=False):
        letters, extents = pattern.strip("_?"), list[Any](shape)
        if letters[:1] in ("*", "#") and (leading := len(shape) - len(letters) + 1) >= 0:
            extents[:leading] = [shape[:leading]]
        if len(letters) != len(extents) or extents != [*map(bound.setdefault, letters, extents)]:
            return False
    return True


def misuse(node: Node, inputs: Sequence[Node]) -> str | None:
    """How a node differs from its operation's declaration, if it does."""
    if not (declared := OPERATIONS.get(node.op)):
        return "there is none of that name"
    shapes, weights, bound = [x.shape for x in inputs], [w.shape for w in node.weights], {"1": 1}
    found = f"this node is {', '.join(map(str, shapes))} -> {node.shape}"
    if not _match(declared.shapes.replace("->", ""), [*shapes, node.shape], bound):
        return f"its shapes must be {declared.shapes}, but {found}"
    if not _match(declared.weights, weights, bound):
        return f"its weights must be [{declared.weights}], but they are {weights}, and {found}"
    given = {name for name, unset in _UNSET.items() if getattr(node, name) != unset}
    if extra := sorted(given - set(declared.attributes.replace("?", "").split())):
        return f"it takes no {extra[0]}"
    if missing := [n for n in declared.attributes.split() if n[-1] != "?" and n not in given]:
        return f"its {missing[0]} is not given"
    for at, x in enumerate(inputs):
        if x.op.endswith("cache") != (node.op == "attention" and at > 0):
            return "attention's keys and values must be caches, and nothing else can read one"
    return None if declared.holds(node, *shapes) else f"{declared.rule}, but {found}"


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

    def walk(self, compute: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """The outputs, where each node is `compute(node, *arguments)`."""
        values: dict[int, Any] = dict(zip(self.of(*INPUTS), inputs, strict=True))
        for index, node in enumerate(self.nodes):
            if index not in values:
                values[index] = compute(node, *(values[i] for i in node.inputs))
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
    """What a backend must have to compute these parts, in order of first use.

    A backend lists by themselves "capped_attention", which has a soft cap, "relative_attention",
    which has a table of biases by distance, and an input of "fixed_rows".
    """

    def name(node: Node) -> str:
        if node.op == "full_attention" and node.weights:
            return "relative_attention"
        if node.op == "input":
            return "fixed_rows" * bool(node.sizes)
        return "capped_attention" if node.cap else node.op

    nodes = (node for graph in dict.fromkeys(part.graph for part in parts) for node in graph.nodes)
    return list(dict.fromkeys(filter(None, map(name, nodes))))
