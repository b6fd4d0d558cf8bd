"""Reads the graph out of a Vulkan delegate's blob, through the wheel's own schema. No torch."""

import struct

from edgemake.formats.pte.program import Blob, Tree, from_flatbuffer

_SCHEMA = "backends/vulkan/serialization/schema.fbs"


def read_graph(blob: Blob) -> Tree:
    data = blob.read()
    start, size = struct.unpack_from("<II", data, 10)
    return from_flatbuffer(_SCHEMA, data[start : start + size])


def operation_name(call: Tree) -> str:
    """linear_q4gsw for et_vk.linear_q4gsw.default."""
    return str(call["name"].split(".")[-2])
