"""What depends only on a call's positions: RoPE's rows, masks, and where a cache is written.

Parts take these as inputs whose names describe them. The linker puts one part before all others
that makes each, once a call.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from edgemake.graph.ops import PADDED, Node
from edgemake.graph.rope import Rope, rope_tables
from edgemake.linker.assembly import Assembled, Assembly, Axis, Value
from edgemake.linker.weights import literal


def name_of(kind: str, **settings: Any) -> str:
    return json.dumps({"kind": kind, **settings})


def rope_names(node: Node, dtype: str) -> list[str]:
    """cos and sin, each [1, tokens, 1, width]."""
    assert node.rope
    settings = {"rope": asdict(node.rope), "width": node.shape[1], "factor": node.value}
    return [name_of("rope", table=table, dtype=dtype, **settings) for table in (0, 1)]


def stored_width(turned: int, width: int) -> int:
    """Of RoPE's tables. Where it turns the whole head, a row's two halves are equal."""
    return width // 2 if turned == width else width


def is_positional(name: str) -> bool:
    return name.startswith("{")


class _Positions:
    def __init__(self, context: int, chunk: int, embedded: tuple[int, ...]) -> None:
        self.a = a = Assembly()
        tokens = a.input("FLOAT" if embedded else "LONG", 1, Axis("tokens", chunk), *embedded)
        self._start = a.input("LONG", 1)
        self._count = a.scalar_of("aten::sym_size.int", tokens, 1)
        self._tokens, self._context = Axis("tokens", chunk, self._count), context
        self._positions = self._binary("add", self._range(self._tokens), self._start, self._tokens)

    def _range(self, axis: Axis) -> Value:
        return self.a.tensor_of("aten::arange.start_out", (0, axis.size, 1), "LONG", axis)

    def _binary(self, op: str, x: Value, y: Value | int, *shape: Any) -> Value:
        other = np.array([y]) if isinstance(y, int) else y
        if op in ("add", "sub"):
            return self.a.tensor_of(f"aten::{op}.out", (x, other, 1), "LONG", *shape)
        dtype = "LONG" if op == "remainder" else "BOOL"
        return self.a.tensor_of(f"aten::{op}.Tensor_out", (x, other), dtype, *shape)

    def rope(
        self, table: int, dtype: str, rope: dict[str, Any], width: int, factor: float
    ) -> Value:
        """A position past the context fails here, before any state is written."""
        tables = rope_tables(Rope(**rope), width, np.arange(self._context), factor)
        rows = self.a.reshape(self._positions, 1, self._tokens, 1)
        stored = stored_width(rope["dim"], width)
        arguments = (literal(tables[table][:, :stored], dtype), rows, -1, False, False)
        found = self.a.tensor_of("aten::embedding.out", arguments, dtype, *rows.shape, stored)
        if stored == width:
            return found
        return self.a.tensor_of("aten::cat.out", ([found, found], 3), dtype, *rows.shape, width)

    def slots(self, rows: int, batch: int) -> Value:
        """Where each token lies in a cache of `rows`: [tokens], or [batch, tokens]."""
        slots = self._positions
        if rows < self._context:
            slots = self._binary("remainder", slots, rows, self._tokens)
        row = self.a.reshape(slots, *[1] * bool(batch), self._tokens)
        if batch <= 1:
            return row
        return self.a.tensor_of("aten::cat.out", ([row] * batch, 0), "LONG", batch, self._tokens)

    def filled(self, rows: int) -> Value:
        """[1]: how many of a cache's `rows` this text has written, this call included."""
        end = self.a.tensor_of("aten::add.Scalar_out", (self._start, self._count, 1), "LONG", 1)
        return self.a.tensor_of("aten::clamp.out", (end, None, rows), "LONG", 1)

    def distances(self, reach: int) -> Value:
        """[1, tokens, tokens]: at [0, i, j], j - i kept within `reach` of 0, plus `reach`."""
        a, shape = self.a, (1, self._tokens, self._tokens)
        ahead = self._binary(
            "sub", self._positions, a.reshape(self._positions, *shape[:2], 1), *shape
        )
        near = a.tensor_of("aten::clamp.out", (ahead, -reach, reach), "LONG", *shape)
        return self._binary("add", near, reach, *shape)

    def band(self, window: int, dtype: str) -> Value:
        """[tokens, tokens], to be added to the scores: it hides what is `window` or more away."""
        table = np.pad(
            np.zeros((2 * window - 1, 1), np.float32), ((1, 1), (0, 0)), constant_values=PADDED
        )
        rows = self.distances(window)
        arguments = (literal(table, dtype), rows, -1, False, False)
        found = self.a.tensor_of("aten::embedding.out", arguments, dtype, *rows.shape, 1)
        return self.a.reshape(found, *rows.shape[1:])

    def mask(self, rows: int, window: int | None, repeats: int, dtype: str) -> Value:
        """[tokens * repeats, filled rows], to be added to the scores."""
        a, tokens = self.a, self._tokens
        keys = Axis("keys", rows, a.scalar_of("aten::_local_scalar_dense", self.filled(rows)))
        # A slot holds the latest position that falls on it.
        last = a.tensor_of(
            "aten::slice_copy.Tensor_out", (self._positions, 0, -1, None, 1), "LONG", 1
        )
        age = self._binary(
            "remainder", self._binary("sub", last, self._range(keys), keys), rows, keys
        )
        held = self._binary("sub", last, age, keys)
        size = a.scalar_of("executorch_prim::mul.Scalar", self._count, repeats)
        queries = Axis("queries", tokens.bound * repeats, size)
        column = a.reshape(self._positions, tokens, 1)
        repeated = a.tensor_of("aten::cat.out", ([column] * repeats, 1), "LONG", tokens, repeats)
        at = a.reshape(repeated, queries, 1)
        seen = self._binary("le", held, at, queries, keys)
        if window:
            near = self._binary("lt", at, self._binary("add", held, window, keys), queries, keys)
            seen = a.tensor_of("aten::logical_and.out", (seen, near), "BOOL", queries, keys)
        choices = (literal(np.array([value], np.float32), dtype) for value in (0, PADDED))
        return a.tensor_of("aten::where.self_out", (seen, *choices), dtype, queries, keys)


def positions_part(
    names: Iterable[str], context: int, chunk: int, embedded: tuple[int, ...] = ()
) -> Assembled:
    """Takes tokens, or their embeddings of that shape, and input_pos. Gives what `names` say."""
    maker = _Positions(context, chunk, embedded)
    wanted = [json.loads(name) for name in names]
    return maker.a.program([getattr(maker, each.pop("kind"))(**each) for each in wanted])
