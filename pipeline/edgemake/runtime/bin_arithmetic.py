"""The two ways in which the decoder sums: quickly, or term by term as runq.c does.

runq.c rounds activations to int8. A sum that differs in its last bit tips some of them to the next
integer, and that is enough to change a greedy text. So generation follows runq.c's order exactly.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from edgemake.formats.quantized import Quantized
from edgemake.graph.spec import Floats

Function = Literal["exp", "cos", "sin", "pow"]

_TOKENS_AT_ONCE = 16


class Arithmetic(Protocol):
    @property
    def queries_at_once(self) -> int: ...

    def apply(self, function: Function, *arguments: Floats) -> Floats: ...

    def total(self, x: Floats) -> Floats:
        """Sums over the last axis, which is kept."""
        ...

    def product(self, a: Floats, b: Floats) -> Floats:
        """As `a @ b`."""
        ...

    def linear(self, name: str, x: Floats) -> Callable[[slice], Floats]:
        """A function that multiplies `x` by some rows of that matrix."""
        ...


@functools.cache
def _from_libm(function: Function, arguments: int) -> np.ufunc:
    """The C library's float function, which differs from numpy's in the last bit."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_float, *[ctypes.c_float] * arguments)
    return np.frompyfunc(prototype((f"{function}f", ctypes.CDLL(None))), arguments, 1)


def _to_int8(x: Floats, group_size: int) -> tuple[Floats, Floats]:
    """Integers [T, groups, group_size], halves rounded away from zero, and their scales."""
    groups = x.reshape(len(x), -1, group_size)
    scale = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127)
    steps = np.divide(groups, scale, out=np.zeros_like(groups), where=scale > 0)
    return np.trunc(steps + np.copysign(0.5, steps, dtype=float)).astype(np.float32), scale


@dataclass(frozen=True)
class Blas:
    """With an `activation_group`, activations are rounded as runq.c rounds them."""

    read: Callable[[str, slice], Floats]
    activation_group: int = 0
    queries_at_once: int = 128

    def apply(self, function: Function, *arguments: Floats) -> Floats:
        values: Floats = getattr(np, function)(*arguments)
        return values

    def total(self, x: Floats) -> Floats:
        sums: Floats = x.sum(-1, keepdims=True)
        return sums

    def product(self, a: Floats, b: Floats) -> Floats:
        return a @ b

    def linear(self, name: str, x: Floats) -> Callable[[slice], Floats]:
        if self.activation_group:
            x = np.multiply(*_to_int8(x, self.activation_group)).reshape(x.shape)
        return lambda rows: x @ self.read(name, rows).T


@dataclass(frozen=True)
class Runq:
    """numpy adds in order along any axis but the innermost, where it adds pairwise."""

    read: Callable[[str, slice], Quantized]
    group_size: int
    queries_at_once: int = 1

    def apply(self, function: Function, *arguments: Floats) -> Floats:
        return np.array(_from_libm(function, len(arguments))(*arguments), np.float32)

    def total(self, x: Floats) -> Floats:
        return x.cumsum(-1)[..., -1:]

    def product(self, a: Floats, b: Floats) -> Floats:
        sums: Floats = np.multiply(a[..., None], b[..., None, :, :], order="C").sum(-2)
        return sums

    def linear(self, name: str, x: Floats) -> Callable[[slice], Floats]:
        integers, scales = (part.swapaxes(0, 1) for part in _to_int8(x, self.group_size))

        def times(rows: slice) -> Floats:
            matrix, sums = self.read(name, rows), []
            weights = matrix.q.astype(np.float32).reshape(len(matrix.q), -1, self.group_size)
            for first in range(0, len(x), _TOKENS_AT_ONCE):
                some = slice(first, first + _TOKENS_AT_ONCE)
                # [groups, T, rows]. Integers this small are exact in float32, in any order.
                terms = np.matmul(integers[:, some], weights.transpose(1, 2, 0), order="C")
                terms *= matrix.scale.T[:, None]
                terms *= scales[:, some]
                sums.append(terms.sum(0))
            return np.concatenate(sums)

        return times
