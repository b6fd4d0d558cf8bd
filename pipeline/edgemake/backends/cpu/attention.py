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
from edgemake.backends.cpu.primitives import Primitive
from edgemake.backends.cpu.writer import Shared, Writer
from edgemake.graph.ops import Node
from edgemake.graph.state import cache_rows
from edgemake.linker.assembly import Assembly, Axis, Extent, Value, either
from edgemake.linker.positions import name_of

# Up to so many keys, one call of the kernel beats products for each head. Verify decodes across it.
FEW_KEYS = 80
# Products hold all of a key head's scores at once. Where that could be more, the kernel prefills.
MOST_SCORES = 1 << 23
_SWAP = (1, 0, 2, 3)
_INT8 = 1  # ScalarType::Char, as an argument


@dataclass(frozen=True)
class Cache:
    """The rows that this text has filled, [1, keys, heads, width]. An int8 cache has three
    tensors: integers, zero points and scales. One that lies by head is the whole state, and
    if an earlier part fills it, also each head's rows."""

    tensors: tuple[Value, ...]
    keys: Axis
    by_head: bool = False


def cache_forms(shared: Shared, width: int) -> list[tuple[str, int]]:
    forms = {8: [("CHAR", width), ("CHAR", 1), ("FLOAT", 1)], 16: [("HALF", width)]}
    return forms.get(shared.settings.cache_bits or 0, [(shared.dtype, width)])


def _rows(w: Writer, window: int | None) -> int:
    return cache_rows(window, w.settings.context, w.settings.chunk)


def _keys(w: Writer, window: int | None) -> Axis:
    shared, rows = w.shared, _rows(w, window)
    if rows < w.settings.context:
        filled = shared.input(name_of("filled", rows=rows), "LONG", 1)
        return Axis("keys", rows, shared.integer("aten::_local_scalar_dense", filled))
    end = shared.integer("executorch_prim::add.Scalar", shared.start, shared.count)
    return Axis("keys", rows, end)


def _quantized(w: Writer, x: Value) -> list[Value]:
    """Each head of each token gets a zero point and a scale."""
    a, each = w.a, (*x.shape[:-1], 1)
    found = [Value("DOUBLE", each), Value("LONG", each)]
    choose = "quantized_decomposed::choose_qparams_per_token_asymmetric.out"
    a.kernel(choose, x, _INT8, *found, found)
    operator = "quantized_decomposed::quantize_per_token.out"
    integers = a.tensor_of(operator, (x, *found, -128, 127, _INT8), "CHAR", *x.shape)
    return [integers, a.cast(found[1], "CHAR"), a.cast(found[0], "FLOAT")]


def shared_cache(w: Writer, node: Node, name: str) -> Cache:
    (heads, width), keys = node.shape, _keys(w, node.window)
    if w.settings.quick_attention:
        ((dtype, _),) = cache_forms(w.shared, width)
        head: tuple[Extent, ...] = (1, 1, keys, width)
        shapes = [(heads, keys.bound, 1, width), *[head] * heads]
        given = (w.given(f"{name}:{at}", dtype, *shape) for at, shape in enumerate(shapes))
        return Cache(tuple(given), keys, by_head=True)
    forms = enumerate(cache_forms(w.shared, width))
    return Cache(tuple(w.given(f"{name}:{i}", t, 1, keys, heads, n) for i, (t, n) in forms), keys)


def handed_on(w: Writer, cache: Cache) -> list[Value]:
    """What `shared_cache` takes. Only the part that holds a state can make views of it."""
    return [cache.tensors[0], *_rows_by_head(w, cache)] if cache.by_head else [*cache.tensors]


def _update(w: Writer, state: Value, new: Value) -> None:
    batch, rows = state.bounds[:2]
    if rows < w.settings.context:
        slots = w.given(name_of("slots", rows=rows, batch=batch), "LONG", batch, w.tokens)
        w.a.tensor_of("llama::update_cache_with_indices.out", (new, state, 0, slots), new.dtype, 1)
    else:
        w.a.tensor_of("llama::update_cache.out", (new, state, w.shared.start), new.dtype, 1)


