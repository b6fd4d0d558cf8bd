"""The stage that finds each activation's range, from which its 16-bit scale follows."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.backends.baked import Shard
from edgemake.backends.qnn.encodings import RANGES, Ranges, origin
from edgemake.backends.support import on_device
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import refuse
from edgemake.graph.ops import INPUTS, Node, Part
from edgemake.graph.spec import ModelSpec
from edgemake.graph.static import rope_table
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Reader, Values, inputs_of, run_part

_SOFTMAX_DEPTH = 16.0  # a score this far below its row's best has no weight in 16 bits
_OPENERS = 256


def _given(node: Node, source: str, values: Values, start: int) -> Tensor:
    """An input of the static form, whose rows are all the tokens of all the texts."""
    if node.op == "input":
        return values[source].reshape(1, 1, *node.shape)
    count, length = values["tokens"].shape
    texts = torch.arange(count).repeat_interleave(length)
    places = torch.arange(length).repeat(count)
    if node.op == "rope_rows":
        return torch.from_numpy(rope_table(node, start + length))[start + places]
    back = places[:, None] - places
    seen = (texts[:, None] == texts) & (back.abs() < (node.window or length))
    return seen & (back >= 0) if node.op == "causal_mask" else seen


def _observe(part: Part, interpreter: Interpreter, values: Values, start: int) -> Ranges:
    """Moves `values` past the part."""
    graph, found = part.graph, Ranges()

    def note(node: Node, value: Tensor) -> Tensor:
        found[node.name] = float(value.min()), float(value.max())
        return value

    def compute(node: Node, *arguments: Tensor) -> Tensor:
        if node.op == "masked_softmax":  # hidden scores, and those far below the best, may saturate
            best = arguments[0].masked_fill(~arguments[1], -torch.inf).amax(-1)
            note(
                origin(graph, graph.nodes[node.inputs[0]]), torch.cat([best, best - _SOFTMAX_DEPTH])
            )
        return note(node, interpreter(node, *arguments))

    inputs = zip((graph.nodes[index] for index in graph.of(*INPUTS)), part.inputs, strict=True)
    given = [note(node, _given(node, source, values, start)) for node, source in inputs]
    (values[part.outputs[0]],) = graph.walk(compute, given)
    return found


def _samples(spec: ModelSpec, context: int, tokens: Tensor) -> Iterator[tuple[Values, int]]:
    """Texts of one length, and the position of their first tokens."""
    windows = tokens[:, :context]
    # RoPE moves values between channels as positions grow, so the windows spread over the context.
    last = (context - windows.shape[1]) * ("input_pos" in spec.inputs)
    for window, start in zip(windows, np.linspace(0, last, len(windows)), strict=True):
        yield inputs_of(spec, window[None]), int(start)
    # A text's first token has by far the largest activations, and any token may come first.
    known, counts = tokens.unique(return_counts=True)
    yield inputs_of(spec, known[counts.argsort(descending=True, stable=True)[:_OPENERS], None]), 0


@torch.no_grad()
def run(job: Job[tuple[ModelSpec, int]]) -> dict[str, Any]:
    """Holds one layer's weights, and the hidden states of the whole calibration text."""
    (spec, context), seen = job.params, Ranges()
    weights, places = open_tensors(job.files["tensors"], spec), on_device(spec)
    tokens = torch.from_numpy(np.load(job.files["calibration"]["tokens.npy"]))
    samples = list(_samples(spec, context, tokens))
    for index, part in enumerate(spec.parts[: places.stop]):
        interpreter = Interpreter(Reader(weights, torch.inf))
        for values, start in samples:
            if index not in places:
                values |= run_part(part, replace(interpreter, start=start), values)
                continue
            static = Shard(spec, index, index + 1, values["tokens"].numel()).static()
            for name, (low, high) in _observe(static, interpreter, values, start).items():
                if not math.isfinite(high - low):
                    fix = "check the checkpoint and its params with backend=xnnpack quant=none"
                    message = f"the activation {name} overflows in calibration"
                    raise refuse(message, fix)
                old = seen.get(name, (0.0, 0.0))
                seen[name] = min(low, old[0]), max(high, old[1])
            values.pop("logits", None)
        job.progress(index + 1, places.stop)
    (job.out / RANGES).write_text(json.dumps({"format": 1, "ranges": seen}))
    return {"tokens": sum(values["tokens"].numel() for values, _ in samples)}
