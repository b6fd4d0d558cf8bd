"""The link stage: the CPU's parts, and between them one delegate call for each compiled shard.

The CPU fills a call up to the delegates' static length, and makes their RoPE rows and masks. The
filler rows repeat the last token at its position. They compute what it computes, so they may be
written to the cache over it, and the last row always holds the last token's result.
"""

from collections import Counter
from functools import partial, reduce
from typing import Any

import numpy as np

from edgemake.backends.baked import BLOB, Link
from edgemake.backends.delegation import link_result
from edgemake.engine.step import Job
from edgemake.formats.pte.program import Blob
from edgemake.graph.ops import INPUTS, PADDED, Node, Part
from edgemake.graph.static import caches, rope_table
from edgemake.linker.assembly import Assembly, Axis, Delegate, Value, zeroed_state
from edgemake.linker.link import Instance
from edgemake.linker.stage import link_model


class Prologue:
    """Makes the shards' inputs. Its own are input_pos and what the parts before them give."""

    def __init__(self, params: Link) -> None:
        self.a, self.names, self._params = Assembly(), ["input_pos"], params
        self.values: dict[str, Value] = {}  # by a part's name for each, or else a node's
        self._given: dict[str, Value] = {}
        a, first, self._start = self.a, params.shards[0].static(), self.a.input("LONG", 1)
        self._rows, self._past = rows, _ = params.shards[0].rows, params.shards[0].past
        x = self._take(first.inputs[0], first.graph.nodes[0].shape[3])
        self.count = a.scalar_of("aten::sym_size.int", x, 1)
        last = a.scalar_of("executorch_prim::sub.Scalar", self.count, 1)
        self._order = a.tensor_of("aten::clamp.out", (np.arange(rows), None, last), "LONG", rows)
        self.positions = self._from_start(self._order)

    def _from_start(self, steps: Any) -> Value:
        return self.a.tensor_of("aten::add.out", (steps, self._start, 1), "LONG", self._rows)

    def _take(self, name: str, width: int) -> Value:
        if name not in self._given:
            self.names.append(name)
            self._given[name] = self.a.input("FLOAT", 1, Axis("tokens", self._rows), width)
        return self._given[name]

    def _filled(self, name: str, width: int) -> Value:
        arguments = (self._take(name, width), 1, self._order)
        return self.a.tensor_of("aten::index_select.out", arguments, "FLOAT", 1, self._rows, width)

    def _test(self, operator: str, x: Any, y: Any) -> Value:
        shape = np.broadcast_shapes(x.shape, y.shape)
        return self.a.tensor_of(f"aten::{operator}", (x, y), "BOOL", *shape)

    def _either(self, condition: Value, yes: float, no: float) -> Value:
        arguments = (condition, *np.array([[yes], [no]], np.float32))
        return self.a.tensor_of("aten::where.self_out", arguments, "FLOAT", *condition.shape)

    def _mask(self, node: Node, source: str) -> Value:
        """Keys are the cache's slots, then this call's own rows."""
        a, rows, past = self.a, self._rows, self._past
        keys = self._from_start(np.arange(rows))
        queries = a.reshape(self.positions, 1, 1, rows, 1)
        if past:
            slots, never = np.arange(past), np.array([2 * past])
            written = self._test("lt.Tensor_out", slots, self._start)
            old = a.tensor_of("aten::where.self_out", (written, slots, never), "LONG", past)
            keys = a.tensor_of("aten::cat.out", ([old, keys], 0), "LONG", past + rows)
        if source:
            padding = a.reshape(self._filled(source, 1), 1, 1, 1, rows)
            real = self._test("eq.Tensor_out", padding, np.zeros(1, np.float32))
            tests = [real, self._test("eq.Tensor_out", keys, self.positions)]
        else:
            tests = [self._test("le.Tensor_out", keys, queries)]
        for x, y in [(queries, keys), (keys, queries)][: 1 + bool(source)] if node.window else ():
            end = a.tensor_of("aten::add.out", (y, np.array([node.window]), 1), "LONG", *y.shape)
            tests.append(self._test("lt.Tensor_out", x, end))
        mask = reduce(partial(self._test, "logical_and.out"), tests)
        return self._either(mask, 0, PADDED) if self._params.delegate.float_mask else mask

    def _make(self, node: Node, source: str) -> Value:
        if node.op == "input":
            return self.a.reshape(self._filled(source, node.shape[3]), *node.shape)
        if node.op != "rope_rows":
            return self._mask(node, source)
        # A position past the context fails here, before any cache is written.
        arguments = (rope_table(node, self._params.context)[None, None], 2, self.positions)
        return self.a.tensor_of("aten::index_select.out", arguments, "FLOAT", *node.shape)

    def inputs(self, part: Part) -> dict[str, Value]:
        """By the nodes' names. A delegate with state gets "slots": 1 at [slot, the row it gets]."""
        found = {}
        for index, source in zip(part.graph.of(*INPUTS), part.inputs, strict=True):
            node = part.graph.nodes[index]
            if (key := source if node.op == "input" else node.name) not in self.values:
                self.values[key] = self._make(node, source)
            found[node.name] = self.values[key]
        if caches(part.graph) and not self._params.delegate.cache_type:
            column = np.arange(self._past).reshape(1, 1, -1, 1)
            chosen = self._test("eq.Tensor_out", column, self._from_start(np.arange(self._rows)))
            found["slots"] = self._either(chosen, 1, 0)
        return found


