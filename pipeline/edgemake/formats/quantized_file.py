"""Quantized tensors on disk: one safetensors file that any backend can read, written as a stream.

A matrix NAME in the layout is `NAME:q` (int8, or uint8 holding two 4-bit values, the even column
in the low nibble, symmetric ones as q + 8) and `NAME:scale` (float32 [rows, groups]). An affine one
also has `NAME:zero` (uint8 [rows, groups]) and `NAME:group` (int32 [columns], each column's group).
Outlier columns are the matrix `NAME:outliers`. Any other tensor is float32 under its own name.
"""

import json
import math
import os
import struct
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.quantized import Quantized, pack4, unpack4
from edgemake.graph.layout import OUTLIERS, Format, Layout
from edgemake.graph.spec import Floats, ModelSpec

FILE_NAME = "quantized.safetensors"
_OPENING = b'{"__metadata__": {"layout": "{'
_DTYPES = {"F32": np.float32, "I32": np.int32, "I8": np.int8, "U8": np.uint8}


def _offset(form: Format) -> int:
    return 0 if form.affine else 8


def _entries(spec: ModelSpec, layout: Layout) -> dict[str, dict[str, Any]]:
    kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, shape in spec.shapes().items():
        form = layout.get(name)
        if form is None:
            kinds[name] = ("F32", shape)
            continue
        rows, columns = shape
        for suffix, piece, own in form.pieces(columns):
            integers = "U8" if piece.bits == 4 else "I8"
            kinds[f"{name}{suffix}:q"] = (integers, (rows, len(own) * piece.bits // 8))
            kinds[f"{name}{suffix}:scale"] = ("F32", (rows, piece.groups(len(own))))
        if form.affine:
            kinds[f"{name}:zero"] = ("U8", (rows, form.groups(columns)))
            kinds[f"{name}:group"] = ("I32", (columns,))
    entries, end = {}, 0
    for name, (dtype, shape) in kinds.items():
        start, end = end, end + math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    return entries


class QuantizedWriter:
    """Takes rows of tensors in any order, from any thread. Closing checks that all were given."""

    def __init__(self, folder: Path, spec: ModelSpec, layout: Layout) -> None:
        self._layout = layout
        self._entries = _entries(spec, layout)
        self._rows_left = {name: shape[0] for name, shape in spec.shapes().items()}
        self._written: list[tuple[str, int]] = []
        formats = json.dumps({n: asdict(f) for n, f in layout.items()}, sort_keys=True)
        header = json.dumps({"__metadata__": {"layout": formats}, **self._entries}).encode()
        header += b" " * (-len(header) % 8)
        self._start = 8 + len(header)
        self._file = (folder / FILE_NAME).open("wb", buffering=0)
        self._put(struct.pack("<Q", len(header)) + header, 0)

    def write(self, name: str, value: Quantized | Floats, first_row: int = 0) -> None:
        if not isinstance(value, Quantized):
            self._rows(name, value, first_row)
            self._written.append((name, len(value)))
            return
        form = self._layout[name]
        self._rows(
            f"{name}:q", pack4(value.q, _offset(form)) if form.bits == 4 else value.q, first_row
        )
        self._rows(f"{name}:scale", value.scale, first_row)
        if form.outliers:
            assert value.outliers
            self._rows(f"{name}{OUTLIERS}:q", value.outliers.q, first_row)
            self._rows(f"{name}{OUTLIERS}:scale", value.outliers.scale, first_row)
        if form.affine:
            assert value.zero is not None
            columns = value.q.shape[1]
            in_order = np.arange(columns, dtype=np.int32) // (form.group_size or columns)
            self._rows(f"{name}:zero", value.zero, first_row)
            self._rows(f"{name}:group", in_order if value.group is None else value.group, 0)
        self._written.append((name, len(value.q)))

    def _rows(self, key: str, array: NDArray[Any], first_row: int) -> None:
        entry = self._entries[key]
        array = np.ascontiguousarray(array, _DTYPES[entry["dtype"]])
        if array.shape[1:] != entry["shape"][1:] or first_row + len(array) > entry["shape"][0]:
            raise ValueError(f"{key}: rows of {array.shape} do not fit {entry['shape']}")
        row_bytes = array.nbytes // len(array)
        self._put(
            array.data.cast("B"), self._start + entry["data_offsets"][0] + first_row * row_bytes
        )

    def _put(self, data: bytes | memoryview, offset: int) -> None:
        view = memoryview(data)
        while view:
            done = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[done:], offset + done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        for name, rows in self._written:
            self._rows_left[name] -= rows
        if error is None and (wrong := [name for name, left in self._rows_left.items() if left]):
            raise ValueError(f"not written exactly once: {', '.join(wrong)}")


def is_quantized(path: Path) -> bool:
    """Whether a stage wrote it. A user's checkpoint may have the same name."""
    with path.open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


class QuantizedFile:
    """Reads rows without mapping the file, so resident memory stays at what was asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            self._entries = json.loads(file.read(length))
        self._start = 8 + length
        formats = json.loads(self._entries.pop("__metadata__")["layout"])
        self.layout: Layout = {name: Format(**form) for name, form in formats.items()}

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Rows of one entry of the file, as stored."""
        entry = self._entries[key]
        count, *rest = entry["shape"]
        first, last, _ = rows.indices(count)
        dtype, width = np.dtype(_DTYPES[entry["dtype"]]), math.prod(rest)
        offset = self._start + entry["data_offsets"][0] + first * width * dtype.itemsize
        flat = np.fromfile(self.path, dtype, (last - first) * width, offset=offset)
        return flat.reshape(last - first, *rest)

    def quantized(self, name: str, rows: slice = slice(None)) -> Quantized:
        form = self.layout[name]
        q, scale = self.raw(f"{name}:q", rows), self.raw(f"{name}:scale", rows)
        if form.bits == 4:
            q = unpack4(q, _offset(form))
        if form.affine:
            return Quantized(q, scale, self.raw(f"{name}:zero", rows), self.raw(f"{name}:group"))
        if form.outliers:
            first, own = (self.raw(f"{name}{OUTLIERS}:{key}", rows) for key in ("q", "scale"))
            return Quantized(q, scale, outliers=Quantized(first, own))
        return Quantized(q, scale)

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        if name in self.layout:
            return self.quantized(name, rows).dequantize()
        return self.raw(name, rows)
