"""Symbolic shapes double the compile time. So a part is traced at a fixed number of tokens, and
its tensors' bounds are raised afterwards."""

from edgemake.formats.pte.program import Tree
from edgemake.linker.editor import Delegate, Editor

TRACED = 3  # tokens in an example input


def token_axis(tensor: Tree) -> int:
    return int(len(tensor["sizes"]) > 2)  # [1, T, ...], or a mask's [T, context]


def stretch(editor: Editor, most_tokens: int) -> None:
    for value in editor.values:
        tensor = value["val"]
        if value["val_type"] != "Tensor" or tensor["data_buffer_idx"]:
            continue
        sizes, axis, is_state = tensor["sizes"], token_axis(tensor), "extra_tensor_info" in tensor
        if not is_state and sizes[axis : axis + 1] == [TRACED]:
            sizes[axis], tensor["shape_dynamism"] = most_tokens, "DYNAMIC_BOUND"
    for step in editor.steps:
        for node in step.nodes if isinstance(step, Delegate) else ():
            if node["xnode_union_type"] == "XNNStaticSlice":
                node["xnode_union"]["sizes"][1] = 0  # XNNPACK's word for the whole axis
