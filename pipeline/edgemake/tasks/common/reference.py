"""The stage that computes feeds in PyTorch, one part at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.interpreter.operations import Interpreter, Linear, plain_linear
from edgemake.interpreter.reference import Reader, int8_linear, run_part
from edgemake.tasks.common.codec import Feed
from edgemake.tasks.common.inputs import read_feeds

_TOGETHER = 128  # feeds that share one reading of the weights


def _outputs(spec: ModelSpec, weights: Weights, feeds: Sequence[Feed], linear: Linear) -> Floats:
    texts = [{name: torch.tensor([row]) for name, row in feed.inputs.items()} for feed in feeds]
    for part in spec.parts:
        interpreter = Interpreter(Reader(weights, torch.inf), product=linear)
        for values in texts:
            values |= run_part(part, interpreter, values)
    (name,) = spec.parts[-1].outputs
    return np.concatenate([values[name][0].numpy() for values in texts])


@torch.no_grad()
def compute(job: Job[tuple[ModelSpec, tuple[str, ...]]]) -> dict[str, Any]:
    """exact.npy, and rounded.npy with int8 activations before the layers named, if any are."""
    (spec, rounded), feeds = job.params, read_feeds(job.files["feeds"])
    weights = open_tensors(job.files["tensors"], spec)
    ways = {"exact": plain_linear} | ({"rounded": int8_linear(rounded)} if rounded else {})
    for name, linear in ways.items():
        rows = []
        for first in range(0, len(feeds), _TOGETHER):
            rows.append(_outputs(spec, weights, feeds[first : first + _TOGETHER], linear))
            job.progress(first + len(rows[-1]), len(feeds))
        np.save(job.out / f"{name}.npy", np.concatenate(rows))
    return {}
