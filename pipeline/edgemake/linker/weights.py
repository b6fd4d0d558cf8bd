"""A compiled part's stand-ins for its weights, and the bytes that replace them in a .pte."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import InputError, Problem
from edgemake.formats.pte.program import Blob
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.layout import Format
from edgemake.graph.ops import Weight
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.linker.assembly import TYPES, Assembly, Value
from edgemake.quant.rounding import bf16_bits

_CHUNK = 1 << 20  # elements at a time
WIDTHS = {"fp32": 4, "fp16": 2, "bf16": 2}
_FLOAT = 6  # ScalarType::Float, as an argument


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


class Slots(dict[str, Any]):
    """By a stand-in's digest: the key, the shape and the encoding that `encode` takes."""

    def blob(self, key: str, shape: tuple[int, ...], encoding: str) -> Blob:
        digest = hashlib.sha256(f"{key} {encoding}".encode()).hexdigest()
        self[digest] = {"tensor": key, "shape": shape, "encoding": encoding}
        return Blob.stand_in(digest, math.prod(shape) * WIDTHS.get(encoding.split()[0], 1))

    def floats(self, key: str, shape: tuple[int, ...], dtype: str) -> Value:
        return Value(TYPES[dtype], shape, self.blob(key, shape, dtype))

    def lookup(
        self, a: Assembly, table: Weight, form: Format | None, dtype: str, ids: Value
    ) -> Value:
        """Rows of a table: in `dtype` if it is float, and in fp32 if it is quantized."""
        (rows, columns), name = table.shape, table.name
        if form is None:
            arguments = (self.floats(name, table.shape, dtype), ids, -1, False, False)
            return a.tensor_of("aten::embedding.out", arguments, TYPES[dtype], *ids.shape, columns)
        # The 4-bit kernel has the even column in the high nibble.
        kernel, kind, encoding = (
            ("4bit", "BYTE", "nibbles swapped") if form.bits == 4 else ("byte", "CHAR", "bytes")
        )
        shape = (rows, columns * form.bits // 8)
        integers = Value(kind, shape, self.blob(f"{name}:q", shape, encoding))
        scale = self.floats(f"{name}:scale", (rows, form.groups(columns)), form.scale_dtype)
        operator = f"quantized_decomposed::embedding_{kernel}.dtype_out"
        quantized = (integers, scale, None, *form.limits, ids, _FLOAT)
        return a.tensor_of(operator, quantized, "FLOAT", *ids.shape, columns)


_JOINED = re.compile(r"(.*?)(\w+(?:\+\w+)+)(.*)")  # such as layers.0.q+k+v:scale


class ModelTensors:
    """A model's tensors as parts hold them: joined, or as NAME@TAP, one tap of a filter."""

    def __init__(
        self, spec: ModelSpec, tensors: Weights, updates: Mapping[str, NDArray[Any]] | None = None
    ) -> None:
        self._tensors, self._shapes, self._updates = tensors, spec.shapes(), updates or {}

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        if key in self._updates:
            return self._updates[key][rows]
        if "@" in key:
            name, _, tap = key.partition("@")
            return self._tensors.read(name, rows)[:, 0, int(tap)]
        if joined := _JOINED.fullmatch(key):
            prefix, members, suffix = joined.groups()
            return self._stacked([prefix + name for name in members.split("+")], suffix, rows)
        if isinstance(self._tensors, QuantizedFile):
            return self._tensors.raw(key, rows)
        return self._tensors.read(key, rows)

    def _stacked(self, names: list[str], suffix: str, rows: slice) -> NDArray[Any]:
        counts = [self._shapes[name][0] for name in names]
        first, last, _ = rows.indices(sum(counts))
        pieces = []
        for name, count in zip(names, counts, strict=True):
            if first < count and last > 0:
                pieces.append(self.raw(name + suffix, slice(max(first, 0), min(last, count))))
            first, last = first - count, last - count
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
