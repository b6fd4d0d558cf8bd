"""The calibrate stage with no text: the float model writes its own, from a seed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Job
from edgemake.interpreter.operations import Interpreter, Memory
from edgemake.interpreter.reference import Reader, step, tail
from edgemake.quant.calibration_params import FILE_NAME, HELD_WEIGHTS, SamplingParams
from edgemake.quant.device import best_device, linear, narrow

_FROM_BOS = 4  # one window in so many starts as a document or a chat does


def _product(name: str, x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight)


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
    room = torch.cuda.mem_get_info(device)[0] * 2 // 3 if device.type == "cuda" else HELD_WEIGHTS
    read = Reader(
        weights,
        room,
        lambda x: narrow(x.to(device)) if x.dim() == 2 and len(x) > 1 else x.to(device),
    )
    tokens = torch.from_numpy(random.integers(0, spec.vocab_size, (params.windows, params.length)))
    chances = torch.from_numpy(random.random(tokens.shape, np.float32)).to(device)
    if params.bos_id is not None:
        tokens[::_FROM_BOS, 0] = params.bos_id
    for first in range(0, params.windows, params.batch):
        rows = slice(first, first + params.batch)
        memories = [Memory(params.length) for _ in spec.parts[:-1]]
        for at in range(params.length - 1):
            interpreter = Interpreter(read, product=_product, start=at)
            x = step(spec.parts[:-1], interpreter, memories, tokens[rows, at : at + 1])
            tokens[rows, at + 1] = draw(
                tail(spec, read, x[:, 0], _product), chances[rows, at]
            ).cpu()
            job.progress(first * params.length + (at + 2) * len(x), tokens.numel())
    np.save(job.out / FILE_NAME, tokens.numpy())
    return {"windows": params.windows, "length": params.length}