def cache(w: Writer, node: Node, x: Value) -> Cache:
    rows, keys, views = _rows(w, node.window), _keys(w, node.window), []
    x = w.cast(x, "HALF") if w.settings.cache_bits == 16 else x
    if w.settings.quick_attention:
        heads, width = node.shape
        _update(w, state := w.state(x.dtype, heads, rows, 1, width), _heads_first(w, x, heads))
        return Cache((state,), keys, by_head=True)
    for new in _quantized(w, x) if w.settings.cache_bits == 8 else [x]:
        state = w.state(new.dtype, 1, rows, *new.bounds[2:])
        if w.settings.xnnpack:
            _update(w, state, new)
        else:
            slots = w.given(name_of("slots", rows=rows, batch=0), "LONG", w.tokens)
            w.a.kernel("aten::index_put_", state, [None, slots], new, False, state)
        views.append(w.view(state, 1, keys, *new.shape[2:]))
    return Cache(tuple(views), keys)


def _mask(w: Writer, node: Node, keys: Axis, repeats: int, dtype: str) -> Value:
    name = name_of("mask", rows=keys.bound, window=node.window, repeats=repeats, dtype=dtype)
    return w.given(name, dtype, w.times(w.tokens, repeats) if repeats > 1 else w.tokens, keys)


def attention(w: Writer, node: Node, q: Value, k: Cache, v: Cache) -> Value:
    if k.by_head:
        attend = _prefill_by_head if w.tokens.bound > 1 else _decode_by_head
        return attend(w, node, q if node.value == 1 else w.number("mul", q, node.value), k, v)
    settings = w.settings
    if settings.cache_bits == 16:
        k, v = (Cache((w.cast(c.tensors[0], q.dtype),), c.keys) for c in (k, v))
    if node.cap or not settings.xnnpack:
        return _attend_by_products(w, node, q, k, v)
    mask = _mask(w, node, k.keys, 1, "FLOAT") if node.window else None
    queries = _quantized(w, q) if settings.cache_bits == 8 else [q]
    tensors = (queries, k.tensors, v.tensors)
    start = 0 if mask else w.shared.start
    arguments = [*(each[0] for each in tensors), start, mask, 0.0, mask is None, node.value]
    if settings.cache_bits != 8:
        return w.a.tensor_of("llama::custom_sdpa.out", arguments, q.dtype, *q.shape)
    arguments += [*(value for each in tensors for value in each[1:]), False]
    return w.a.tensor_of("llama::custom_quantized_sdpa.out", arguments, q.dtype, *q.shape)


def swap(w: Writer, x: Value) -> Value:
    """Exchanges axes 1 and 2."""
    shape = (1, x.shape[2], x.shape[1], *x.shape[3:])
    if w.tokens.bound == 1 and w.tokens in shape:
        return w.emit("reshape", x, shape=shape)
    return w.emit("transpose", x, shape=shape, order=(0, 2, 1, 3)[: len(shape)])


def _capped(w: Writer, node: Node, scores: Value) -> Value:
    if not node.cap:
        return scores
    return w.number("mul", w.emit("tanh", w.number("mul", scores, 1 / node.cap)), node.cap)


def _attend_by_products(w: Writer, node: Node, q: Value, k: Cache, v: Cache) -> Value:
    """The query heads that share a key head are rows of one product."""
    (heads, width), groups, one = node.shape, k.tensors[0].bounds[2], w.tokens.bound == 1
    sharing, x = heads // groups, q if node.value == 1 else w.number("mul", q, node.value)
    rows: Extent = sharing if one else w.times(w.tokens, sharing)
    if not one:
        x = swap(w, w.emit("reshape", x, shape=(*w.lead, groups, sharing * width)))
    x = w.emit("reshape", x, shape=(1, groups, rows, width))
    keys = swap(w, k.tensors[0])
    x = w.emit("matmul", x, keys, shape=(1, groups, rows, k.keys), transposed=True)
    x = _capped(w, node, x)
    if node.window or not one:
        x = w.emit("add", x, _mask(w, node, k.keys, 1 if one else sharing, x.dtype))
    x = w.emit("softmax", x)
    x = w.emit("matmul", x, swap(w, v.tensors[0]), shape=(1, groups, rows, width))
    if not one:
        x = swap(w, w.emit("reshape", x, shape=(1, groups, w.tokens, sharing * width)))
    return w.emit("reshape", x, shape=q.shape)


