"""The bytes that a tensor has inside a .pte."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import InputError, Problem
from edgemake.formats.pte.program import Blob
from edgemake.graph.spec import Floats
from edgemake.linker.assembly import TYPES, Value
from edgemake.quant.rounding import bf16_bits

_CHUNK = 1 << 20  # elements at a time
WIDTHS = {"fp32": 4, "fp16": 2, "bf16": 2}


class Source(Protocol):
    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Rows of NAME, NAME:q or NAME:scale, as in the quantize stage's file."""
        ...


def _narrow(key: str, values: Floats, dtype: str) -> NDArray[Any]:
    if dtype != "fp16":
        return bf16_bits(values) if dtype == "bf16" else values
    if (largest := float(np.abs(values).max())) >= 65520:
        message = f"{key} holds {largest:.3g}, which is too large for fp16"
        raise InputError(Problem(message, "use export.dtype=fp32", key="export.dtype"))
    return values.astype(np.float16)


def literal(values: Floats, scalar_type: str) -> Value:
    """A constant of a part's own, as the schema's FLOAT, HALF or BFLOAT16."""
    dtype = next(name for name, kind in TYPES.items() if kind == scalar_type)
    data = np.ascontiguousarray(_narrow("a constant", values, dtype)).tobytes()
    return Value(scalar_type, values.shape, Blob.of(data))


def encode(source: Source, key: str, shape: tuple[int, ...], encoding: str) -> Blob:
    """`shape` is that of `source.raw(key)`. Only a transposed matrix is held whole."""
    dtype = encoding.removesuffix(" transposed")
    step = shape[0] if dtype != encoding else max(1, _CHUNK // math.prod(shape[1:]))

    def chunks() -> Iterator[memoryview]:
        for first in range(0, shape[0], step):
            values = source.raw(key, slice(first, min(first + step, shape[0])))
            if dtype in WIDTHS:
                values = _narrow(key, values.T if dtype != encoding else values, dtype)
            elif encoding == "nibbles swapped":
                values = (values << 4) | (values >> 4)
            yield np.ascontiguousarray(values).data.cast("B")

    return Blob(math.prod(shape) * WIDTHS.get(dtype, 1), chunks)
