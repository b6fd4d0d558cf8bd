"""Quantized rows in memory, and 4-bit packing."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.spec import Floats


@dataclass(frozen=True)
class Quantized:
    """Rows of a matrix, one integer a byte. A weight is scale * (q - zero)."""

    q: NDArray[np.int8]
    scale: Floats
    zero: NDArray[np.uint8] | None = None
    group: NDArray[np.int32] | None = None  # None: consecutive columns
    outliers: "Quantized | None" = None  # the columns before these

    def dequantize(self) -> Floats:
        if self.outliers:
            return np.hstack(
                [self.outliers.dequantize(), replace(self, outliers=None).dequantize()]
            )
        rows, columns = self.q.shape
        weights = self.q.astype(np.float32)
        if self.group is not None:
            if self.zero is not None:
                weights -= self.zero[:, self.group]
            weights *= self.scale[:, self.group]
            return weights
        grouped = weights.reshape(rows, self.scale.shape[1], -1)
        if self.zero is not None:
            grouped -= self.zero[..., None]
        grouped *= self.scale[..., None]
        return grouped.reshape(rows, columns)


def pack4(q: NDArray[np.int8], offset: int) -> NDArray[np.uint8]:
    pairs = np.ascontiguousarray(q + np.int8(offset)).view("<u2")
    packed: NDArray[np.uint8] = (pairs | (pairs >> 4)).astype(np.uint8)
    return packed


def unpack4(packed: NDArray[np.uint8], offset: int) -> NDArray[np.int8]:
    pairs = packed.astype("<u2")
    q: NDArray[np.int8] = ((pairs | (pairs << 4)) & 0x0F0F).astype("<u2", copy=False).view(np.int8)
    q -= np.int8(offset)
    return q