@contextmanager
def _apart(w: Writer, steps: list[Any], results: Sequence[Value]) -> Iterator[None]:
    """What is emitted inside goes to `steps` instead, with its delegates made."""
    outer, w.a = w.a, Assembly()
    yield
    steps += delegated(w.a.steps, results, w.shared.a.named, cut=False, views=False)
    w.a = outer


def _heads_first(w: Writer, x: Value, groups: int) -> Value:
    """[1, tokens, heads, width] to [groups, tokens, a group's heads, width]."""
    rest = (x.bounds[2] // groups, x.bounds[3])
    if w.tokens.bound == 1:
        return w.emit("reshape", x, shape=(groups, 1, *rest))
    if groups == 1:
        return x
    x = w.emit("reshape", x, shape=(w.tokens, groups, *rest))
    return w.emit("transpose", x, shape=(groups, w.tokens, *rest), order=_SWAP)


def _heads(w: Writer, whole: Value, rows: Extent) -> list[Value]:
    """The first `rows` of each head, [1, 1, rows, width], in the whole's memory."""
    heads, length, _, width = whole.bounds
    starts = range(0, heads * length * width, length * width)
    return [w.view(whole, 1, 1, rows, width, offset=at) for at in starts]


def _rows_by_head(w: Writer, cache: Cache) -> Sequence[Value]:
    return cache.tensors[1:] or _heads(w, cache.tensors[0], cache.keys)


def _widened(w: Writer, cache: Cache) -> Value:
    """For the kernel, which is slow in fp16. All layers use the same memory for this copy."""
    state = cache.tensors[0]
    if state.dtype == "FLOAT":
        return state
    wide = Value("FLOAT", state.shape)
    heads, places = _rows_by_head(w, cache), _heads(w, wide, cache.keys)
    with _apart(w, w.a.steps, places):
        w.a.steps += [Primitive("cast", (x,), y) for x, y in zip(heads, places, strict=True)]
    return wide


def _kernel(w: Writer, x: Value, k: Cache, v: Cache, start: Value, y: Value, causal: bool) -> None:
    arguments = (x, _widened(w, k), _widened(w, v), start, None, 0.0, causal, 1.0)
    w.a.kernel("llama::custom_sdpa.out", *arguments, y, y)


def _by_products(
    w: Writer, node: Node, queries: Iterable[Iterable[Value]], k: Cache, v: Cache
) -> Iterator[Value]:
    """A key head at a time, whose rows then stay in the CPU's cache while they are packed."""
    masked = node.window or w.tokens.bound > 1
    mask = _mask(w, node, k.keys, 1, w.shared.dtype) if masked else None
    for group, *rows in zip(queries, _rows_by_head(w, k), _rows_by_head(w, v), strict=True):
        for x in group:
            shape = (*x.shape[:-1], k.keys)
            scores = w.emit("matmul", x, w.cast(rows[0], x.dtype), shape=shape, transposed=True)
            scores = _capped(w, node, scores)
            shares = w.emit("softmax", w.emit("add", scores, mask) if mask else scores)
            yield w.emit("matmul", shares, w.cast(rows[1], x.dtype), shape=x.shape)


def _joined(w: Writer, heads: Sequence[Value]) -> Value:
    if len(heads) == 1:
        return heads[0]
    x, y = _joined(w, heads[: len(heads) // 2]), _joined(w, heads[len(heads) // 2 :])
    return w.emit("concat", x, y, shape=(1, x.bounds[1] + y.bounds[1], *x.shape[2:]), axis=1)


def _prefill_by_head(w: Writer, node: Node, q: Value, k: Cache, v: Cache) -> Value:
    (heads, width), groups = node.shape, k.tensors[0].bounds[0]
    sharing = heads // groups
    fits = sharing * w.tokens.bound * k.keys.bound <= MOST_SCORES
    if fits or node.window or node.cap:  # the kernel has no cap, and its mask spans the whole cache
        x, step = swap(w, q), sharing if fits else 1
        shape = (1, step, w.tokens, width)
        starts = (range(first, first + sharing, step) for first in range(0, heads, sharing))
        queries = ((w.emit("slice", x, shape=shape, axis=1, start=i) for i in at) for at in starts)
        return swap(w, _joined(w, [*_by_products(w, node, queries, k, v)]))
    x = _heads_first(w, q, groups)
    _kernel(w, x, k, v, w.shared.start, y := Value(x.dtype, x.shape), causal=True)
    if groups == 1:
        return y
    y = w.emit("transpose", y, shape=(w.tokens, groups, sharing, width), order=_SWAP)
    return w.emit("reshape", y, shape=q.shape)


def _decode_by_head(w: Writer, node: Node, q: Value, k: Cache, v: Cache) -> Value:
    """The query heads that share a key head are given as tokens, so the cache is read once."""
    (heads, width), groups, keys = node.shape, k.tensors[0].bounds[0], k.keys.size
    sharing = heads // groups
    x = w.emit("reshape", q, shape=(groups, sharing, 1, width))
    y, few, many = Value(x.dtype, x.shape), list[Any](), list[Any]()
    with _apart(w, many, results := list[Value]()):
        results += _by_products(w, node, zip(_heads(w, x, sharing)), k, v)
        for result, place in zip(results, _heads(w, y, sharing), strict=True):
            result.base, result.offset = y, place.offset
    if node.cap or (node.window or FEW_KEYS) < FEW_KEYS:
        w.a.steps += many
    else:  # so few keys all lie inside the window
        with _apart(w, few, ()):
            start = w.shared.integer("executorch_prim::sub.Scalar", keys, sharing)
            _kernel(w, x, k, v, start, y, causal=False)
        deep = w.a.scalar_of("executorch_prim::gt.Scalar", keys, FEW_KEYS, dtype="Bool")
        w.a.steps += either(deep, many, few)
    return w.emit("reshape", y, shape=q.shape)


def by_head(w: Writer, x: Value) -> Value:
    return w.emit("transpose", x, shape=(1, x.shape[2], x.shape[1], x.shape[3]), order=(0, 2, 1, 3))


def repeated(w: Writer, x: Value, heads: int) -> Value:
    """Each of fewer heads, as often as makes `heads`."""
    (count, width), y = x.bounds[2:], x
    for copies in range(2, heads // count + 1):
        y = w.emit("concat", y, x, shape=(*w.lead, count, copies * width), axis=3)
    return x if y is x else w.emit("reshape", y, shape=(*w.lead, heads, width))


def full_attention(w: Writer, node: Node, q: Value, k: Value, v: Value, padding: Value) -> Value:
    square, (k, v) = (w.tokens, w.tokens), (repeated(w, x, node.shape[0]) for x in (k, v))
    biases = []
    if node.window:
        biases.append(w.given(name_of("band", window=node.window, dtype=q.dtype), q.dtype, *square))
    for table in node.weights:
        rows = w.given(name_of("distances", reach=table.shape[0] // 2), "LONG", 1, *square)
        shape = (1, node.shape[0], *square)
        biases.append(w.emit("transpose", w.lookup(table, rows), shape=shape, order=(0, 3, 1, 2)))
    q, k, v = (by_head(w, x) for x in (w.number("mul", q, node.value), k, v))
    scores = w.emit("matmul", q, k, shape=(*q.shape[:3], w.tokens), transposed=True)
    for bias in (*biases, w.emit("reshape", padding, shape=(1, 1, 1, w.tokens))):
        scores = w.emit("add", scores, bias)
    shares = w.emit("softmax", scores)
    return by_head(w, w.emit("matmul", shares, v, shape=q.shape))


def attend_to_all(w: Writer, node: Node, q: Value, k: Value, v: Value) -> Value:
    """XNNPACK's products take a third of the time of ExecuTorch's attention kernel."""
    q = by_head(w, w.number("mul", q, node.value))
    scores = w.emit("matmul", q, k, shape=(*q.shape[:3], k.shape[2]), transposed=True)
    return by_head(w, w.emit("matmul", w.emit("softmax", scores), v, shape=q.shape))
