"""The forward pass of llama2.c and llama2.rs in numpy, reading weights as it needs them."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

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
        self._spec, self._read, self._shapes = spec, read, spec.shapes()
        self._turns_pairs, self._pool = turns_pairs, ThreadPoolExecutor(threads)
        empty = np.empty((2, spec.n_kv_heads, 0, spec.head_dim), np.float32)
        self._cache = [empty] * spec.n_layers  # keys and values, grown as they fill

    def logits(self, tokens: Sequence[int], position: int, *, every: bool) -> Floats:
        # BLAS's own threads spin while they wait, which costs a hundredfold on a busy machine.
        with _libraries().limit(limits=1, user_api="blas"), np.errstate(over="ignore"):
            return self._forward(tokens, position, every)

    def _forward(self, tokens: Sequence[int], position: int, every: bool) -> Floats:
        rope = self._rope(position, len(tokens))
        x = np.concatenate([self._read("embedding", slice(t, t + 1)) for t in tokens])
        for layer in range(self._spec.n_layers):
            at = f"layers.{layer}."
            h = self._norm(at + "attn_norm", x)
            q, k, v = (self._heads(self._linear(at + name, h)) for name in "qkv")
            mixed = self._attend(layer, self._turn(q, *rope), self._turn(k, *rope), v, position)
            x = x + self._linear(at + "o", mixed)
            h = self._norm(at + "ffn_norm", x)
            gate, up = self._linear(at + "gate", h), self._linear(at + "up", h)
            sigmoid = _ONE / (_ONE + self.arithmetic.apply("exp", -gate))
            x = x + self._linear(at + "down", gate * sigmoid * up)
        return self._linear("classifier", self._norm("norm", x if every else x[-1:]))

    def _rope(self, start: int, count: int) -> tuple[Floats, Floats]:
        spec, apply = self._spec, self.arithmetic.apply
        exponents = np.arange(0, spec.head_dim, 2, dtype=np.float32) / np.float32(spec.head_dim)
        periods = apply("pow", np.full_like(exponents, spec.rope.theta), exponents)
        angles = np.outer(np.arange(start, start + count, dtype=np.float32), _ONE / periods)
        return apply("cos", angles), apply("sin", angles)

    def _norm(self, name: str, x: Floats) -> Floats:
        spec = self._spec
        mean = self.arithmetic.total(x * x) / np.float32(spec.dim) + np.float32(spec.norm_eps)
        return np.asarray(self._read(name, slice(0, spec.dim)) * (_ONE / np.sqrt(mean) * x))

    def _linear(self, name: str, x: Floats) -> Floats:
        rows, columns = self._shapes[name]
        out, times = np.empty((len(x), rows), np.float32), self.arithmetic.linear(name, x)
        step = max(_WEIGHTS_AT_ONCE // columns, 1)

        def multiply(first: int) -> None:
            chunk = slice(first, min(first + step, rows))
            out[:, chunk] = times(chunk)

        firsts = range(0, rows, step)
        list(self._pool.map(multiply, firsts) if rows > step else map(multiply, firsts))
        return out

    def _heads(self, x: Floats) -> Floats:
        return x.reshape(len(x), -1, self._spec.head_dim).swapaxes(0, 1)  # [heads, T, head_dim]

    def _turn(self, x: Floats, cos: Floats, sin: Floats) -> Floats:
        half = self._spec.head_dim // 2
        a, b = (np.s_[0::2], np.s_[1::2]) if self._turns_pairs else (np.s_[:half], np.s_[half:])
        turned = np.empty_like(x)
        turned[..., a] = x[..., a] * cos - x[..., b] * sin
        turned[..., b] = x[..., a] * sin + x[..., b] * cos
        return turned

    def _attend(self, layer: int, q: Floats, k: Floats, v: Floats, position: int) -> Floats:
        spec, count, maths = self._spec, q.shape[1], self.arithmetic
        end, held = position + count, self._cache[layer].shape[2]
        if end > held:
            room = ((0, 0), (0, 0), (0, max(end, 2 * held) - held), (0, 0))
            self._cache[layer] = np.pad(self._cache[layer], room)
        keys, values = self._cache[layer]
        keys[:, position:end], values[:, position:end] = k, v
        q = q.reshape(spec.n_kv_heads, -1, count, spec.head_dim)
        out = np.empty_like(q)
        for first in range(0, count, maths.queries_at_once):
            last = min(first + maths.queries_at_once, count)
            seen = position + last
            scores = maths.product(q[:, :, first:last], keys[:, None, :seen].swapaxes(2, 3))
            scores /= np.sqrt(np.float32(spec.head_dim))
            future = np.arange(seen) > np.arange(position + first, seen)[:, None]
            np.copyto(scores, -np.inf, where=future)
            scores = maths.apply("exp", scores - scores.max(axis=-1, keepdims=True))
            scores /= maths.total(scores)
            out[:, :, first:last] = maths.product(scores, values[:, None, :seen])
        return out.transpose(2, 0, 1, 3).reshape(count, -1)
