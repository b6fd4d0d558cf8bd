"""A second way through a block, taken when a call has one token.

It calls the same delegates where they hold weights. The others it may change: attention may
be XNNPACK's, and as one token's slices and reshapes are contiguous, they become views, not nodes.
"""

import copy
import math
from collections.abc import Callable, Collection
from functools import cache

from edgemake.formats.pte.program import Tree
from edgemake.formats.pte.xnn_graph import data_keys, reads, result, tensor_of
from edgemake.linker.decode_attention import attend_one_token, suits_xnnpack
from edgemake.linker.dynamic_tokens import token_axis
from edgemake.linker.editor import Delegate, Editor, Kernel, Skip, Step
from edgemake.linker.sharing import has_weights


def _branch(editor: Editor, x: int, many: list[Step], one: list[Step]) -> list[Step]:
    """`x` is a tensor of the shape [1, T, ...]."""
    if editor.tensor(x)["sizes"][1] == 1:
        return one
    unit, count = editor.add("Int", int_val=1), editor.add("Int", int_val=0)
    several, never = (editor.add("Bool", bool_val=False) for _ in range(2))
    return [
        Kernel("aten::sym_size.int", [x, unit, count]),
        Kernel("executorch_prim::gt.Scalar", [count, unit, several]),
        Skip(len(many) + 1, unless=several),
        *many,
        Skip(len(one), unless=never),
        *one,
    ]


def branch_attention(editor: Editor) -> None:
    """Only the change that decides the logits. This suits any program, such as a whole model."""
    steps: list[Step] = []
    for step in editor.steps:
        if isinstance(step, Kernel) and suits_xnnpack(editor, step):
            steps += _branch(editor, step.args[0], [step], attend_one_token(editor, step))
        else:
            steps.append(step)
    editor.steps = steps


def _twins(editor: Editor, movable: set[int]) -> Callable[[int], int]:
    """Gives each of a part's own activations a twin for one token, and notes it as `movable`."""

    def address(tensor: Tree) -> tuple[int, ...]:
        return tuple(tensor.get("allocation_info", {}).values())

    tensors = [value["val"] for value in editor.values if value["val_type"] == "Tensor"]
    lasting = [tensor for tensor in tensors if "extra_tensor_info" in tensor]
    lasting += [editor.tensor(index) for index in editor.outputs]
    kept = {address(tensor) for tensor in lasting} - {()}
    homes: dict[tuple[int, ...], int] = {}  # tensors at one address are views of each other

    @cache
    def twin(index: int) -> int:
        tensor = editor.tensor(index)
        if editor.values[index]["val_type"] != "Tensor" or tensor["data_buffer_idx"]:
            return index
        if index in (*editor.inputs, *editor.outputs) or address(tensor) in kept:
            return index
        sizes = list(tensor["sizes"])
        if tensor["shape_dynamism"] != "STATIC":
            sizes[token_axis(tensor)] = 1
        if not (at := address(tensor)):  # et_view points it at its base on each call
            return editor.add("Tensor", **editor.view(index, sizes))
        if at in homes:
            movable.discard(homes[at])  # this view would be left behind
            return editor.add("Tensor", **editor.view(homes[at], sizes))
        homes[at] = editor.add_tensor(tensor["scalar_type"], sizes)
        movable.add(homes[at])
        return homes[at]

    return twin


def _for_one_token(graph: Tree) -> Tree:
    graph = copy.deepcopy(graph)
    for index, value in enumerate(graph["xvalues"]):
        if len(dims := tensor_of(value)["dims"]) > 2 and not data_keys(graph, index):
            dims[1] = 1
    return graph


def _view_offset(call: Delegate, node: Tree) -> int | None:
    """Where a node's output begins in its input, if it is one stretch of that."""
    kind, fields = node["xnode_union_type"], node["xnode_union"]
    if kind != "XNNStaticSlice":
        return 0 if kind == "XNNStaticReshape" else None
    whole, share = call.dims(fields["input_id"]), call.dims(result(node))
    if math.prod(whole[:2]) > 1 or whole[3:] != share[3:]:
        return None
    return int(fields["offsets"][2] * math.prod(whole[3:]))


def _with_views(editor: Editor, call: Delegate, movable: set[int]) -> Delegate:
    """The call without the slices and reshapes at its edges. `movable` are the method's tensors
    that may be put in another's memory, or lend theirs."""
    bound, nodes = dict(call.bound), list(call.nodes)

    def place(value: int) -> int:
        if value not in bound:
            bound[value] = editor.add_tensor(call.scalar_type(value), call.dims(value))
            movable.add(bound[value])
        return bound[value]

    for node in call.nodes:
        (source, *_), target, offset = reads(node), result(node), _view_offset(call, node)
        at_start = source in bound and source not in map(result, nodes)
        at_end = target in bound and target not in reads(*nodes)
        free = all(bound[value] in movable for value in (source, target) if value in bound)
        if offset is not None and free and (at_start or at_end):
            view = editor.view(place(source), call.dims(target), offset)
            editor.values[place(target)]["val"] = view
            nodes.remove(node)
    return Delegate(call.graph, nodes, bound)


def branch_block(editor: Editor, weights: Collection[str]) -> None:
    """For a part whose first input is x. `weights` are the digests of its stand-ins."""
    movable: set[int] = set()
    twin, steps = _twins(editor, movable), list[Step]()
    for step in editor.steps:
        if isinstance(step, Kernel):
            kernel = Kernel(step.name, [*map(twin, step.args)])
            steps += attend_one_token(editor, kernel) if suits_xnnpack(editor, kernel) else [kernel]
        elif isinstance(step, Delegate):
            bound = {value: twin(step.bound[value]) for value in step.inputs() + step.outputs()}
            graph = step.graph if has_weights(step, weights) else _for_one_token(step.graph)
            steps.append(Delegate(graph, step.nodes, bound))
    one: list[Step] = []
    for step in steps:
        if not isinstance(step, Delegate) or has_weights(step, weights):
            one.append(step)
        elif (lean := _with_views(editor, step, movable)).nodes:
            one.append(lean)
    editor.steps = _branch(editor, editor.inputs[0], editor.steps, one)
