"""Functions from graph to graph. All but `add_lora` keep what it computes.

Without its pattern, one does nothing.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from edgemake.graph.builder import Builder, Value
from edgemake.graph.layout import Format, Layout
from edgemake.graph.ops import INPUTS, Graph, Node, Weight

# Gets a node's index and the new values of the nodes before it. None keeps the node.
Rule = Callable[[int, Sequence[Value]], Value | None]
LORA_DOWN, LORA_UP = "_lora_a", "_lora_b"  # after the name of the matrix that they adapt


def rebuilt(graph: Graph, rule: Rule) -> Graph:
    builder, values = Builder(), list[Value]()
    for index, node in enumerate(graph.nodes):
        inputs = tuple(values[i].index for i in node.inputs)
        values.append(rule(index, values) or builder.add(replace(node, inputs=inputs)))
    outputs = [values[index].index for index in graph.outputs]
    live = set(outputs)
    for index, node in reversed(list(enumerate(builder.nodes))):
        if index in live or node.op in INPUTS:
            live |= {index, *node.inputs}
    place = {old: new for new, old in enumerate(sorted(live))}
    nodes = (builder.nodes[old] for old in place)
    return Graph(
        tuple(replace(node, inputs=tuple(place[i] for i in node.inputs)) for node in nodes),
        tuple(place[index] for index in outputs),
    )


def _changed(graph: Graph, changes: dict[int, Node]) -> Graph:
    return replace(graph, nodes=tuple(changes.get(i, n) for i, n in enumerate(graph.nodes)))


def drop_long_windows(graph: Graph, context: int) -> Graph:
    """A window that the context never outgrows is plain causal attention."""
    long = ((i, n) for i, n in enumerate(graph.nodes) if n.window and n.window >= context)
    return _changed(graph, {index: replace(node, window=None) for index, node in long})


def fold_attention_scale(graph: Graph) -> Graph:
    """Moves attention's scale into the RoPE tables of q and k, where it costs nothing."""
    nodes, changes = graph.nodes, dict[int, Node]()
    for index in graph.of("attention"):
        query, cache, _ = nodes[index].inputs
        turned = (query, *nodes[cache].inputs)
        private = all(len(graph.users[i]) == 1 for i in (cache, *turned))
        if private and [nodes[i].op for i in turned] == ["rope", "rope"]:
            root = nodes[index].value ** 0.5
            changes |= {i: replace(nodes[i], value=nodes[i].value * root) for i in turned}
            changes[index] = replace(nodes[index], value=1.0)
    return _changed(graph, changes)


def join_linears(graph: Graph, form: Callable[[str], Hashable]) -> Graph:
    """Neighbours of one input and one `form` become one product, named q+k+v or the like."""
    nodes, runs, made = graph.nodes, dict[int, list[int]](), dict[int, Value]()

    def kind(index: int) -> Hashable:
        return nodes[index].inputs, form(nodes[index].weights[0].name), len(nodes[index].weights)

    for _, group in groupby(graph.of("linear"), kind):
        if len(run := list(group)) > 1:
            runs |= dict.fromkeys(run, run)

    def rule(index: int, values: Sequence[Value]) -> Value | None:
        if not (run := runs.get(index)):
            return None
        rows, first = [nodes[i].shape[0] for i in run], nodes[run[0]]
        if index == run[0]:
            name = "+".join(nodes[i].weights[0].name for i in run)
            weights = tuple(
                Weight(name + suffix, (sum(rows), *weight.shape[1:]), weight.role)
                for suffix, weight in zip(("", ".bias"), first.weights, strict=False)
            )
            x = values[first.inputs[0]]
            made[index] = x.apply("linear", shape=(sum(rows),), weights=weights)
        return made[run[0]].slice(sum(rows[: run.index(index)]), nodes[index].shape[0])

    return rebuilt(graph, rule)


def split_outliers(graph: Graph, layout: Layout) -> tuple[Graph, dict[str, Format]]:
    """A matrix or a table with outlier columns becomes two. Also gives each stored one's format.

    A joined matrix has the format of its first member.
    """
    forms: dict[str, Format] = {}

    def rule(index: int, values: Sequence[Value]) -> Value | None:
        node = graph.nodes[index]
        if not (node.weights and (form := layout.get(node.weights[0].name.partition("+")[0]))):
            return None
        (whole, *bias), x = node.weights, values[node.inputs[0]]
        pieces = form.pieces(whole.shape[1])
        forms.update({whole.name + suffix: piece for suffix, piece, _ in pieces})
        if not form.outliers:
            return None
        first, rest = (
            replace(whole, name=whole.name + suffix, shape=(whole.shape[0], len(own)))
            for suffix, _, own in pieces
        )
        if node.op == "linear":
            a, b = x.split(first.shape[1], rest.shape[1])
            product = a.apply("linear", shape=node.shape, weights=(first,))
            return product + b.apply("linear", shape=node.shape, weights=(rest, *bias))
        a, b = (x.lookup(table.name, *table.shape) for table in (first, rest))
        return a.apply("concat", b, shape=node.shape)

    return rebuilt(graph, rule), forms


def add_lora(graph: Graph, ranks: Mapping[str, int]) -> Graph:
    """Adds x @ down.T @ up.T to the product of each matrix named.

    The updates of one input come before all its products, so that `join_linears` joins the same
    matrices as without them, and the file needs no other bytes of the base model.
    """
    nodes, updates = graph.nodes, dict[int, Value]()

    def rule(index: int, values: Sequence[Value]) -> Value | None:
        if (node := nodes[index]).op != "linear":
            return None
        x = values[node.inputs[0]]
        products = [i for i in graph.of("linear") if nodes[i].inputs == node.inputs]
        if index == products[0]:
            names = {i: name for i in products if (name := nodes[i].weights[0].name) in ranks}
            narrow = {i: x.linear(name + LORA_DOWN, ranks[name]) for i, name in names.items()}
            for i, name in names.items():
                updates[i] = narrow[i].linear(name + LORA_UP, nodes[i].shape[0])
        if index not in updates:
            return None
        return x.builder.add(replace(node, inputs=(x.index,))) + updates[index]

    return rebuilt(graph, rule)


def join_ropes(graph: Graph) -> Graph:
    """Turns neighbouring slices of one product, as q and k are, at once."""
    nodes, pairs, made = graph.nodes, dict[int, tuple[int, int, Node]](), dict[int, Value]()

    def source(index: int) -> Node | None:
        heads = nodes[nodes[index].inputs[0]]
        piece = nodes[heads.inputs[0]] if heads.op == "reshape" else None
        return piece if piece and piece.op == "slice" and len(piece.shape) == 1 else None

    for a, b in pairwise(graph.of("rope")):
        first, second, alike = source(a), source(b), [nodes[a], nodes[b]]
        if first and second and len({(n.rope, n.value, n.shape[1]) for n in alike}) == 1:
            adjacent = first.start + first.shape[0] == second.start
            if adjacent and first.inputs == second.inputs and a not in pairs:
                pairs |= dict.fromkeys((a, b), (a, b, first))

    def rule(index: int, values: Sequence[Value]) -> Value | None:
        if index not in pairs:
            return None
        (a, b, first), node = pairs[index], nodes[index]
        (before, width), (after, _) = nodes[a].shape, nodes[b].shape
        if index == a:
            both = values[first.inputs[0]].slice(first.start, (before + after) * width)
            made[a] = both.heads(width).apply("rope", rope=node.rope, value=node.value)
        return made[a].slice(0 if index == a else before, node.shape[0], axis=0)

    return rebuilt(graph, rule)
