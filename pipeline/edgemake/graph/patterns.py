"""What calibration needs to find in a graph: who shares an input, and what can be folded where."""

from dataclasses import dataclass
from functools import lru_cache

from edgemake.graph.ops import Graph, Node

_ELEMENTWISE = (
    "add",
    "multiply",
    "scale",
    "sigmoid",
    "tanh",
    "relu",
    "silu",
    "gelu",
    "exact_gelu",
    "softplus",
)


@dataclass(frozen=True)
class Group:
    """The matrices that read the node `source`, and the changes of it that neighbours can undo."""

    source: int
    linears: tuple[int, ...]
    names: tuple[str, ...]
    residual: tuple[int, float] | None  # the node that the product is added to, and its factor
    attends: bool  # a product becomes keys or values
    scaled: tuple[str, ...]  # dividing these tensors' rows divides the channels
    ordered: tuple[str, ...]  # reordering these tensors' rows reorders the channels
    values: tuple[str, ...]  # the tensors that write the values whose mix the channels are
    value_heads: int = 0

    @property
    def folds(self) -> bool:
        return bool(self.scaled or self.ordered or self.values)


def _names(node: Node) -> tuple[str, ...]:
    return tuple(weight.name for weight in node.weights)


def _private(graph: Graph, index: int) -> bool:
    return len(graph.users[index]) == 1


def _scaled(graph: Graph, index: int) -> tuple[str, ...]:
    node = graph.nodes[index]
    if node.op in ("norm", "layer_norm", "linear"):
        return _names(node)
    factors = node.inputs[::-1] if node.op in ("multiply", "scale") else ()
    alike = (i for i in factors if _private(graph, i) and graph.nodes[i].shape == node.shape)
    return next(filter(None, (_scaled(graph, i) for i in alike)), ())


def _ordered(graph: Graph, index: int) -> tuple[str, ...]:
    node = graph.nodes[index]
    if node.op == "linear":
        return _names(node)
    if node.op not in _ELEMENTWISE or not all(_private(graph, i) for i in node.inputs):
        return ()
    found = [_ordered(graph, i) for i in node.inputs]
    return sum(found, ()) if all(found) else ()


def _values(graph: Graph, index: int) -> tuple[tuple[str, ...], int]:
    chain = [graph.nodes[index]]
    for op in ("reshape", "attention", "cache", "reshape"):
        if chain[-1].op != op or not _private(graph, index := chain[-1].inputs[-1]):
            return (), 0
        chain.append(graph.nodes[index])
    return (_names(chain[-1]), chain[2].shape[0]) if chain[-1].op == "linear" else ((), 0)


def _residual(graph: Graph, index: int, factor: float = 1.0) -> tuple[int, float] | None:
    (user, *others) = graph.users[index]
    if others or user < 0:
        return None
    node = graph.nodes[user]
    if node.op == "scale":
        return _residual(graph, user, factor * node.value)
    return (node.inputs[0], factor) if node.op == "add" and node.inputs[0] < index else None


def _attends(graph: Graph, index: int) -> bool:
    ops = {user: graph.nodes[user].op for user in graph.users[index] if user >= 0}
    return any(op == "cache" or (op != "linear" and _attends(graph, i)) for i, op in ops.items())


@lru_cache(maxsize=64)
def groups(graph: Graph) -> list[Group]:
    """In running order."""
    readers: dict[int, list[int]] = {}
    for index in graph.of("linear"):
        readers.setdefault(graph.nodes[index].inputs[0], []).append(index)
    found = []
    for source, linears in readers.items():
        free, alone = graph.users[source] == linears, len(linears) == 1
        found.append(
            Group(
                source,
                tuple(linears),
                tuple(graph.nodes[index].weights[0].name for index in linears),
                _residual(graph, linears[0]) if alone else None,
                not alone and any(_attends(graph, index) for index in linears),
                _scaled(graph, source) if free else (),
                _ordered(graph, source) if free else (),
                *(_values(graph, source) if free and alone else ((), 0)),
            )
        )
    return found
