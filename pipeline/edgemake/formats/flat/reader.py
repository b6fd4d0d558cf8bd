"""Tensors from a flat file, decoded by its runner's rule from nothing but the bytes on disk."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import InputError, refuse
from edgemake.formats.flat.header import read_header
from edgemake.formats.flat.layout import Field, Record, pairs_to_halves, rope_angles
from edgemake.formats.quantized import Quantized, unpack4
from edgemake.graph.spec import Floats

NIBBLE_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)[:, None]


class FlatFile:
    """Reads rows without mapping the file, so resident memory stays at what was asked for.

    `read` and `quantized` give rows in canonical order; the `stored` two in the file's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = read_header(path)
        self.records = {record.name: record for record in self.header.records()}
        self.records.setdefault("classifier", self.records["embedding"])

    def stored(self, name: str, rows: slice = slice(None)) -> Floats:
        record = self.records[name]
        first, last, _ = rows.indices(record.shape[0])
        if record.encoding == "f32":
            return self._array(record.fields["values"], first, last)
        return self.stored_integers(name, rows).dequantize()

    def stored_integers(self, name: str, rows: slice = slice(None)) -> Quantized:
        record = self.records[name]
        return self._integers(record, np.arange(*rows.indices(record.shape[0])))

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        record = self.records[name]
        if record.encoding != "f32":
            return self.quantized(name, rows).dequantize()
        return self._take(record.fields["values"], self._places(record, rows))

    def quantized(self, name: str, rows: slice = slice(None)) -> Quantized:
        """The integers of a quantized record. llama2.rs's zero points run from 1 to 16."""
        record = self.records[name]
        return self._integers(record, self._places(record, rows))

    def table_theta(self) -> float | None:
        """The theta of the stored RoPE tables; None without tables, or if they are not plain."""
        header = self.header
        if "sin" not in self.records or header.seq_len < 2 or header.head_dim < 4:
            return None
        sines = self.stored("sin", slice(1, 2))[0].astype(np.float64)
        if not 0 < sines[-1] < 1:
            return None
        theta = float(f"{math.asin(sines[-1]) ** (-1 / (1 - 2 / header.head_dim)):.5g}")
        expected = np.sin(rope_angles(theta, header.head_dim, 1, 1)[0])
        return theta if np.allclose(sines, expected, rtol=1e-3, atol=0) else None

    def _places(self, record: Record, rows: slice) -> NDArray[np.intp]:
        """Where the file keeps those canonical rows."""
        if not (self.header.variant.turns_pairs and record.kind in ("q", "k")):
            return np.arange(*rows.indices(record.shape[0]))
        places = np.arange(record.shape[0])[:, None]
        return pairs_to_halves(places, self.header.head_dim)[rows, 0]

    def _integers(self, record: Record, rows: NDArray[np.intp]) -> Quantized:
        fields = record.fields
        values, scales = self._take(fields["values"], rows), self._take(fields["scales"], rows)
        if record.encoding == "q8":
            return Quantized(values, scales)
        columns = record.shape[1]
        order = self._array(fields["order"], 0, columns)
        place = np.argsort(order)
        if not np.array_equal(order[place], np.arange(columns)):
            raise self._damaged(f"the column order of {record.name} is not a permutation")
        words = self._take(fields["zeros"], rows // 8)
        zero = (((words >> NIBBLE_SHIFTS[rows % 8]) & 15) + 1).astype(np.uint8)
        group = (place // self.header.group_size).astype(np.int32)
        return Quantized(unpack4(values, 0).take(place, axis=1), scales, zero, group)

    def _take(self, field: Field, rows: NDArray[np.intp]) -> NDArray[Any]:
        if not len(rows):
            return self._array(field, 0, 0)
        first = int(rows.min())
        span = self._array(field, first, int(rows.max()) + 1)
        return span if (np.diff(rows) == 1).all() else span[rows - first]

    def _array(self, field: Field, first: int, last: int) -> NDArray[Any]:
        array = np.empty((last - first, *field.shape[1:]), field.dtype)
        with self.path.open("rb") as file:
            file.seek(field.offset + first * field.row_bytes)
            if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise self._damaged("it was truncated while being read")
        return array

    def _damaged(self, reason: str) -> InputError:
        message = f"{self.path.name} is damaged: {reason}"
        return refuse(message, "copy or build the file again", where=self.path)
