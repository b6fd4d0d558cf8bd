"""The stage that finds where a point loses quality: the KL with one part quantized at a time."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.task import Job
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter import reference

_TOKENS = 128
_BATCH = 4


@torch.inference_mode()
def measure(job: Job[tuple[ModelSpec, int]]) -> dict[str, Any]:
    """One pass over the layers. At each, another copy of the text leaves the float path."""
    spec, context_length = job.params
    exact, rounded = (open_tensors(job.files[name], spec) for name in ("weights", "tensors"))
    ids = np.load(job.files["tokens"]["tokens.npy"])
    tokens = torch.from_numpy(ids[:1, :_TOKENS].astype(np.int64))
    rope = reference.rope_rows(spec, context_length, 0, tokens.shape[1])

    # Row 0 stays float. Row 1 has the quantized embedding, and row 2 + i has layer i quantized.
    paths = torch.cat([reference.embed(weights, tokens) for weights in (exact, rounded)])
    steps = 2 * spec.n_layers
    for i in range(spec.n_layers):
        window = spec.window(i)
        layer = reference.load_layer(rounded, spec, i)
        branch = reference.block(spec, layer, paths[:1], rope, window=window)
        layer = reference.load_layer(exact, spec, i)
        ahead = [reference.block(spec, layer, x, rope, window=window) for x in paths.split(_BATCH)]
        paths = torch.cat([*ahead, branch])
        job.progress((i + 1) ** 2 // spec.n_layers, steps)
    clean, *changed = paths.split(1)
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
