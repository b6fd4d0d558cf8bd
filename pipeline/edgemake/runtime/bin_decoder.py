"""The graph's operations in numpy, as llama2.c and llama2.rs compute them.

The decoder sums in one of two ways: quickly, or term by term as runq.c does. runq.c rounds
activations to int8. A sum that differs in its last bit tips some of them to the next integer, and
that is enough to change a greedy text. So generation follows runq.c's order exactly.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from edgemake.formats.quantized import Quantized
from edgemake.graph.ops import Node
from edgemake.graph.spec import Floats, ModelSpec

Function = Literal["exp", "cos", "sin", "pow"]

_TOKENS_AT_ONCE = 16
_WEIGHTS_AT_ONCE = 2**21
_ONE = np.float32(1)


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


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


class Decoder:
    """`read` gives rows by canonical name, with q and k in the order that `turns_pairs` says.

    Each expression groups its terms as run.c does. `arithmetic` may change between calls.
    """

    def __init__(
        self,
        spec: ModelSpec,
        read: Callable[[str, slice], Floats],
        *,
        turns_pairs: bool = False,
        threads: int = 1,
    ) -> None:
        self.arithmetic: Arithmetic = Blas(read)
        self._spec, self._read = spec, read
        self._turns_pairs, self._pool = turns_pairs, ThreadPoolExecutor(threads)
        self._caches: dict[tuple[str, int], Floats] = {}  # grown as they fill
        self._prefix, self._position = "", 0
        self._angles: tuple[Floats, Floats] | None = None

    def logits(self, tokens: Sequence[int], position: int, *, every: bool) -> Floats:
        self._position, self._angles, x = position, None, np.array(tokens)
        # BLAS's own threads spin while they wait, which costs a hundredfold on a busy machine.
        with _libraries().limit(limits=1, user_api="blas"), np.errstate(over="ignore"):
            for part in self._spec.parts:
                self._prefix, is_tail = part.prefix, part is self._spec.parts[-1]
                (x,) = part.graph.walk(self._compute, [x[-1:] if is_tail and not every else x])
        return x

    def _compute(self, node: Node, *arguments: object) -> object:
        return getattr(self, node.op)(node, *arguments)

    def lookup(self, node: Node, ids: Sequence[int]) -> Floats:
        return np.concatenate([self._read(node.weights[0].name, slice(i, i + 1)) for i in ids])

    def norm(self, node: Node, x: Floats) -> Floats:
        gain = self._read(self._prefix + node.weights[0].name, slice(0, *node.shape))
        mean = self.arithmetic.total(x * x) / np.float32(node.shape[0]) + np.float32(node.value)
        return np.asarray(gain * (_ONE / np.sqrt(mean) * x))

    def linear(self, node: Node, x: Floats) -> Floats:
        name, (rows, columns) = self._prefix + node.weights[0].name, node.weights[0].shape
        out, times = np.empty((len(x), rows), np.float32), self.arithmetic.linear(name, x)
        step = max(_WEIGHTS_AT_ONCE // columns, 1)

        def multiply(first: int) -> None:
            chunk = slice(first, min(first + step, rows))
            out[:, chunk] = times(chunk)

        firsts = range(0, rows, step)
        list(self._pool.map(multiply, firsts) if rows > step else map(multiply, firsts))
        return out

    def rope(self, node: Node, x: Floats) -> Floats:
        assert node.rope
        width, apply = node.shape[1], self.arithmetic.apply
        if self._angles is None:
            exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
            periods = apply("pow", np.full_like(exponents, node.rope.theta), exponents)
            places = np.arange(self._position, self._position + len(x), dtype=np.float32)
            angles = np.outer(places, _ONE / periods)[:, None]
            self._angles = apply("cos", angles), apply("sin", angles)
        (cos, sin), half, turned = self._angles, width // 2, np.empty_like(x)
        a, b = (np.s_[0::2], np.s_[1::2]) if self._turns_pairs else (np.s_[:half], np.s_[half:])
        turned[..., a] = x[..., a] * cos - x[..., b] * sin
        turned[..., b] = x[..., a] * sin + x[..., b] * cos
        return turned

    def cache(self, node: Node, x: Floats) -> Floats:
        """[heads, tokens so far, width]."""
        key = (self._prefix, node.inputs[0])
        end = self._position + len(x)
        (heads, width) = node.shape
        rows = self._caches.get(key, np.empty((heads, 0, width), np.float32))
        if end > (held := rows.shape[1]):
            rows = self._caches[key] = np.pad(
                rows, ((0, 0), (0, max(end, 2 * held) - held), (0, 0))
            )
        rows[:, self._position : end] = x.swapaxes(0, 1)
        return rows[:, :end]

    def attention(self, node: Node, q: Floats, keys: Floats, values: Floats) -> Floats:
        count, width, maths = len(q), node.shape[1], self.arithmetic
        q = q.swapaxes(0, 1).reshape(len(keys), -1, count, width)
        out = np.empty_like(q)
        for first in range(0, count, maths.queries_at_once):
            last = min(first + maths.queries_at_once, count)
            seen = self._position + last
            scores = maths.product(q[:, :, first:last], keys[:, None, :seen].swapaxes(2, 3))
            scores /= np.sqrt(np.float32(width))
            future = np.arange(seen) > np.arange(self._position + first, seen)[:, None]
            np.copyto(scores, -np.inf, where=future)
            scores = maths.apply("exp", scores - scores.max(axis=-1, keepdims=True))
            scores /= maths.total(scores)
            out[:, :, first:last] = maths.product(scores, values[:, None, :seen])
        return out.transpose(2, 0, 1, 3)

    def reshape(self, node: Node, x: Floats) -> Floats:
        return x.reshape(len(x), *node.shape)

    def silu(self, node: Node, x: Floats) -> Floats:
        return x * (_ONE / (_ONE + self.arithmetic.apply("exp", -x)))

    def add(self, node: Node, a: Floats, b: Floats) -> Floats:
        return a + b

    def multiply(self, node: Node, a: Floats, b: Floats) -> Floats:
        return a * b
