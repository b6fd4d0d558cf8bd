"""Writes a flat file a few megabytes at a time, each piece straight to its place."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.flat.header import pack_header
from edgemake.formats.flat.layout import Header, Record, halves_to_pairs, rope_angles
from edgemake.formats.flat.reader import NIBBLE_SHIFTS
from edgemake.formats.quantized import Quantized, pack4
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.spec import Weights

Pieces = dict[str, tuple[int, NDArray[Any]]]  # field -> first row, rows


def write_flat(
    path: Path,
    header: Header,
    tensors: Weights,
    theta: float,
    threads: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """`tensors` must be a QuantizedFile in the header's encoding, unless that is float."""
    work = [(r, rows) for r in header.records() for rows in header.row_chunks(r.shape)]
    with path.open("wb", buffering=0) as file:

        def put(data: memoryview, offset: int) -> None:
            while data:
                done = os.pwrite(file.fileno(), data, offset)
                data, offset = data[done:], offset + done

        def write(item: tuple[Record, slice]) -> None:
            record, rows = item
            for key, (first, array) in _pieces(header, record, rows, tensors, theta).items():
                field = record.fields[key]
                if header.variant.turns_pairs and record.kind in ("q", "k"):
                    array = halves_to_pairs(array, header.head_dim)
                data = np.ascontiguousarray(array, field.dtype).data.cast("B")
                put(data, field.offset + first * field.row_bytes)

        put(memoryview(pack_header(header)), 0)
        with ThreadPoolExecutor(threads) as pool:
            try:
                for done, _ in enumerate(pool.map(write, work), 1):
                    progress(done, len(work))
            finally:
                pool.shutdown(cancel_futures=True)


def _pieces(header: Header, record: Record, rows: slice, tensors: Weights, theta: float) -> Pieces:
    if record.name in ("cos", "sin"):
        angles = rope_angles(theta, header.head_dim, rows.start, rows.stop - rows.start)
        return {"values": (rows.start, np.cos(angles) if record.name == "cos" else np.sin(angles))}
    if record.encoding == "f32":
        return {"values": (rows.start, tensors.read(record.name, rows))}
    assert isinstance(tensors, QuantizedFile)
    matrix = tensors.quantized(record.name, rows)
    if record.encoding == "q8":
        return {"values": (rows.start, matrix.q), "scales": (rows.start, matrix.scale)}
    return _four_bit(matrix, rows.start)


def _four_bit(matrix: Quantized, first: int) -> Pieces:
    assert matrix.zero is not None and matrix.group is not None
    order = np.argsort(matrix.group, kind="stable")
    rows, groups = matrix.scale.shape
    q = matrix.q.take(order, axis=1).reshape(rows, groups, -1)
    # The file holds zero - 1 in four bits, so it has no zero point 0. Such a group is mirrored:
    # scale * q == -scale * ((15 - q) - 15).
    mirror = matrix.zero == 0
    q[mirror] = 15 - q[mirror]
    stored = (np.where(mirror, 15, matrix.zero) - 1).astype(np.uint32)
    words = np.bitwise_or.reduce(stored.reshape(-1, 8, groups) << NIBBLE_SHIFTS, axis=1)
    return {
        "values": (first, pack4(q.reshape(rows, -1), 0)),
        "zeros": (first // 8, words),
        "scales": (first, np.where(mirror, -matrix.scale, matrix.scale)),
        "order": (0, order),
    }
