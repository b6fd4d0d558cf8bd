"""Cuts the norms and RoPE out of a block's delegates, so that all layers can share them.

Decoding streams every weight through the CPU's caches, and so pushes out the state of each node
that runs only once a token. A delegate without weights is the same in every layer: the linker
keeps one copy, which stays in the cache.
"""

from collections.abc import Collection, Iterator
from itertools import groupby

from edgemake.formats.pte.program import Tree
from edgemake.formats.pte.xnn_graph import data_keys, reads, result, tensor_of
from edgemake.linker.editor import Delegate, Editor, Step

# A run of nodes is cut out if it has one of these. The activation between the two feed-forward
# products is left in place: its wide tensors would triple the arena, for no gain in speed.
_NORM_OR_HEADS = {"XNNReciprocalSquareRoot", "XNNStaticReshape"}


def has_weights(call: Delegate, weights: Collection[str]) -> bool:
    """`weights` are the digests of the stand-ins."""
    keys = (key for value in reads(*call.nodes) for key in data_keys(call.graph, value))
    return any(key.endswith(tuple(weights)) for key in keys)


def _sections(call: Delegate, weights: Collection[str]) -> Iterator[list[Tree]]:
    """The nodes in running order, in sections. Quantized activations cannot leave a delegate, so
    each section quantizes those that it reads."""
    converts = {
        result(node): node
        for node in call.nodes
        if tensor_of(call.graph["xvalues"][result(node)])["datatype"] == "xnn_datatype_qdint8"
    }
    nodes = (node for node in call.nodes if result(node) not in converts)
    runs = groupby(nodes, lambda node: has_weights(Delegate(call.graph, [node], {}), weights))
    section: list[Tree] = []
    for own, group in runs:
        run = list(group)
        if own or not any(node["xnode_union_type"] in _NORM_OR_HEADS for node in run):
            for node in run:
                needed = (converts[value] for value in reads(node) if value in converts)
                section += [*(convert for convert in needed if convert not in section), node]
        else:
            yield from filter(None, (section, run))
            section = []
    if section:
        yield section


def cut_shared(editor: Editor, weights: Collection[str]) -> None:
    steps: list[Step] = []
    for step in editor.steps:
        if not isinstance(step, Delegate):
            steps.append(step)
            continue
        bound = dict(step.bound)
        for nodes in _sections(step, weights):
            section = Delegate(step.graph, nodes, bound)
            for value in section.inputs():
                if value not in bound:
                    bound[value] = editor.add_tensor(step.scalar_type(value), step.dims(value))
            steps.append(section)
    editor.steps = steps
