"""Attention for one token, as XNNPACK nodes.

ExecuTorch's kernel is made for many tokens. For one, it reads and repacks the cache once for every
query head. Here the heads that share a key head are the rows of one product.

The graph has no constant, as a runtime with XNNPACK's weights cache frees those that no product
packs. So attention's scale must already be in q and k.
"""

from typing import Any

from edgemake.formats.pte.program import Tree
from edgemake.linker.editor import Delegate, Editor, Kernel, Step

# Query heads to a key head. These nodes copy the cache twice, and with fewer the kernel wins.
_LEAST_SHARING = 3
_TRANSPOSE_B = 1  # XNN_FLAG_TRANSPOSE_B


def suits_xnnpack(editor: Editor, step: Step) -> bool:
    """Whether this is attention that XNNPACK does faster, and as exactly. In fp16 it would also
    sum in fp16, which the kernel does not."""
    if not isinstance(step, Kernel) or step.name != "llama::custom_sdpa.out":
        return False
    query, keys = map(editor.tensor, step.args[:2])
    causal = editor.values[step.args[4]]["val_type"] == "Null"
    sharing = query["sizes"][2] // keys["sizes"][2]
    return bool(causal and query["scalar_type"] == "FLOAT" and sharing >= _LEAST_SHARING)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Tree] = []
        self.tree: Tree = {"version": "0", "xvalues": [], "constant_data": [{}]}

    def value(self, *dims: int) -> int:
        tensor = {"datatype": "xnn_datatype_fp32", "num_dims": len(dims), "dims": list(dims)}
        self.tree["xvalues"].append({"xvalue_union_type": "XNNTensorValue", "xvalue_union": tensor})
        return len(self.tree["xvalues"]) - 1

    def node(self, kind: str, dims: list[int], **fields: Any) -> int:
        output = self.value(*dims)
        self.nodes.append({"xnode_union_type": kind, "xnode_union": fields | {"output_id": output}})
        return output

    def reshape(self, x: int, dims: list[int]) -> int:
        return self.node("XNNStaticReshape", dims, num_dims=len(dims), new_shape=dims, input_id=x)

    def swap(self, x: int, dims: list[int]) -> int:
        return self.node("XNNStaticTranspose", dims, num_dims=3, perm=[1, 0, 2], input_id=x)

    def pair(self, kind: str, a: int, b: int, dims: list[int], flags: int = 0) -> int:
        return self.node(kind, dims, input1_id=a, input2_id=b, flags=flags)


def attend_one_token(editor: Editor, kernel: Kernel) -> list[Step]:
    """Steps that do the work of `kernel` when its query is a single token."""
    query, keys, values, position, no_mask = kernel.args[:5]
    heads, width = editor.tensor(query)["sizes"][2:]
    _, context, groups, _ = editor.tensor(keys)["sizes"]
    one, length = editor.add("Int", int_val=1), editor.add("Int", int_val=0)
    extents = [length, *(editor.add("Int", int_val=extent) for extent in (groups, width))]
    shape = editor.add("IntList", items=extents)
    steps: list[Step] = [Kernel("executorch_prim::add.Scalar", [position, one, length])]

    graph = _Graph()
    q, k, v = graph.value(1, 1, heads, width), *(graph.value(1, groups, width) for _ in range(2))
    bound = {q: query}
    for value, cache in ((k, keys), (v, values)):
        # `empty` sets a tensor's shape and writes nothing, so this is the cache's filled rows.
        rows = editor.view(cache, [context, groups, width], shape_dynamism="DYNAMIC_BOUND")
        filled = bound[value] = editor.add("Tensor", **rows)
        steps.append(Kernel("aten::empty.out", [shape, no_mask, filled, filled]))
    # The extent of 1 in the last two stands for the length, which XNNPACK infers on each call.
    grouped = [groups, heads // groups, width]
    by_group, scored = [groups, 1, width], [groups, heads // groups, 1]
    x = graph.reshape(q, grouped)
    x = graph.pair("XNNBatchMatrixMultiply", x, graph.swap(k, by_group), scored, _TRANSPOSE_B)
    x = graph.node("XNNSoftmax", scored, input_id=x)
    x = graph.pair("XNNBatchMatrixMultiply", x, graph.swap(v, by_group), grouped)
    bound[graph.reshape(x, [1, 1, heads, width])] = kernel.args[-1]
    return [*steps, Delegate(graph.tree, graph.nodes, bound)]
