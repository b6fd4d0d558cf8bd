"""Quantized matrices that are stored a row at a time: torchao's, compressed-tensors' and MLX's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.checkpoint.packing import Packing
from edgemake.errors import refuse
from edgemake.formats.faults import damaged
from edgemake.formats.quantized import Quantized
from edgemake.formats.stored import Stored
from edgemake.graph.spec import Floats


def split_words(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` integers of each row. They run from the low bits up, across words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    pairs = data.astype(np.uint16)
    pairs[:, :-1] |= pairs[:, 1:] << 8
    first = np.arange(count) * bits
    values = np.take(pairs, first // 8, axis=1) >> (first % 8).astype(np.uint16)
    return values.astype(np.uint8) & np.uint8(2**bits - 1)


def _e4m3() -> Floats:
    exponent, fraction = np.divmod(np.arange(128), 8)
    half = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    half[-1] = np.nan
    return np.concatenate([half, -half]).astype(np.float32)


@dataclass(frozen=True, eq=False)
class RowScaled:
    """scale * values + bias. The scales tile the matrix evenly: by group, row, block or whole."""

    packing: Packing
    shape: tuple[int, ...]  # [out, in]
    values: Stored
    scale: Stored
    bias: Stored | None = None

    def read(self, start: int, stop: int) -> Floats:
        if start == stop:
            return np.empty((0, self.shape[1]), np.float32)
        values = self.values.raw(start, stop)
        if self.values.dtype == "F8_E4M3":
            out = _e4m3()[values]
            if np.isnan(out).any():
                raise damaged(self.values.file, f"{self.values.name} holds NaN")
        else:
            out = split_words(values, self.packing.bits, self.shape[1]).astype(np.float32)
        scale = self.per_row(self.scale, start, stop)
        grouped: Floats = out.reshape(len(out), scale.shape[1], -1) * scale[..., None]
        if self.bias:
            grouped += self.per_row(self.bias, start, stop)[..., None]
        return grouped.reshape(out.shape)

    def per_row(self, tensor: Stored, start: int, stop: int) -> Floats:
        """A row of the scales, or of what is laid out as they are, for each of those rows."""
        rows = np.arange(start, stop) * (tensor.shape or (1,))[0] // self.shape[0]
        first, last = int(rows[0]), int(rows[-1]) + 1
        held: Floats = tensor.read(first, last).reshape(last - first, -1)[rows - first]
        return held


@dataclass(frozen=True, eq=False)
class RowIntegers(RowScaled):
    """scale * (values - zero). Both are signed bytes, or packed into words with an offset."""

    zero: Stored | None = None
    group: Stored | None = None  # of each column, under activation order

    def read(self, start: int, stop: int) -> Floats:
        if start == stop:
            return np.empty((0, self.shape[1]), np.float32)
        return self.quantized(start, stop).dequantize()

    def quantized(self, start: int, stop: int) -> Quantized:
        """Unsigned, as GPTQ's are."""
        bits, scale = self.packing.bits, self.per_row(self.scale, start, stop)
        if self.values.dtype == "I8":
            q = self._unsigned(self.values, self.values.raw(start, stop))
        else:
            q = split_words(self.values.raw(start, stop), bits, self.shape[1])
        if self.zero is None:
            zero = np.full(scale.shape, 1 << bits - 1, np.uint8)
        elif self.zero.dtype == self.values.dtype == "I32":  # packed down the columns
            zero = split_words(self.zero.raw().T, bits, stop).T[start:]
        else:
            zero = self._unsigned(self.zero, self.per_row(self.zero, start, stop))
        group = self.group.raw().astype(np.int32) if self.group else None
        if group is not None and not 0 <= group.min() <= group.max() < scale.shape[1]:
            raise damaged(self.values.file, f"{self.values.name} has a column in no group")
        integers: NDArray[Any] = q if bits == 8 else q.view(np.int8)
        return Quantized(integers, scale, zero, group)

    def _unsigned(self, tensor: Stored, values: NDArray[Any]) -> NDArray[np.uint8]:
        half = 1 << self.packing.bits - 1
        whole = values.astype(np.int16)
        if (whole != values).any() or not -half <= whole.min() <= whole.max() < half:
            raise refuse(
                f"{tensor.name} in {tensor.file} is not all {self.packing.bits}-bit integers",
                "build from the float checkpoint that it was made from",
            )
        return (whole + half).astype(np.uint8)
