"""The channels whose order a model's function does not depend on.

The residual stream is one such set, and the inside of each feed-forward layer is another. Putting
a set in another order moves a row or a column of every tensor that touches it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from edgemake.graph.ops import INPUTS, Node, Weight
from edgemake.graph.spec import ModelSpec

# These treat all channels alike, apart from their weights, whose last axis is the channels'.
_ALIKE = (
    *("add", "subtract", "multiply", "scale", "shift", "soft_cap", "as_float32"),
    *("sigmoid", "tanh", "relu", "silu", "gelu", "exact_gelu", "softplus"),
    *("norm", "layer_norm", "gain", "bias", "add_positions", "position_bias"),
)
_FIXED = "fixed"


@dataclass(frozen=True)
class Channels:
    """Tensors are named canonically. `readers` are the matrices whose columns these are."""

    axes: tuple[tuple[str, int], ...]
    readers: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.readers[0]


def _axes(weight: Weight) -> range:
    return range(len(weight.shape))


def _links(
    node: Node, prefix: str, own: Hashable, inputs: Sequence[tuple[Hashable, Node]]
) -> list[tuple[Hashable, Hashable]]:
    """Pairs that must have one order. An axis of a tensor is (name, axis)."""
    names, given = [prefix + weight.name for weight in node.weights], [key for key, _ in inputs]
    if len(node.shape) == 1 and node.op == "linear":
        return [(given[0], (names[0], 1)), *((own, (name, 0)) for name in names)]
    if node.op == "lookup":
        return [(own, (names[0], 1))]
    if node.op == "mean":
        return [(own, _FIXED)]
    axes = [(name, at) for name, w in zip(names, node.weights, strict=True) for at in _axes(w)]
    if len(node.shape) == 1 and node.op in _ALIKE:
        last = [(prefix + w.name, _axes(w)[-1]) for w in node.weights if w.shape != (1,)]
        return [(own, key) for key in (*last, *(k for k, x in inputs if x.shape == node.shape))]
    return [(key, _FIXED) for key in (own, *given, *axes)]


@lru_cache(maxsize=8)
def free_channels(spec: ModelSpec) -> tuple[Channels, ...]:
    """The sets that some matrix reads, in running order."""
    parent: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (up := parent.setdefault(key, key)) != key:
            parent[key] = key = parent[up]
        return key

    links: list[tuple[Hashable, Hashable]] = [(("embedding", 1), ("classifier", 1))] * spec.tied
    for method in spec.methods:
        latest: dict[str, Hashable] = {}
        for at, part in enumerate(spec.parts_of(method)):
            graph, keys = part.graph, [(method, at, i) for i in range(len(part.graph.nodes))]
            given = zip(graph.of(*INPUTS), part.inputs, strict=True)
            links += [(keys[index], latest.get(name, _FIXED)) for index, name in given]
            for key, node in zip(keys, graph.nodes, strict=True):
                if node.op not in INPUTS:
                    inputs = [(keys[index], graph.nodes[index]) for index in node.inputs]
                    links += _links(node, part.prefix, key, inputs)
            latest |= {name: keys[i] for name, i in zip(part.outputs, graph.outputs, strict=True)}
        links += [(latest[name], _FIXED) for name in part.outputs]
    for first, second in links:
        parent[root(first)] = root(second)
    sets: dict[Hashable, list[tuple[str, int]]] = {}
    for axis in ((name, axis) for name, weight in spec.weights.items() for axis in _axes(weight)):
        if axis in parent and root(axis) != root(_FIXED):
            sets.setdefault(root(axis), []).append(axis)
    matrices = spec.shapes("matrix")
    found = (
        Channels(tuple(axes), tuple(name for name, axis in axes if axis and name in matrices))
        for axes in sets.values()
    )
    return tuple(channels for channels in found if channels.readers)


def stream_readers(spec: ModelSpec) -> list[str]:
    """The matrices that read the residual stream, if its order is free."""
    found = (each for each in free_channels(spec) if ("embedding", 1) in each.axes)
    return [name for channels in found for name in channels.readers]
