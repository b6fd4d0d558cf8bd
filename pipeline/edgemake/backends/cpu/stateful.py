"""The operations that keep state between calls, as primitives and kernel calls."""

from dataclasses import dataclass

from edgemake.backends.cpu.lowering import Shared
from edgemake.backends.cpu.whole_text import WholeText
from edgemake.graph.ops import Node
from edgemake.graph.state import cache_rows
from edgemake.linker.assembly import Axis, Extent, Skip, Value
from edgemake.linker.positions import name_of

# Query heads to a key head from which products beat the kernel at one token. The kernel reads the
# cache once for every query head; the products copy it twice.
_LEAST_SHARING = 3
_INT8 = 1  # ScalarType::Char, as an argument


@dataclass(frozen=True)
class Cache:
    """The rows that this text has filled, [1, keys, heads, width]. An int8 cache has three
    tensors: integers, zero points and scales."""

    tensors: tuple[Value, ...]
    keys: Axis


def cache_forms(shared: Shared, width: int) -> list[tuple[str, int]]:
    int8 = [("CHAR", width), ("CHAR", 1), ("FLOAT", 1)]
    return int8 if shared.settings.int8_cache else [(shared.dtype, width)]


class Lowering(WholeText):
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

    def _rows(self, window: int | None) -> int:
        return cache_rows(window, self.settings.context, self.settings.chunk)

    def _keys(self, window: int | None) -> Axis:
        shared, rows = self.shared, self._rows(window)
        if rows < self.settings.context:
            filled = shared.input(name_of("filled", rows=rows), "LONG", 1)
            return Axis("keys", rows, shared.integer("aten::_local_scalar_dense", filled))
        end = shared.integer("executorch_prim::add.Scalar", shared.start, shared.count)
        return Axis("keys", rows, end)

    def _view(self, base: Value, *shape: Extent, offset: int = 0) -> Value:
        """`empty` sets a tensor's shape and writes nothing."""
        view = Value(base.dtype, shape, base=base, offset=offset)
        if any(isinstance(extent, Axis) and extent.bound > 1 for extent in shape):
            self.a.kernel("aten::empty.out", view.extents, None, view, view)
        return view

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
        for new in self._quantized(x) if self.settings.int8_cache else [x]:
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
        settings, sharing = self.settings, node.shape[0] // k.tensors[0].bounds[2]
        # In fp16 the products would also sum in fp16, which the kernel does not.
        quick = settings.decode_path and q.dtype == "FLOAT" and not settings.int8_cache
        if (
            node.cap
            or not settings.xnnpack
            or (quick and self.tokens.bound == 1 and sharing >= _LEAST_SHARING)
        ):
            return self._attend_by_products(node, q, k, v)
        mask = self._mask(node, k.keys, 1, "FLOAT") if node.window else None
        queries = self._quantized(q) if settings.int8_cache else [q]
        tensors = (queries, k.tensors, v.tensors)
        start = 0 if mask else self.shared.start
        arguments = [*(each[0] for each in tensors), start, mask, 0.0, mask is None, node.value]
        if not settings.int8_cache:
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

    def conv(self, node: Node, x: Value) -> Value:
        """Each tap reads the tail and the new tokens from another row on."""
        name, (channels, _, taps) = node.weights[0].name, node.weights[0].shape
        shifted = [x]
        if taps > 1:
            tail = self._state(x.dtype, 1, taps - 1, channels, clear=True)
            length = Axis("tail and tokens", taps - 1 + self.tokens.bound)
            padded = self.a.tensor_of("aten::cat.out", ([tail, x], 1), x.dtype, 1, length, channels)
            self.a.kernel("aten::slice_copy.Tensor_out", padded, 1, 1 - taps, None, 1, tail, tail)
            shifted[:0] = [
                self._view(padded, *x.shape, offset=i * channels) for i in range(taps - 1)
            ]
        total = self.weight(node, 1) if node.weights[1:] else None
        for tap, rows in enumerate(shifted):
            factors = self.shared.slots.floats(f"{name}@{tap}", (channels,), self.settings.dtype)
            term = self.emit("mul", rows, factors)
            total = self.emit("add", term, total) if total else term
        assert total
        return total

    def delta_rule(
        self, node: Node, q: Value, k: Value, v: Value, log_decay: Value, rate: Value
    ) -> Value:
        heads, width = node.shape

        def for_each_head(x: Value) -> Value:
            (count, size), y = x.bounds[2:], x
            for copies in range(2, heads // count + 1):
                y = self.emit("concat", y, x, shape=(*self.lead, count, copies * size), axis=3)
            return x if y is x else self.emit("reshape", y, shape=(*self.lead, heads, size))

        q, k, wide_v, log_decay, rate = (self.cast(x, "FLOAT") for x in (q, k, v, log_decay, rate))
        inputs = [for_each_head(q), for_each_head(k), wide_v, self.emit("exp", log_decay), rate]
        inputs = [self._swap(x) for x in inputs]
        state = self._state("FLOAT", 1, heads, k.bounds[3], width, clear=True)
        results = [Value("FLOAT", inputs[2].shape), Value("FLOAT", state.shape)]
        self.a.kernel("llama::gated_delta_rule.out", *inputs, state, *results, results)
        self.a.kernel("aten::view_copy.out", results[1], state.extents, state, state)
        return self.cast(self._swap(results[0]), v.dtype)
