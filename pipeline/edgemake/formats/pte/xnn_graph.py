"""The graph inside an XNNPACK delegate's blob, as a JSON tree. Its weights are named data."""

import struct

from edgemake.formats.pte import wheel
from edgemake.formats.pte.program import Tree, align, from_flatbuffer, to_flatbuffer

BACKEND = "XnnpackBackend"
NO_VALUE = 2**32 - 1
# Magic, this header's length, the flatbuffer's offset and size, inline data's offset and size.
_HEADER = struct.Struct("<4x4sHIIIQ")
_MAGIC, _ALIGNMENT = b"XH00", 16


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
