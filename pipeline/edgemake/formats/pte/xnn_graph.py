"""The graph inside an XNNPACK delegate's blob, as a JSON tree. Its weights are named data."""

import copy
import struct
from collections.abc import Sequence

from edgemake.formats.pte import wheel
from edgemake.formats.pte.program import Tree, align, from_flatbuffer, to_flatbuffer

BACKEND = "XnnpackBackend"
NO_VALUE = 2**32 - 1
# Magic, this header's length, the flatbuffer's offset and size, inline data's offset and size.
_HEADER = struct.Struct("<4x4sHIIIQ")
_MAGIC, _ALIGNMENT = b"XH00", 16
_INPUT, _OUTPUT = 1, 2  # a value's flags


def read_graph(blob: bytes) -> Tree:
    magic, _, start, size, _, inline = _HEADER.unpack_from(blob)
    if magic != _MAGIC or inline:
        raise ValueError("this XNNPACK blob is not of the form that the linker knows")
    return from_flatbuffer(wheel.XNNPACK_SCHEMA, blob[start : start + size])


def write_graph(graph: Tree) -> bytes:
    flat = to_flatbuffer(wheel.XNNPACK_SCHEMA, graph)
    start = align(_HEADER.size, _ALIGNMENT)
    end = align(start + len(flat), _ALIGNMENT)
    header = _HEADER.pack(_MAGIC, _HEADER.size, start, len(flat), end, 0)
    return (header.ljust(start, b"\0") + flat).ljust(end, b"\0")


def tensor_of(value: Tree) -> Tree:
    """The shape and type of one of a graph's "xvalues", quantized or not."""
    tensor: Tree = value["xvalue_union"].get("tensor_value", value["xvalue_union"])
    return tensor


def data_references(value: Tree) -> list[tuple[Tree, str]]:
    """The fields of a value that hold an index into its graph's "constant_data"."""
    scales = value["xvalue_union"].get("quant_params", {})
    places = ((tensor_of(value), "constant_buffer_idx"), (scales, "scale_buffer_idx"))
    return [(owner, field) for owner, field in places if owner.get(field)]


def data_keys(graph: Tree, value: int) -> list[str]:
    """The names of the data that a value holds. Only a constant has any."""
    references = data_references(graph["xvalues"][value])
    return [graph["constant_data"][owner[field]]["named_key"] for owner, field in references]


def _links(node: Tree) -> dict[str, int]:
    fields = node["xnode_union"].items()
    return {name: value for name, value in fields if name.endswith("_id") and value != NO_VALUE}


def reads(*nodes: Tree) -> list[int]:
    """The values that these nodes take, constants included, in order of first use."""
    taken = (value for node in nodes for name, value in _links(node).items() if name != "output_id")
    return list(dict.fromkeys(taken))


def result(node: Tree) -> int:
    return int(node["xnode_union"]["output_id"])


def extract(
    graph: Tree, nodes: Sequence[Tree], inputs: Sequence[int], outputs: Sequence[int]
) -> Tree:
    """A graph of these nodes alone, which is called with `inputs` and then `outputs`."""
    external = [*inputs, *outputs]
    kept = dict.fromkeys([*external, *reads(*nodes), *map(result, nodes)])
    index = {old: new for new, old in enumerate(kept)}
    values, data = (
        copy.deepcopy([graph["xvalues"][old] for old in kept]),
        graph["constant_data"][:1],
    )
    for new, value in enumerate(values):
        flags = _INPUT if new < len(inputs) else _OUTPUT if new < len(external) else 0
        tensor_of(value).update(id_out=new, flags=flags, external_id=new if flags else NO_VALUE)
        for owner, field in data_references(value):
            data.append(graph["constant_data"][owner[field]])
            owner[field] = len(data) - 1
    nodes = copy.deepcopy(nodes)
    for node in nodes:
        node["xnode_union"] |= {name: index[old] for name, old in _links(node).items()}
    return {
        "version": graph["version"],
        "xnodes": nodes,
        "xvalues": values,
        "num_externs": len(external),
        "input_ids": [index[old] for old in inputs],
        "output_ids": [index[old] for old in outputs],
        "constant_data": data,
    }
