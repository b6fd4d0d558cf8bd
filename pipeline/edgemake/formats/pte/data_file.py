"""What a .ptd holds: the weights of a program that keeps them apart. Only its index is read."""

import struct
from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import InputError, refuse
from edgemake.formats.pte.flatbuffer import Malformed, Table, window
from edgemake.formats.pte.outline import (
    HEAD_BYTES,
    SCHEMA_VERSION,
    Value,
    read_outline,
    tensor_value,
)

SHARED = "model.ptd"


@dataclass(frozen=True)
class Entry:
    size: int
    tensor: Value | None  # a delegate's weights are plain bytes


@dataclass(frozen=True)
class DataFile:
    path: Path
    file_bytes: int
    entries: dict[str, Entry]


def is_data_file(head: bytes) -> bool:
    return head[4:6] == b"FT" and head[6:8].isdigit()


def data_beside(program: Path) -> Path | None:
    """The .ptd of the program's name, or else the one that adapters share, if it needs any."""
    own, shared = program.with_suffix(".ptd"), program.with_name(SHARED)
    if own.is_file():
        return own
    if program.suffix == ".pte" and shared.is_file():
        return shared if any(m.external_tensors for m in read_outline(program).methods) else None
    return None


def read_data_file(path: Path) -> DataFile:
    """Raises InputError if the file is truncated, damaged or something else."""

    def bad(what: str) -> InputError:
        fix = "copy it again, from the export that made the .pte"
        return refuse(f"{path.name} {what}", fix, where=path)

    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        size = file.seek(0, 2)
        if size < HEAD_BYTES:
            raise bad(f"has only {size} bytes, too few for a .ptd")
        if head[4:12] != b"FT01FH01":
            raise bad("is not a .ptd in the format that ExecuTorch reads, FT01")
        start, length, base, data_bytes = struct.unpack_from("<QQQQ", head, 16)
        if (expected := max(start + length, base + data_bytes)) > size:
            raise bad(f"is truncated: it has {size:,} of its {expected:,} bytes")
        try:
            with window(file.fileno(), 0, start + length) as buffer:
                return DataFile(path, size, _entries(buffer.root(), size - base))
        except Malformed as error:
            raise bad(f"is damaged: {error}") from None


def _entries(root: Table, room: int) -> dict[str, Entry]:
    if (version := root.scalar(0, "I")) > SCHEMA_VERSION:
        raise Malformed(f"it has schema version {version}, newer than ExecuTorch 1.6 reads")
    segments = [(segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in root.tables(1)]
    entries = {}
    for entry in root.tables(2):
        index, layout = entry.scalar(1, "I"), entry.table(2)
        if index >= len(segments) or sum(segments[index]) > room:
            raise Malformed("an entry lies outside the file")
        tensor = tensor_value(layout, 1) if layout else None
        entries[entry.string(0)] = Entry(segments[index][1], tensor)
    return entries
