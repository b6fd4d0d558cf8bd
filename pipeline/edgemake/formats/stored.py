"""Tensors as they lie in a file, read with pread so that only what is asked for is resident."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import Problem, refuse
from edgemake.graph.spec import Floats

# safetensors' names. Types that numpy lacks are read as their bits.
DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "F8_E5M2": "u1",
    "F8_E8M0": "u1",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "u1",
}
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")

_CHUNK = 1 << 17  # values checked and widened at a time: both copies stay in the CPU's cache
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00}


class Tensor(Protocol):
    """A lazy tensor, stored or computed from stored ones."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> Floats:
        """A new float32 array of those rows."""
        ...


@dataclass(frozen=True)
class Contents:
    """What a weights file holds: tensors under its own names, and any parameters that it states."""

    tensors: Mapping[str, Tensor]
    params: Mapping[str, Any] = field(default_factory=dict)  # in Meta's names
    notes: tuple[Problem, ...] = ()


def are_counts(value: Any) -> bool:
    """Whether a header's value can be a shape, strides or offsets."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= 8
        and all(type(n) is int and 0 <= n < 1 << 48 for n in value)
    )


@dataclass(frozen=True)
class Stored:
    """`offset` is in bytes. `strides` count values, and are None for row-major order."""

    name: str
    file: str  # as the user knows it; `path` may be a blob in a cache
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def raw(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows in the type that they are stored in."""
        count, *rest = self.shape or (1,)
        shape = ((count if stop is None else stop) - start, *rest)
        dtype = np.dtype(DTYPES[self.dtype])
        if self.strides is None or 0 in shape:
            first, span = start * math.prod(rest), math.prod(shape)
        else:
            first = start * self.strides[0]
            span = 1 + sum((n - 1) * step for n, step in zip(shape, self.strides, strict=True))
        flat = np.empty(span, dtype)
        with self.path.open("rb", buffering=0) as file:
            self._fill(file.fileno(), flat, first)
        if self.strides is None or 0 in shape:
            return flat.reshape(shape)
        steps = [step * dtype.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(flat, shape, steps).copy()

    def read(self, start: int, stop: int) -> Floats:
        out = np.empty((stop - start, *self.shape[1:]), np.float32)
        flat, first = out.reshape(-1), start * math.prod(self.shape[1:])
        if self.strides is not None or self.dtype == "F64":
            self._widen(self.raw(start, stop).reshape(-1), flat, first)
            return out
        buffer = np.empty(min(_CHUNK, flat.size), DTYPES[self.dtype])
        with self.path.open("rb", buffering=0) as file:
            for at in range(0, flat.size, _CHUNK):
                part = flat[at : at + _CHUNK]
                values = part if self.dtype == "F32" else buffer[: part.size]
                self._fill(file.fileno(), values, first + at)
                self._widen(values, part, first + at)
        return out

    def _fill(self, descriptor: int, flat: NDArray[Any], first: int) -> None:
        view, offset = flat.view(np.uint8).data, self.offset + first * flat.itemsize
        while view:
            done = os.preadv(descriptor, [view], offset)
            if not done:
                message = f"{self.file} ends inside {self.name}: it changed while it was read"
                raise refuse(message, "build again once it is fully written")
            view, offset = view[done:], offset + done

    def _widen(self, values: NDArray[Any], out: Floats, first: int) -> None:
        if not values.size:
            return
        if self.dtype == "BF16":
            wide = out.view(np.uint32)
            wide[:] = values
            wide <<= 16
        elif values is not out:
            with np.errstate(over="ignore", invalid="ignore"):
                out[:] = values
        if infinity := _INFINITY.get(self.dtype):
            # NaN and infinity are the largest bit patterns of either sign.
            positive, negative = values.view("<i2").max(), values.view("<u2").max()
            finite = positive < infinity and negative < 0x8000 | infinity
        else:
            finite = np.isfinite(out).all()
        if not finite:
            at = int(np.isfinite(out).argmin())
            index = [int(i) for i in np.unravel_index(first + at, self.shape)]
            what = "NaN" if np.isnan(out[at]) else "an infinite value"
            raise refuse(
                f"{self.name} in {self.file} holds {what}, first at {index}",
                "use an earlier checkpoint, or save this one again as bf16 or fp32",
                "Training that diverged leaves these, and so does a cast that overflows fp16.",
                key="source.uri",
            )
