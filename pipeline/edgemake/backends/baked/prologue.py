"""What the CPU does before the delegates: it fills the call up to their static length, and looks
up embeddings, RoPE rows and masks.

The filler rows repeat the last token at its position. They compute what it computes, so they may
be written to the cache over it, and the last row always holds the last token's result.
"""

import numpy as np

from edgemake.backends.baked.graph import mask_name, rotation_tables, windows_of
from edgemake.backends.baked.params import Link
from edgemake.formats.pte.program import Blob
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.spec import Weights
from edgemake.linker.assembly import Assembly, Axis, Value
from edgemake.linker.stage import real_weights
from edgemake.linker.stand_ins import Slots
from edgemake.linker.weights import ModelTensors

_HIDDEN = -30000.0  # far below any score, and finite in fp16


def _embed(
    a: Assembly, params: Link, weights: Weights, tokens: Value
) -> tuple[Value, dict[str, Blob]]:
    spec, slots = params.shards[0].spec, Slots()
    form = weights.layout.get("embedding") if isinstance(weights, QuantizedFile) else None
    x = slots.lookup(a, spec.weights["embedding"], form, params.table_dtype, tokens)
    return a.cast(x, "FLOAT"), real_weights(ModelTensors(spec, weights), "", slots)


def _either(a: Assembly, condition: Value, yes: float, no: float) -> Value:
    choices = (np.array([value], np.float32) for value in (yes, no))
    return a.tensor_of("aten::where.self_out", (condition, *choices), "FLOAT", *condition.shape)


def _masks(a: Assembly, params: Link, start: Value, positions: Value) -> dict[str, Value]:
    """Keys are the cache's slots, then this call's own rows."""
    shard = params.shards[0]
    rows, context = shard.rows, shard.context
    slots, never = np.arange(context), np.array([2 * context])
    written = a.tensor_of("aten::lt.Tensor_out", (slots, start), "BOOL", context)
    old = a.tensor_of("aten::where.self_out", (written, slots, never), "LONG", context)
    new = a.tensor_of("aten::add.out", (np.arange(rows), start, 1), "LONG", rows)
    keys = a.tensor_of("aten::cat.out", ([old, new], 0), "LONG", context + rows)
    queries, shape = a.reshape(positions, 1, 1, rows, 1), (1, 1, rows, context + rows)
    causal = a.tensor_of("aten::le.Tensor_out", (keys, queries), "BOOL", *shape)
    found = {}
    for window in windows_of(shard.spec.parts):
        mask = causal
        if window:
            ends = a.tensor_of("aten::add.out", (keys, np.array([window]), 1), "LONG", *keys.shape)
            near = a.tensor_of("aten::lt.Tensor_out", (queries, ends), "BOOL", *shape)
            mask = a.tensor_of("aten::logical_and.out", (causal, near), "BOOL", *shape)
        found[mask_name(window)] = (
            _either(a, mask, 0, _HIDDEN) if params.delegate.float_mask else mask
        )
    if params.delegate.cache_type is None:
        column = slots.reshape(1, 1, context, 1)
        chosen = a.tensor_of("aten::eq.Tensor_out", (column, new), "BOOL", 1, 1, context, rows)
        found["slots"] = _either(a, chosen, 1, 0)
    return found


def prologue(
    a: Assembly, params: Link, weights: Weights
) -> tuple[dict[str, Value], dict[str, Blob]]:
    """Takes the method's inputs. Gives the graphs' inputs by name, the call's "count" of tokens,
    its rows' "positions", and for a delegate with state "slots": 1 at [slot, the row it gets].
    Also gives the weights for the linker."""
    shard = params.shards[0]
    spec, rows = shard.spec, shard.rows
    given, start = a.input("LONG", 1, Axis("tokens", rows)), a.input("LONG", 1)
    count = a.scalar_of("aten::sym_size.int", given, 1)
    last = a.scalar_of("executorch_prim::sub.Scalar", count, 1)
    order = a.tensor_of("aten::clamp.out", (np.arange(rows), None, last), "LONG", rows)
    tokens = a.tensor_of("aten::index_select.out", (given, 1, order), "LONG", 1, rows)
    positions = a.tensor_of("aten::add.out", (order, start, 1), "LONG", rows)
    embedded, table_data = _embed(a, params, weights, tokens)
    hidden = a.reshape(embedded, 1, 1, rows, spec.dim)
    found = {"count": count, "positions": positions, "hidden_0": hidden}
    for name, table in rotation_tables(spec, shard.context).items():
        # A position past the context fails here, before any cache is written.
        arguments, shape = (table[None, None], 2, positions), (1, 1, rows, table.shape[1])
        found[name] = a.tensor_of("aten::index_select.out", arguments, "FLOAT", *shape)
    return found | _masks(a, params, start, positions), table_data
