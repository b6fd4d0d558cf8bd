"""The operations that the CPU backends have, each as primitives and kernel calls.

Decoding pays for every call and node, so these are written for the fewest.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from edgemake.backends.cpu.attention import (
    attend_to_all,
    attention,
    by_head,
    cache,
    full_attention,
    repeated,
    shared_cache,
    swap,
)
from edgemake.backends.cpu.primitives import Matrix
from edgemake.backends.cpu.writer import Writer
from edgemake.graph import mel
from edgemake.graph.ops import PADDED, Node
from edgemake.linker import positions
from edgemake.linker.assembly import Axis, Value
from edgemake.linker.weights import literal


def _primitive(op: str) -> Callable[..., Value]:
    return lambda w, node, *inputs: w.emit(op, *inputs)


def _mean(w: Writer, x: Value, plus: float | None = None) -> Value:
    """XNNPACK has no mean over one axis, so it is a product with one output."""
    return w.by_literal(x, np.full((1, x.bounds[-1]), 1 / x.bounds[-1], np.float32), plus)


def lookup(w: Writer, node: Node, ids: Value) -> Value:
    return w.lookup(node.weights[0], ids)


def linear(w: Writer, node: Node, x: Value) -> Value:
    (name, shape), slots = (node.weights[0].name, node.weights[0].shape), w.shared.slots
    form, dtype, scale = w.shared.forms.get(name), w.settings.dtype, None
    if form:
        packed = (shape[0], shape[1] * form.bits // 8)
        values = Value("CHAR", shape, slots.blob(f"{name}:q", packed, "bytes"))
        scale = slots.floats(f"{name}:scale", (shape[0], form.groups(shape[1])), form.scale_dtype)
    elif w.settings.xnnpack:
        values = w.weight(node)
    else:
        values = Value(x.dtype, shape[::-1], slots.blob(name, shape, f"{dtype} transposed"))
    bias = [slots.floats(b.name, b.shape, "fp32" if form else dtype) for b in node.weights[1:]]
    return w.product(x, Matrix(values, next(iter(bias), None), scale, form), shape[0])


def norm(w: Writer, node: Node, x: Value) -> Value:
    wide = w.cast(x, "FLOAT")  # squares overflow fp16
    root = w.emit("rsqrt", _mean(w, w.emit("square", wide), node.value))
    normed = w.cast(w.emit("mul", wide, root), x.dtype)
    return w.emit("mul", normed, w.weight(node)) if node.weights else normed


def add_positions(w: Writer, node: Node, x: Value) -> Value:
    name = positions.name_of("slots", rows=w.settings.context, batch=1)
    return w.emit("add", x, lookup(w, node, w.given(name, "LONG", *w.lead)))


def rope(w: Writer, node: Node, x: Value) -> Value:
    assert node.rope
    width, half = node.shape[1], node.rope.dim // 2
    names = positions.rope_names(node, x.dtype)
    cos, sin = (w.given(name, x.dtype, *w.lead, 1, width) for name in names)
    swap = np.zeros((width, width), np.float32)  # (a, b) -> (-b, a), in one node
    swap[:half, half : 2 * half], swap[half : 2 * half, :half] = -np.eye(half), np.eye(half)
    kept = w.emit("mul", x, cos)
    return w.emit("add", kept, w.emit("mul", w.by_literal(x, swap), sin))


def reshape(w: Writer, node: Node, x: Value) -> Value:
    return w.emit("reshape", x, shape=(*w.lead, *node.shape))


def _slice(w: Writer, node: Node, x: Value) -> Value:
    axis = len(w.lead) + node.axis
    return w.emit("slice", x, shape=(*w.lead, *node.shape), axis=axis, start=node.start)


def conv(w: Writer, node: Node, x: Value) -> Value:
    """Each tap reads the tail and the new tokens from another row on."""
    name, (channels, _, taps) = node.weights[0].name, node.weights[0].shape
    shifted = [x]
    if taps > 1:
        tail = w.state(x.dtype, 1, taps - 1, channels, clear=True)
        length = Axis("tail and tokens", taps - 1 + w.tokens.bound)
        padded = w.a.tensor_of("aten::cat.out", ([tail, x], 1), x.dtype, 1, length, channels)
        w.a.kernel("aten::slice_copy.Tensor_out", padded, 1, 1 - taps, None, 1, tail, tail)
        shifted[:0] = [w.view(padded, *x.shape, offset=i * channels) for i in range(taps - 1)]
    total = w.weight(node, 1) if node.weights[1:] else None
    for tap, rows in enumerate(shifted):
        factors = w.shared.slots.floats(f"{name}@{tap}", (channels,), w.settings.dtype)
        term = w.emit("mul", rows, factors)
        total = w.emit("add", term, total) if total else term
    assert total
    return total


def delta_rule(
    w: Writer, node: Node, q: Value, k: Value, v: Value, log_decay: Value, rate: Value
) -> Value:
    heads, width = node.shape

    q, k, wide_v, log_decay, rate = (w.cast(x, "FLOAT") for x in (q, k, v, log_decay, rate))
    inputs = [repeated(w, q, heads), repeated(w, k, heads), wide_v, w.emit("exp", log_decay), rate]
    inputs = [swap(w, x) for x in inputs]
    state = w.state("FLOAT", 1, heads, k.bounds[3], width, clear=True)
    results = [Value("FLOAT", inputs[2].shape), Value("FLOAT", state.shape)]
    w.a.kernel("llama::gated_delta_rule.out", *inputs, state, *results, results)
    w.a.kernel("aten::view_copy.out", results[1], state.extents, state, state)
    return w.cast(swap(w, results[0]), v.dtype)


# A whole text in one call. After pooling, values are [1, width].


def padding(w: Writer, node: Node, mask: Value) -> Value:
    kept = w.a.reshape(w.a.cast(mask, w.shared.dtype), *w.lead, 1)
    return w.number("mul", w.number("sub", kept, 1), -PADDED)


def mean_of_tokens(w: Writer, node: Node, x: Value, mask: Value) -> Value:
    """The softmax of the padding alone gives each real token an equal share."""
    shares = w.emit("softmax", w.emit("reshape", padding(w, node, mask), shape=(1, 1, 1, w.tokens)))
    rows = w.emit("reshape", x, shape=(1, *x.shape))
    mean = w.emit("matmul", shares, rows, shape=(1, 1, 1, *node.shape))
    w.lead = (1,)
    return reshape(w, node, mean)


def _pooled(w: Writer, node: Node, operator: str, x: Value, *arguments: object) -> Value:
    w.lead = (1,)
    return w.a.tensor_of(operator, (x, *arguments), x.dtype, 1, *node.shape)


def max_of_tokens(w: Writer, node: Node, x: Value, mask: Value) -> Value:
    real = w.emit("add", x, padding(w, node, mask))
    return _pooled(w, node, "aten::amax.out", real, (1,), False)


def first_token(w: Writer, node: Node, x: Value, mask: Value) -> Value:
    return _pooled(w, node, "aten::select_copy.int_out", x, 1, 0)


def last_token(w: Writer, node: Node, x: Value, mask: Value) -> Value:
    a = w.a
    count = a.tensor_of("aten::sum.IntList_out", (mask, (1,), False, None), "LONG", 1)
    last = a.scalar_of(
        "executorch_prim::sub.Scalar", a.scalar_of("aten::_local_scalar_dense", count), 1
    )
    return _pooled(w, node, "aten::select_copy.int_out", x, 1, last)


# A clip or a picture, whose number of rows is the same in every call.


def samples(w: Writer, node: Node, name: str) -> Value:
    return w.shared.input(name, "FLOAT", Axis("samples", *node.sizes))


def _concat(w: Writer, pieces: list[Value], axis: int) -> Value:
    def join(a: Value, b: Value) -> Value:
        shape = a.bounds
        shape[axis] += b.bounds[axis]
        return w.emit("concat", a, b, shape=shape, axis=axis)

    return reduce(join, pieces)


def _beside_next(w: Writer, x: Value, count: int) -> Value:
    """Each row that has `count` - 1 rows after it, with those."""
    shape = (1, x.bounds[1] - count + 1, x.bounds[2])
    shifted = [w.emit("slice", x, shape=shape, axis=1, start=at) for at in range(count)]
    return _concat(w, shifted, 2)


def _unless_steady(w: Writer, x: Value, swing: float, samples: Value, hop: int) -> Value:
    """Zeros in place of the mel powers `x`, if the clip is long enough and swings by less."""
    (_, frames, bins), a, each = x.bounds, w.a, (1, mel.BANDS)
    bands = w.by_literal(x, mel.bands(bins))
    bands = a.reshape(bands, frames // mel.BLOCK, mel.BLOCK, mel.BANDS)

    def of(operator: str, *arguments: Any, shape: tuple[int, ...] = each) -> Value:
        dtype = "BOOL" if operator.startswith(("gt", "lt", "any", "logical")) else "FLOAT"
        return a.tensor_of(f"aten::{operator}", arguments, dtype, *shape)

    blocks = of("sum.IntList_out", bands, (1,), False, None, shape=(bands.bounds[0], mel.BANDS))
    count, block = of("full.out", each, samples), hop * mel.BLOCK
    peak = of("mul.out", of("amax.out", blocks, (0,), True), count)
    limit = of("mul.Scalar_out", of("sum.IntList_out", blocks, (0,), True, None), swing * block)
    is_short = of("lt.Scalar_out", count, mel.LEAST_BLOCKS * block)
    is_kept = of("logical_or.out", of("gt.Tensor_out", peak, limit), is_short)
    return of("mul.out", x, of("any.out", is_kept, 1, True, shape=(1, 1)), shape=tuple(x.bounds))


def log_mel(w: Writer, node: Node, samples: Value) -> Value:
    """The Fourier transform is a product, which XNNPACK runs on every core."""
    (rate, size, hop, bins), (frames,), a = node.sizes, node.shape, w.a
    length, hops = frames * hop, -(-size // hop)
    given = w.shared.integer("aten::sym_size.int", samples, 0)
    missing = w.shared.integer("executorch_prim::sub.Scalar", length, given)
    x = a.tensor_of("aten::constant_pad_nd.out", (samples, (0, missing), 0.0), "FLOAT", length)
    edges = size // 2, (hops - 1) * hop - size // 2
    arguments = (a.reshape(x, 1, length), edges)
    x = a.tensor_of("aten::reflection_pad1d.out", arguments, "FLOAT", 1, length + sum(edges))
    x = _beside_next(w, w.emit("reshape", x, shape=(1, frames + hops - 1, hop)), hops)
    waves = np.fft.rfft(np.diag(mel.hann(size).astype(np.float64))).T
    waves = np.pad(np.concatenate([waves.real, waves.imag]), ((0, 0), (0, hops * hop - size)))
    x = w.emit("square", w.by_literal(x, waves.astype(np.float32)))
    x = w.by_literal(x, np.tile(mel.mel_filters(rate, size, bins), 2))
    x = _unless_steady(w, x, node.value, given, hop) if node.value else x
    x = w.emit("transpose", x, shape=(1, bins, frames), order=(0, 2, 1))
    loudest = a.tensor_of("aten::amax.out", (x, (0, 1, 2), True), "FLOAT", 1, 1, 1)
    least = a.tensor_of("aten::mul.Scalar_out", (loudest, 10**-mel.DECADES), "FLOAT", 1, 1, 1)
    least = a.tensor_of("aten::clamp.out", (least, mel.QUIETEST, None), "FLOAT", 1, 1, 1)
    x = w.emit("log", a.tensor_of("aten::maximum.out", (x, least), "FLOAT", *x.shape))
    return w.number("add", w.number("mul", x, 1 / (4 * math.log(10))), 1)


def _as_rows(w: Writer, node: Node, x: Value) -> Value:
    w.lead = (1, math.prod(x.bounds) // math.prod(node.shape))
    return reshape(w, node, x)


def rearrange(w: Writer, node: Node, x: Value) -> Value:
    x = w.emit("reshape", x, shape=node.sizes)
    shape = [node.sizes[axis] for axis in node.order]
    return _as_rows(w, node, w.emit("transpose", x, shape=shape, order=node.order))


def neighbours(w: Writer, node: Node, x: Value) -> Value:
    (taps, stride), (_, rows, width) = node.sizes, x.bounds
    zeros = literal(np.zeros((1, taps // 2, width), np.float32), x.dtype)
    x = _beside_next(w, _concat(w, [zeros, x, zeros], 1), taps)
    w.lead = (1, rows // stride)
    if stride == 1:
        return x
    x = w.emit("reshape", x, shape=(*w.lead, stride * taps * width))
    return w.emit("slice", x, shape=(*w.lead, *node.shape), axis=2, start=0)


def keep(w: Writer, node: Node, x: Value) -> Value:
    x.state = True
    return x


def position_bias(w: Writer, node: Node, x: Value) -> Value:
    """Of a call of one token."""
    arguments = (w.shared.input("input_pos", "LONG", 1), None, node.weights[0].shape[0] - 1)
    row = w.a.tensor_of("aten::clamp.out", arguments, "LONG", 1)
    return w.emit("add", x, lookup(w, node, row))


_NAMED: tuple[Callable[..., Any], ...] = (
    *(lookup, linear, norm, reshape, add_positions, position_bias, rope, conv, delta_rule),
    *(cache, shared_cache, attention, full_attention, attend_to_all),
    *(padding, mean_of_tokens, max_of_tokens, first_token, last_token),
    *(samples, log_mel, rearrange, neighbours, keep),
)
# Only the newest runtime has a node for the tanh form of gelu, so that is decomposed.
LOWERINGS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _NAMED},
    **{op: _primitive(op) for op in ("add", "abs", "log", "square", "sigmoid", "tanh")},
    "softmax": _primitive("softmax"),
    "subtract": _primitive("sub"),
    "multiply": _primitive("mul"),
    "exact_gelu": _primitive("gelu"),
    "slice": _slice,
    "concat": lambda w, node, x, y: w.emit(
        "concat", x, y, shape=(*w.lead, *node.shape), axis=len(x.shape) - 1
    ),
    "mean": lambda w, node, x: _mean(w, x),
    "scale": lambda w, node, x: w.number("mul", x, node.value),
    "shift": lambda w, node, x: w.number("add", x, node.value),
    "gain": lambda w, node, x: w.emit("mul", x, w.weight(node)),
    "bias": lambda w, node, x: w.emit("add", x, w.weight(node)),
    "as_float32": lambda w, node, x: w.cast(x, "FLOAT"),
    "heads_as_rows": lambda w, node, x: by_head(w, x),
}
NATIVE = (*LOWERINGS, "capped_attention", "relative_attention", "fixed_rows")
