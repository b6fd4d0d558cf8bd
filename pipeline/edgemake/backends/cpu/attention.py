"""KV caches and attention, as primitives and kernel calls.

ExecuTorch's kernel reads a cache of [1, rows, heads, width] once for every query head, and
XNNPACK's products would have to transpose it. So on the decode path each key head's rows lie
together, in [heads, rows, 1, width]. To the kernel that is a batch of models with one key head.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from edgemake.backends.cpu.delegates import delegated
from edgemake.backends.cpu.lowering import Shared
from edgemake.backends.cpu.primitives import Primitive
from edgemake.backends.cpu.whole_text import WholeText
from edgemake.graph.ops import Graph, Node
from edgemake.graph.state import cache_rows
from edgemake.linker.assembly import Assembly, Axis, Extent, Skip, Value, either
from edgemake.linker.positions import name_of

# Up to so many keys, one call of the kernel beats products for each head. Verify decodes across it.
FEW_KEYS = 80
# Products hold all of a key head's scores at once. Where that could be more, the kernel prefills.
MOST_SCORES = 1 << 23
# Query heads to a key head from which products beat the kernel on a cache that they must transpose.
_LEAST_SHARING = 3
_SWAP = (1, 0, 2, 3)
_INT8 = 1  # ScalarType::Char, as an argument


@dataclass(frozen=True)
class Cache:
    """The rows that this text has filled, [1, keys, heads, width]. An int8 cache has three
    tensors: integers, zero points and scales. One that lies by head is the whole state."""

    tensors: tuple[Value, ...]
    keys: Axis
    by_head: bool = False


def cache_forms(shared: Shared, width: int) -> list[tuple[str, int]]:
    forms = {8: [("CHAR", width), ("CHAR", 1), ("FLOAT", 1)], 16: [("HALF", width)]}
    return forms.get(shared.settings.cache_bits or 0, [(shared.dtype, width)])


def can_lie_by_head(graph: Graph) -> bool:
    """A mask must be as long as the kernel's cache, and another part cannot make a head's view."""
    masked = any(node.window or node.cap for node in graph.nodes)
    return not masked and not set(graph.of("cache")) & set(graph.outputs)


class Attention(WholeText):
    by_head = False  # how the part's own caches lie
    _states = 0

    def _state(self, dtype: str, *shape: int, clear: bool = False) -> Value:
        """The part's next state. With `clear`, position 0 fills it with zeros."""
        shared, self._states = self.shared, self._states + 1

        def make() -> Value:
            state = Value(dtype, shape, state=True)
            if clear:
                is_first = shared.a.scalar_of(
                    "executorch_prim::eq.Scalar", shared.start, 0, dtype="Bool"
                )
                shared.a.steps.append(Skip(1, unless=is_first))
                shared.a.kernel("aten::full.out", shape, 0, state, state)
            return state

        state: Value = shared.once(("state", self._states), make)
        return state

    def _view(self, base: Value, *shape: Extent, offset: int = 0) -> Value:
        """`empty` sets a tensor's shape and writes nothing."""
        view = Value(base.dtype, shape, base=base, offset=offset)
        if any(isinstance(extent, Axis) and extent.bound > 1 for extent in shape):
            self.a.kernel("aten::empty.out", view.extents, None, view, view)
        return view

    def _rows(self, window: int | None) -> int:
        return cache_rows(window, self.settings.context, self.settings.chunk)

    def _keys(self, window: int | None) -> Axis:
        shared, rows = self.shared, self._rows(window)
        if rows < self.settings.context:
            filled = shared.input(name_of("filled", rows=rows), "LONG", 1)
            return Axis("keys", rows, shared.integer("aten::_local_scalar_dense", filled))
        end = shared.integer("executorch_prim::add.Scalar", shared.start, shared.count)
        return Axis("keys", rows, end)

    def _quantized(self, x: Value) -> list[Value]:
        """Each head of each token gets a zero point and a scale."""
        a, each = self.a, (*x.shape[:-1], 1)
        found = [Value("DOUBLE", each), Value("LONG", each)]
        choose = "quantized_decomposed::choose_qparams_per_token_asymmetric.out"
        a.kernel(choose, x, _INT8, *found, found)
        operator = "quantized_decomposed::quantize_per_token.out"
        integers = a.tensor_of(operator, (x, *found, -128, 127, _INT8), "CHAR", *x.shape)
        return [integers, a.cast(found[1], "CHAR"), a.cast(found[0], "FLOAT")]

    def shared_cache(self, name: str, node: Node) -> Cache:
        (heads, width), keys = node.shape, self._keys(node.window)
        forms = enumerate(cache_forms(self.shared, width))
        return Cache(
            tuple(self.given(f"{name}:{i}", t, 1, keys, heads, w) for i, (t, w) in forms), keys
        )

    def cache(self, node: Node, x: Value) -> Cache:
        rows, keys, views = self._rows(node.window), self._keys(node.window), []
        x = self.cast(x, "HALF") if self.settings.cache_bits == 16 else x
        if self.by_head:
            heads, width = node.shape
            state, new = self._state(x.dtype, heads, rows, 1, width), self._heads_first(x, heads)
            self.a.tensor_of("llama::update_cache.out", (new, state, self.shared.start), x.dtype, 1)
            return Cache((state,), keys, by_head=True)
        for new in self._quantized(x) if self.settings.cache_bits == 8 else [x]:
            state = self._state(new.dtype, 1, rows, *new.bounds[2:])
            if not self.settings.xnnpack:
                slots = self.given(name_of("slots", rows=rows, batched=False), "LONG", self.tokens)
                self.a.kernel("aten::index_put_", state, [None, slots], new, False, state)
            elif rows < self.settings.context:
                slots = self.given(name_of("slots", rows=rows, batched=True), "LONG", *self.lead)
                self.a.tensor_of(
                    "llama::update_cache_with_indices.out", (new, state, 0, slots), new.dtype, 1
                )
            else:
                self.a.tensor_of(
                    "llama::update_cache.out", (new, state, self.shared.start), new.dtype, 1
                )
            views.append(self._view(state, 1, keys, *new.shape[2:]))
        return Cache(tuple(views), keys)

    def _mask(self, node: Node, keys: Axis, repeats: int, dtype: str) -> Value:
        name = name_of("mask", rows=keys.bound, window=node.window, repeats=repeats, dtype=dtype)
        return self.given(
            name, dtype, self.times(self.tokens, repeats) if repeats > 1 else self.tokens, keys
        )

    def attention(self, node: Node, q: Value, k: Cache, v: Cache) -> Value:
        if k.by_head:
            attend = self._prefill_by_head if self.tokens.bound > 1 else self._decode_by_head
            return attend(node, q if node.value == 1 else self.number("mul", q, node.value), k, v)
        settings, sharing = self.settings, node.shape[0] // k.tensors[0].bounds[2]
        if settings.cache_bits == 16:
            k, v = (Cache((self.cast(c.tensors[0], q.dtype),), c.keys) for c in (k, v))
        quick = settings.quick_attention and self.tokens.bound == 1 and sharing >= _LEAST_SHARING
        if node.cap or quick or not settings.xnnpack:
            return self._attend_by_products(node, q, k, v)
        mask = self._mask(node, k.keys, 1, "FLOAT") if node.window else None
        queries = self._quantized(q) if settings.cache_bits == 8 else [q]
        tensors = (queries, k.tensors, v.tensors)
        start = 0 if mask else self.shared.start
        arguments = [*(each[0] for each in tensors), start, mask, 0.0, mask is None, node.value]
        if settings.cache_bits != 8:
            return self.a.tensor_of("llama::custom_sdpa.out", arguments, q.dtype, *q.shape)
        arguments += [*(value for each in tensors for value in each[1:]), False]
        return self.a.tensor_of("llama::custom_quantized_sdpa.out", arguments, q.dtype, *q.shape)

    def _swap(self, x: Value) -> Value:
        """Exchanges axes 1 and 2."""
        shape = (1, x.shape[2], x.shape[1], *x.shape[3:])
        if self.tokens.bound == 1 and self.tokens in shape:
            return self.emit("reshape", x, shape=shape)
        return self.emit("transpose", x, shape=shape, order=(0, 2, 1, 3)[: len(shape)])

    def _attend_by_products(self, node: Node, q: Value, k: Cache, v: Cache) -> Value:
        """The query heads that share a key head are rows of one product."""
        (heads, width), groups, one = node.shape, k.tensors[0].bounds[2], self.tokens.bound == 1
        sharing, x = heads // groups, q if node.value == 1 else self.number("mul", q, node.value)
        rows: Extent = sharing if one else self.times(self.tokens, sharing)
        if not one:
            x = self._swap(self.emit("reshape", x, shape=(*self.lead, groups, sharing * width)))
        x = self.emit("reshape", x, shape=(1, groups, rows, width))
        keys = self._swap(k.tensors[0])
        x = self.emit("matmul", x, keys, shape=(1, groups, rows, k.keys), transposed=True)
        if node.cap:
            x = self.number("mul", self.emit("tanh", self.number("mul", x, 1 / node.cap)), node.cap)
        if node.window or not one:
            x = self.emit("add", x, self._mask(node, k.keys, 1 if one else sharing, x.dtype))
        x = self.emit("softmax", x)
        x = self.emit("matmul", x, self._swap(v.tensors[0]), shape=(1, groups, rows, width))
        if not one:
            x = self._swap(self.emit("reshape", x, shape=(1, groups, self.tokens, sharing * width)))
        return self.emit("reshape", x, shape=q.shape)

    @contextmanager
    def _apart(self, steps: list[Any], results: Sequence[Value]) -> Iterator[None]:
        """What is emitted inside goes to `steps` instead, with its delegates made."""
        outer, self.a = self.a, Assembly()
        yield
        steps += delegated(self.a.steps, results, self.shared.a.named, cut=False, views=False)
        self.a = outer

    def _heads_first(self, x: Value, groups: int) -> Value:
        """[1, tokens, heads, width] to [groups, tokens, a group's heads, width]."""
        rest = (x.bounds[2] // groups, x.bounds[3])
        if self.tokens.bound == 1:
            return self.emit("reshape", x, shape=(groups, 1, *rest))
        if groups == 1:
            return x
        x = self.emit("reshape", x, shape=(self.tokens, groups, *rest))
        return self.emit("transpose", x, shape=(groups, self.tokens, *rest), order=_SWAP)

    def _heads(self, whole: Value, rows: Extent) -> list[Value]:
        """The first `rows` of each head, [1, 1, rows, width], in the whole's memory."""
        heads, length, _, width = whole.bounds
        starts = range(0, heads * length * width, length * width)
        return [self._view(whole, 1, 1, rows, width, offset=at) for at in starts]

    def _widened(self, cache: Cache) -> Value:
        """For the kernel, which is slow in fp16. All layers use the same memory for this copy."""
        (state,) = cache.tensors
        if state.dtype == "FLOAT":
            return state
        wide = Value("FLOAT", state.shape)
        heads, places = (self._heads(each, cache.keys) for each in (state, wide))
        with self._apart(self.a.steps, places):
            self.a.steps += [Primitive("cast", (x,), y) for x, y in zip(heads, places, strict=True)]
        return wide

    def _kernel(self, x: Value, k: Cache, v: Cache, start: Value, y: Value, causal: bool) -> None:
        arguments = (x, self._widened(k), self._widened(v), start, None, 0.0, causal, 1.0)
        self.a.kernel("llama::custom_sdpa.out", *arguments, y, y)

    def _by_products(
        self, queries: Iterable[Value], k: Cache, v: Cache, mask: Value | None = None
    ) -> Iterator[Value]:
        """A key head at a time, whose rows then stay in the CPU's cache while they are packed."""
        rows = [self._heads(cache.tensors[0], cache.keys) for cache in (k, v)]
        for x, keys, values in zip(queries, *rows, strict=True):
            shape = (*x.shape[:-1], k.keys)
            scores = self.emit("matmul", x, self.cast(keys, x.dtype), shape=shape, transposed=True)
            shares = self.emit("softmax", self.emit("add", scores, mask) if mask else scores)
            yield self.emit("matmul", shares, self.cast(values, x.dtype), shape=x.shape)

    def _joined(self, heads: Sequence[Value]) -> Value:
        if len(heads) == 1:
            return heads[0]
        x, y = self._joined(heads[: len(heads) // 2]), self._joined(heads[len(heads) // 2 :])
        return self.emit("concat", x, y, shape=(1, x.bounds[1] + y.bounds[1], *x.shape[2:]), axis=1)

    def _prefill_by_head(self, node: Node, q: Value, k: Cache, v: Cache) -> Value:
        (heads, width), groups = node.shape, k.tensors[0].bounds[0]
        sharing = heads // groups
        if sharing * self.tokens.bound * k.keys.bound <= MOST_SCORES:
            x, shape = self._swap(q), (1, sharing, self.tokens, width)
            starts = range(0, heads, sharing)
            queries = (self.emit("slice", x, shape=shape, axis=1, start=at) for at in starts)
            mask = self._mask(node, k.keys, 1, x.dtype)
            return self._swap(self._joined([*self._by_products(queries, k, v, mask)]))
        x = self._heads_first(q, groups)
        self._kernel(x, k, v, self.shared.start, y := Value(x.dtype, x.shape), causal=True)
        if groups == 1:
            return y
        y = self.emit("transpose", y, shape=(self.tokens, groups, sharing, width), order=_SWAP)
        return self.emit("reshape", y, shape=q.shape)

    def _decode_by_head(self, node: Node, q: Value, k: Cache, v: Cache) -> Value:
        """The query heads that share a key head are given as tokens, so the cache is read once."""
        (heads, width), groups, keys = node.shape, k.tensors[0].bounds[0], k.keys.size
        sharing = heads // groups
        x = self.emit("reshape", q, shape=(groups, sharing, 1, width))
        y, few, many = Value(x.dtype, x.shape), list[Any](), list[Any]()
        with self._apart(few, ()):
            start = self.shared.integer("executorch_prim::sub.Scalar", keys, sharing)
            self._kernel(x, k, v, start, y, causal=False)
        with self._apart(many, results := list[Value]()):
            results += self._by_products(self._heads(x, sharing), k, v)
            for result, place in zip(results, self._heads(y, sharing), strict=True):
                result.base, result.offset = y, place.offset
        deep = self.a.scalar_of("executorch_prim::gt.Scalar", keys, FEW_KEYS, dtype="Bool")
        self.a.steps += either(deep, many, few)
        return self.emit("reshape", y, shape=q.shape)