def _call(job: Job[Link], index: int, part: Part, prologue: Prologue) -> None:
    a, delegate, inputs = prologue.a, job.params.delegate, prologue.inputs(part)
    kept = caches(part.graph) if delegate.cache_type else []
    states = [zeroed_state(str(delegate.cache_type), *shape) for _, shape, _ in kept]
    rows = [Value(str(delegate.cache_type), shape) for *_, shape in kept]
    result = Value("FLOAT", part.graph.nodes[part.graph.outputs[-1]].shape)
    path, compiled = job.files[f"shard{index}"][BLOB], job.results[f"shard{index}"]
    settings = {key: bytes.fromhex(value) for key, value in sorted(compiled["settings"].items())}
    settings |= {key: value.encode() for key, value in delegate.requests.items()}
    blob = Blob.in_file(path, 0, path.stat().st_size)
    a.steps.append(
        Delegate(delegate.id, blob, settings, [*inputs.values(), *states, *rows, result])
    )
    for (node, *_), state, new in zip(kept, states, rows, strict=True):
        places = [*[None] * node.axis, prologue.positions]
        a.kernel("aten::index_put_", state, places, new, False, state)
    prologue.values[part.outputs[-1]] = result


def run(job: Job[Link]) -> dict[str, Any]:
    params, prologue = job.params, Prologue(job.params)
    a, values, parts = prologue.a, prologue.values, [shard.static() for shard in params.shards]
    for index, (shard, part) in enumerate(zip(params.shards, parts, strict=True)):
        if shard.rows < (rows := params.chunk):
            x, shape = values[part.inputs[0]], part.graph.nodes[0].shape
            last = a.tensor_of("aten::slice_copy.Tensor_out", (x, 2, -1, rows, 1), "FLOAT", *shape)
            values[part.inputs[0]] = last
        _call(job, index, part, prologue)
    *_, width = (result := values[name := parts[-1].outputs[-1]]).shape
    if params.last_only:
        result = a.reshape(result, 1, width)
    else:
        real = (a.reshape(result, 1, rows, width), 1, 0, prologue.count, 1)
        tokens = Axis("tokens", rows)
        result = a.tensor_of("aten::slice_copy.Tensor_out", real, "FLOAT", 1, tokens, width)
    linked = link_model(job, rest=Instance(a.program([result]), tuple(prologue.names), (name,)))
    nodes = (node for part in parts for node in part.graph.nodes if node.inputs)
    delegated = Counter(node.op.removeprefix("masked_") for node in nodes)
    compiled, requests = job.results["shard0"], params.delegate.requests
    runtime = linked["runtime"] | compiled["runtime"]
    runtime |= {"requested": requests} if requests else {}
    return link_result(job.out / "model.pte", runtime, delegated, *compiled["verified"])
