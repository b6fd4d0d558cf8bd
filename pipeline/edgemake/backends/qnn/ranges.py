"""The stage that finds each activation's range, from which its 16-bit scale follows."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.backends.baked.arithmetic import compute
from edgemake.backends.baked.graph import (
    Graph,
    Node,
    blocks_graph,
    classifier_graph,
    mask_name,
    rotation_tables,
    windows_of,
)
from edgemake.backends.qnn.settings import Calibrate
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem
from edgemake.graph.spec import Floats, Weights

FILE_NAME = "ranges.json"
_SOFTMAX_DEPTH = 16.0  # a score this far below its row's best has no weight in 16 bits
_OPENERS = 256
_MOVES = ("reshape", "transpose", "slice", "past")

Ranges = dict[str, tuple[float, float]]


def origin(node: Node) -> Node:
    """The node that computed these values, which others may since have moved about."""
    while node.op in _MOVES or (node.op == "concat" and node.arguments[0].op == "past"):
        node = node.arguments[-1]
    return node


def _observe(
    graph: Graph, weights: Mapping[str, Floats], inputs: Mapping[str, NDArray[Any]], seen: Ranges
) -> Floats:
    values: dict[Node, NDArray[Any]] = {}
    last_use = {argument: node for node in graph.nodes for argument in node.arguments}
    found: Ranges = {}
    for node in graph.nodes:
        arguments = [values[argument] for argument in node.arguments]
        given = node.op == "input"
        value = inputs[node.name] if given else compute(node, arguments, weights.get(node.weight))
        values[node] = value
        if origin(node) is node:
            found[node.name] = float(value.min()), float(value.max())
        if node.op == "softmax":  # scores that are hidden, or far below the best, may saturate
            best = np.where(arguments[1], arguments[0], -np.inf).max(-1)
            scores = origin(node.arguments[0]).name
            found[scores] = float(best.min()) - _SOFTMAX_DEPTH, float(best.max())
        for argument in set(node.arguments):
            if last_use[argument] is node:
                del values[argument]
    for name, (low, high) in found.items():
        if not np.isfinite(high - low):
            fix = "check the checkpoint and its params with backend=xnnpack quant=none"
            raise InputError(Problem(f"the activation {name} overflows in calibration", fix))
        old = seen.get(name, (0.0, 0.0))
        seen[name] = min(low, old[0]), max(high, old[1])
    return values[graph.nodes[-1]]


def _samples(params: Calibrate, tokens: NDArray[np.int64]) -> Iterator[tuple[NDArray[Any], ...]]:
    """Tokens, their positions, and how far back each key is (negative if it is not seen)."""
    windows = tokens[:, : params.context_length]
    steps = np.arange(windows.shape[1])
    # RoPE moves values between channels as positions grow, so the windows spread over the context.
    starts = np.linspace(0, params.context_length - len(steps), len(windows)).astype(np.int64)
    for window, start in zip(windows, starts, strict=True):
        yield window, start + steps, steps[:, None] - steps
    # A text's first token has by far the largest activations, and any token may come first.
    known, counts = np.unique(tokens, return_counts=True)
    openers = known[np.argsort(-counts, kind="stable")[:_OPENERS]]
    yield openers, np.zeros_like(openers), np.eye(len(openers), dtype=np.int64) - 1


def _read(weights: Weights, graph: Graph) -> dict[str, Floats]:
    return {node.weight: weights.read(node.weight) for node in graph.nodes if node.weight}


def run(job: Job[Calibrate]) -> dict[str, Any]:
    """Holds one layer's weights, and the hidden states of the whole calibration text."""
    spec = job.params.spec
    weights = open_tensors(job.files["tensors"], spec)
    tokens = np.load(job.files["calibration"]["tokens.npy"])
    tables = rotation_tables(spec, job.params.context_length)
    samples = list(_samples(job.params, tokens))
    rows = {t: weights.read("embedding", slice(t, t + 1))[0] for t in np.unique(tokens).tolist()}
    hidden = [np.stack([rows[t] for t in ids.tolist()])[None, None] for ids, _, _ in samples]
    seen: Ranges = {}
    for index in range(spec.n_layers):
        layers = range(index, index + 1)
        layer = _read(weights, blocks_graph(spec, layers, 1, 0))
        for at, (ids, positions, back) in enumerate(samples):
            inputs: dict[str, NDArray[Any]] = {f"hidden_{index}": hidden[at]}
            inputs |= {name: table[positions][None, None] for name, table in tables.items()}
            for window in windows_of(spec.blocks[index : index + 1]):
                inputs[mask_name(window)] = (back >= 0) & (back < (window or len(ids)))
            hidden[at] = _observe(blocks_graph(spec, layers, len(ids), 0), layer, inputs, seen)
        job.progress(index + 1, spec.n_layers + 1)
    tail = _read(weights, classifier_graph(spec, 1))
    for states in hidden:
        _observe(classifier_graph(spec, states.shape[2]), tail, {"final": states}, seen)
    (job.out / FILE_NAME).write_text(json.dumps({"format": 1, "ranges": seen}))
    return {"tokens": sum(len(ids) for ids, _, _ in samples)}
