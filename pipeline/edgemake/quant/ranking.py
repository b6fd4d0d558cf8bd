"""The order stage with calibration: ranks channels by how much they add to the products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Job
from edgemake.graph.channels import free_channels
from edgemake.graph.ops import Part
from edgemake.graph.spec import ModelSpec
from edgemake.interpreter.reference import Values, inputs_of, run_part, still_needed
from edgemake.quant.calibration_params import FILE_NAME
from edgemake.quant.device import Layer, best_device, chunk_size
from edgemake.quant.moments import evening
from edgemake.quant.orders import save_orders


def _energies(
    layer: Layer, part: Part, chunks: list[Values], later: Sequence[Part]
) -> dict[str, Tensor]:
    """Moves the chunks past the part. Gives each column's square input times its square weight."""
    plain, squares = layer.interpreter(), dict[str, Tensor]()

    def product(name: str, x: Tensor, weight: Tensor) -> Tensor:
        squares[name] = (x * evening(x)).square().flatten(0, -2).sum(0) + squares.get(name, 0)
        return plain.product(name, x, weight)

    for at, values in enumerate(chunks):
        outputs = run_part(replace(part, prefix=""), replace(plain, product=product), values)
        chunks[at] = still_needed(values | outputs, later)
    return {name: each * layer.tensors[name].square().sum(0) for name, each in squares.items()}


@torch.inference_mode()
def rank(job: Job[tuple[ModelSpec, int]]) -> dict[str, Any]:
    """Channels that several matrices read get one order, in which each matrix has an equal say."""
    (spec, most), device = job.params, best_device()
    weights, sets = open_weights(job.files["weights"], spec), free_channels(spec)
    tokens = torch.from_numpy(np.load(job.files["tokens"][FILE_NAME]))
    tokens, step = tokens[: max(1, most // tokens.shape[1])], chunk_size(tokens.shape[1], device)
    chunks = [inputs_of(spec, ids, device) for ids in tokens.split(step)]
    set_of, scores = {name: each.name for each in sets for name in each.readers}, dict[str, Any]()
    for done, part in enumerate(spec.parts[:-1], 1):
        found = _energies(Layer.load(weights, part, device), part, chunks, spec.parts[done:])
        for name, energy in found.items():
            if own := set_of.get(part.prefix + name):
                share = energy / (energy.median() + 1e-6 * energy.mean() + 1e-30)
                scores[own] = scores.get(own, 0) + share.cpu().numpy()
        job.progress(done, len(spec.parts) - 1)
    save_orders(job.out, scores)
    return {}
