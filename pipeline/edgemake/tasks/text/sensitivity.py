"""The stage that finds where a point loses quality: the KL with one part quantized at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from edgemake.engine.step import Job
from edgemake.graph.ops import Part
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter import reference
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Values
from edgemake.quant.orders import open_both

_TOKENS = 128


@torch.inference_mode()
def measure(job: Job[tuple[ModelSpec, int]]) -> dict[str, Any]:
    """One pass over the layers. At each, another copy of the text leaves the float path."""
    spec, context_length = job.params
    exact, rounded = open_both(job.files, spec)
    ids = np.load(job.files["tokens"]["tokens.npy"])
    tokens = torch.from_numpy(ids[:1, :_TOKENS].astype(np.int64))
    head, *blocks, _ = spec.for_context(context_length).parts

    def run(part: Part, weights: Weights, paths: Sequence[Values]) -> list[Values]:
        interpreter = Interpreter(reference.Reader(weights, torch.inf))
        return [values | reference.run_part(part, interpreter, values) for values in paths]

    # Path 0 stays float. Path 1 has the quantized embedding, and path 2 + i has layer i quantized.
    paths = [run(head, weights, [{"tokens": tokens}])[0] for weights in (exact, rounded)]
    steps = 2 * spec.n_layers
    for done, block in enumerate(blocks, 1):
        paths = run(block, exact, paths) + run(block, rounded, paths[:1])
        job.progress(done**2 // spec.n_layers, steps)

    clean, *changed = (values["x"] for values in paths)
    names = ["embedding", *(f"layers.{i}" for i in range(spec.n_layers))]

    def log_probabilities(weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
        return reference.logits(spec, weights, hidden)[0].log_softmax(-1)

    truth = log_probabilities(exact, clean)

    def divergence(weights: Weights, hidden: torch.Tensor) -> float:
        found = log_probabilities(weights, hidden)
        return round(
            max(0.0, F.kl_div(found, truth, reduction="batchmean", log_target=True).item()), 6
        )

    parts = []
    for done, (name, hidden) in enumerate(zip(names, changed, strict=True)):
        parts.append([name, divergence(exact, hidden)])
        job.progress(spec.n_layers + done, steps)
    return {"parts": [*parts, ["classifier", divergence(rounded, clean)]]}
