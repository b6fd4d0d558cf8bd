"""The reference stage: what an artifact's weights compute in PyTorch, one layer at a time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgemake.checkpoint.unmerged import with_updates
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.discover import Files
from edgemake.interpreter import reference
from edgemake.quant import device
from edgemake.tokenizer.load import load_tokenizer
from edgemake.verify.distance import relative_errors
from edgemake.verify.steps import DECODED, PLAIN_ENGLISH, Expectation


def _round_second(x: Tensor, outliers: int = 0) -> Tensor:
    """Row 0 of a batch stays exact, and row 1 is rounded as the runtime rounds."""
    return torch.stack([x[0], reference.round_activations(x[1], outliers)])


def _halve_second(x: Tensor) -> Tensor:
    return torch.stack([x[0], x[1].half().float()])


def probe_tokens(files: Mapping[str, Files], vocab_size: int, count: int) -> NDArray[np.int64]:
    """Plain English, or random ids if a job's `files` have no tokenizer."""
    if "tokenizer" not in files:
        return np.random.default_rng(0).integers(0, vocab_size, count)
    text = load_tokenizer(files["tokenizer"]).encode(PLAIN_ENGLISH)
    return np.resize(np.array(text, np.int64), count)


@torch.no_grad()
def compute(job: Job[Expectation]) -> dict[str, Any]:
    params, spec = job.params, job.params.spec
    has_text = "tokenizer" in job.files
    tokens = probe_tokens(job.files, spec.vocab_size, params.positions)
    text = np.resize(tokens, max(params.positions, *params.prompts))
    weights = with_updates(open_tensors(job.files["tensors"], spec), job.files)
    rounded = dict(params.rounded)

    def linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
        return device.linear(_round_second(x, rounded[name]) if name in rounded else x, weight)

    ids = torch.from_numpy(text).expand(2 if rounded or params.cache_bits else 1, -1)
    attended = {8: _round_second, 16: _halve_second}.get(params.cache_bits or 0)
    hidden = reference.hidden_states(
        spec,
        weights,
        ids,
        params.context,
        linear=linear,
        attended=attended,
        together=2,
        progress=job.progress,
    )
    decoded = range(params.positions)[-DECODED - 1 :]
    rows = [*decoded, *(length - 1 for length in params.prompts)]
    both = reference.logits(spec, weights, hidden[:, rows], linear=linear).numpy()
    logits, prompts = np.split(both[0], [len(decoded)])
    noise, prompt_noise = np.split(relative_errors(both[-1], both[0]), [len(decoded)])
    np.save(job.out / "prompts.npy", prompts)
    np.save(job.out / "tokens.npy", tokens)
    np.save(job.out / "logits.npy", logits)
    following = torch.from_numpy(tokens[len(tokens) - len(logits) + 1 :])
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), following).item()
    return {
        "finite": bool(np.isfinite(logits).all()),
        "noise": float(np.nan_to_num(np.median(noise))),
        "worst_noise": float(np.nan_to_num(noise.max())),
        "prompts": params.prompts,
        "prompt_noise": np.nan_to_num(prompt_noise).tolist(),
        "english_loss": loss if has_text and math.isfinite(loss) else None,
    }
