"""The two containers that `torch.save` writes: a zip, and the older run of pickles."""

import io
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.formats.faults import damaged, some, truncated
from edgemake.formats.pickle_data import MAX_STEPS, External, Name, Pickled, TooLong, read_pickle
from edgemake.formats.stored import DTYPES

MAX_PICKLE_BYTES = 16 << 20  # a 70B model's has 0.1 MB
MAX_DIRECTORY_BYTES = 16 << 20

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "UntypedStorage": "U8",
    "ComplexFloatStorage": "U64",  # only RoPE tables are complex, and they are dropped
    "QInt8Storage": "I8",
    "QUInt8Storage": "U8",
    "QInt32Storage": "I32",
}


@dataclass(frozen=True)
class Archive:
    value: Any
    places: Mapping[str, tuple[int, int]]  # a storage's key -> its offset and length in bytes


def describe_storage(name: str, external: External) -> tuple[str, str]:
    """A storage's key and type."""
    match external.id:
        case ("storage", Name(kind), str(key), _, int(), *_):
            if dtype := _STORAGES.get(kind.rpartition(".")[2]):
                return key, dtype
            raise refuse(
                f"{name} holds a {kind}, which edgemake does not read",
                "use a checkpoint in fp32, fp16 or bf16",
            )
    raise damaged(name, "a tensor refers to no storage")


def read_zip(name: str, path: Path, span: tuple[int, int] | None = None) -> Archive:
    """`span` is the offset and length of an archive that is only a part of its file."""
    size = sum(span) if span else path.stat().st_size
    with _BoundedFile(path, size) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = archive.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            file.seek(max(0, size - 1024))
            if b"PK\x05\x06" not in file.read(1024)[:-18]:
                raise truncated(name, size) from error
            raise damaged(name, f"its zip directory cannot be read ({error})") from error
        members = {entry.filename.partition("/")[2]: entry for entry in entries}
        _check_members(name, members, [entry.filename for entry in entries])

        def place(entry: zipfile.ZipInfo) -> tuple[int, int]:
            file.seek(min(max(entry.header_offset, 0), size))
            header = file.read(30)
            if len(header) < 30 or not header.startswith(b"PK\x03\x04"):
                raise damaged(name, f"{entry.filename} is not where its zip directory says")
            start = file.tell() + sum(struct.unpack("<HH", header[26:]))
            if start + entry.file_size > size:
                raise truncated(name, size, start + entry.file_size)
            return start, entry.file_size

        def read(member: str) -> bytes:
            start, length = place(members[member])
            if length > MAX_PICKLE_BYTES:
                raise _too_long(name)
            file.seek(start)
            return file.read(length)

        if "byteorder" in members and read("byteorder") != b"little":
            raise _big_endian(name)
        pickled = unpickle(name, io.BytesIO(read("data.pkl")), size)
        places = {key[5:]: place(e) for key, e in members.items() if key.startswith("data/")}
    return Archive(pickled.value, places)


def read_legacy(name: str, path: Path) -> Archive:
    """Five pickles (magic, version, host, object, keys), then each storage after its length."""
    size = path.stat().st_size
    with path.open("rb") as file:
        stream = io.BytesIO(file.read(MAX_PICKLE_BYTES))
        if unpickle(name, stream, size).value != _LEGACY_MAGIC:
            raise refuse(
                f"{name} is a plain pickle, not a file from torch.save",
                "save the weights with torch.save(model.state_dict(), FILE) or save_pretrained",
            )
        _, host, pickled, keys = (unpickle(name, stream, size) for _ in range(4))
        if isinstance(host.value, dict) and host.value.get("little_endian") is False:
            raise _big_endian(name)
        storages = [e for e in pickled.externals if not _is_class_source(e)]
        dtypes = dict(describe_storage(name, external) for external in storages)
        if not isinstance(keys.value, list):
            raise damaged(name, "its list of storages is missing")
        places, end = {}, stream.tell()
        for key in keys.value:
            if not isinstance(key, str) or key not in dtypes:
                raise damaged(name, "it lists a storage that no tensor uses")
            file.seek(end)
            count = int.from_bytes(file.read(8), "little")
            places[key] = (end + 8, count * np.dtype(DTYPES[dtypes[key]]).itemsize)
            end = sum(places[key])
            if end > size:
                raise truncated(name, size, end)
    return Archive(pickled.value, places)


class _BoundedFile(io.FileIO):
    """A file up to `end`. zipfile finds an archive from its end, whatever comes before it."""

    def __init__(self, path: Path, end: int) -> None:
        super().__init__(path)
        self._end = end

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(self._end + offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        # zipfile reads a directory of whatever size the file claims, in one call.
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"it claims {size:,} bytes; the limit is {MAX_DIRECTORY_BYTES:,}")
        left = max(0, self._end - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))


def _check_members(name: str, members: Mapping[str, zipfile.ZipInfo], listed: list[str]) -> None:
    if "constants.pkl" in members or "archive_format" in members:
        raise refuse(
            f"{name} is a TorchScript or torch.export program, not a checkpoint",
            "use the state dict that it was exported from",
        )
    if "data.pkl" not in members:
        raise refuse(
            f"{name} is a zip archive, not a file from torch.save",
            "unzip it, and set source.uri to the folder",
            f"It holds {some(listed) or 'nothing'}.",
        )
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in members.values()):
        raise refuse(
            f"{name} was unzipped and compressed again, so its tensors cannot be read in place",
            "use the original, or write it anew: torch.save(torch.load(OLD), NEW)",
        )


def _is_class_source(external: External) -> bool:
    """The older format stores the source of each module class of a whole model."""
    return isinstance(external.id, tuple) and external.id[:1] == ("module",)


def unpickle(name: str, stream: io.BytesIO, size: int) -> Pickled:
    try:
        return read_pickle(stream)
    except TooLong as error:
        raise _too_long(name) from error
    except ValueError as error:
        if stream.tell() == size:
            raise truncated(name, size) from error
        if stream.tell() == MAX_PICKLE_BYTES:
            raise _too_long(name) from error
        raise damaged(name, f"its pickle cannot be read ({str(error)[:80]})") from error


def _too_long(name: str) -> Exception:
    return refuse(
        f"the pickle in {name} is past the limit of {MAX_PICKLE_BYTES:,} bytes or "
        f"{MAX_STEPS:,} steps",
        "save the weights alone: torch.save(model.state_dict(), FILE)",
    )


def _big_endian(name: str) -> Exception:
    return refuse(f"{name} was not saved little-endian", "load it with torch, and save it again")
