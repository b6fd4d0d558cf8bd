"""The graph's operations in numpy, as llama2.c and llama2.rs compute them."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

from edgemake.graph.ops import Node
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.runtime.bin_arithmetic import Arithmetic, Blas

_WEIGHTS_AT_ONCE = 2**21
_ONE = np.float32(1)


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
        key, end, (heads, width) = (
            (self._prefix, node.inputs[0]),
            self._position + len(x),
            node.shape,
        )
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
