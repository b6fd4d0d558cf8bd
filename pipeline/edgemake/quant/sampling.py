"""The calibrate stage with no text: the float model writes its own, from a seed."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.task import Job
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter.reference import embed, rms_norm
from edgemake.quant.calibration_params import FILE_NAME, HELD_WEIGHTS, SamplingParams
from edgemake.quant.device import best_device, linear, narrow, table_rows
from edgemake.quant.sublayers import Block

_FROM_BOS = 4  # one window in so many starts as a document or a chat does


class _Model:
    """Keeps the first tensors that it reads, up to a limit, and reads the others every time."""

    def __init__(self, spec: ModelSpec, weights: Weights, device: torch.device) -> None:
        self._spec, self._weights, self._device = spec, weights, device
        self._held: dict[tuple[str, int], Tensor] = {}
        self._room = HELD_WEIGHTS
        if device.type == "cuda":
            self._room = torch.cuda.mem_get_info(device)[0] * 2 // 3

    def _read(self, name: str, rows: slice = slice(0, None)) -> Tensor:
        if (name, rows.start) in self._held:
            return self._held[name, rows.start]
        tensor = torch.from_numpy(self._weights.read(name, rows)).to(self._device)
        tensor = narrow(tensor) if tensor.dim() == 2 else tensor
        if tensor.nbytes <= self._room:
            self._held[name, rows.start] = tensor
            self._room -= tensor.nbytes
        return tensor

    def vector(self, layer: int, name: str) -> Tensor:
        return self._read(f"layers.{layer}.{name}")

    def project(self, layer: int, name: str, x: Tensor) -> Tensor:
        y = linear(x, self._read(f"layers.{layer}.{name}"))
        return y + self.vector(layer, f"{name}.bias") if name in self._spec.biases else y

    def logits(self, x: Tensor) -> Tensor:
        h, pieces = rms_norm(x, self._read("norm"), self._spec.norm_eps), table_rows(self._spec)
        return torch.cat([linear(h, self._read("classifier", rows)) for rows in pieces], -1)


def draw(logits: Tensor, chances: Tensor) -> Tensor:
    """A sample from each row's softmax, given a uniform number in [0, 1) for each."""
    totals = logits.softmax(-1).cumsum(-1)
    found = torch.searchsorted(totals, chances[:, None] * totals[:, -1:], right=True)
    return found[:, 0].clamp(max=logits.shape[1] - 1)


@torch.inference_mode()
def write_text(job: Job[SamplingParams]) -> dict[str, Any]:
    """Most windows start at a random token, which spreads them over subjects and styles."""
    params, spec, device = job.params, job.params.spec, best_device()
    weights, random = open_weights(job.files["weights"], spec), np.random.default_rng(params.seed)
    model, blocks = _Model(spec, weights, device), Block.all_of(spec, params.length, device)
    tokens = torch.from_numpy(random.integers(0, spec.vocab_size, (params.windows, params.length)))
    chances = torch.from_numpy(random.random(tokens.shape, np.float32)).to(device)
    if params.bos_id is not None:
        tokens[::_FROM_BOS, 0] = params.bos_id
    shape = (spec.n_layers, 2, params.batch, spec.n_kv_heads, params.length, spec.head_dim)
    cache = torch.empty(shape, device=device)
    for first in range(0, params.windows, params.batch):
        rows = slice(first, first + params.batch)
        for at in range(params.length - 1):
            x = embed(weights, tokens[rows, at : at + 1]).to(device)
            for i, block in enumerate(blocks):
                project, vector = partial(model.project, i), partial(model.vector, i)
                x = block.decode(project, vector, x, cache[i, :, : len(x)], at)
            tokens[rows, at + 1] = draw(model.logits(x[:, 0]), chances[rows, at]).cpu()
            job.progress(first * params.length + (at + 2) * len(x), tokens.numel())
    np.save(job.out / FILE_NAME, tokens.numpy())
    return {"windows": params.windows, "length": params.length}
