"""The loss that every build of a text model states: its KL on the judge's short text.

Importing this imports no torch, and nor does scoring a file that this machine can run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgemake.backends.protocol import Steps
from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import Problem, VerificationError
from edgemake.evaluate.statistics import mean_and_error, rounded, share_error
from edgemake.graph.layout import Int8Inputs
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.linker.target import Target
from edgemake.recipe.schema.backend import CpuOptions, PluginOptions
from edgemake.runtime.native import do_without_torch
from edgemake.runtime.open import describe_runner, find_model, open_runner, running
from edgemake.verify.steps import RUNTIME, past_metadata

_RUNTIMES = ("torch", "executorch", "onnxruntime-qnn", "openvino")
_OF_FILE = Stage("loss", f"{__name__}:of_file", _RUNTIMES)
_OF_WEIGHTS = Stage("loss", f"{__name__}:of_weights")
_LIBRARIES = 600 << 20


@dataclass(frozen=True)
class Simulation:
    """What the runtime would do with the weights."""

    spec: ModelSpec
    context: int
    rounded: Int8Inputs
    cache_bits: int | None


def probe_step(
    target: Target,
    steps: Steps,
    weights: Mapping[str, Input],
    judge: Step,
    memory: int,
    file: str | None = None,
) -> Step:
    """`memory` is what running the file takes. If that is too much, its `weights` are scored:
    "tensors", and for an adapter's `file` the "adapter"."""
    spec, fits = target.spec, target.memory is None or _LIBRARIES + memory <= target.memory
    # Only its own plugin can run a plugin backend's file.
    if steps.runs_here and fits and not isinstance(target.options, PluginOptions):
        inputs = {"model": steps.link, "float": judge}
        step = Step(_OF_FILE, file, inputs, file or "", _LIBRARIES + memory)
        if not isinstance(target.options, CpuOptions):
            return step
        return past_metadata(replace(step, stage=replace(_OF_FILE, loads=RUNTIME)), target)
    params = Simulation(spec, target.export.context_length, target.int8_inputs, target.cache_bits)
    needs = _LIBRARIES + 6 * spec.block_weights
    return Step(_OF_WEIGHTS, params, {**weights, "float": judge}, file or "", needs)


def _log_probabilities(logits: Floats) -> Any:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _figures(job: Job[Any], logits: Floats, label: str) -> dict[str, Any]:
    if not np.isfinite(logits).all():
        message = "the model's logits are NaN or infinite on a plain text"
        raise VerificationError(Problem(message, "build it with export.dtype=fp32"))
    exact, divergences = np.load(job.files["float"]["logits.npy"], "r")[: len(logits)], []
    for rows in zip(logits, exact, strict=True):
        ours, theirs = map(_log_probabilities, rows)
        divergences.append(max(0.0, (np.exp(theirs) * (theirs - ours)).sum()))
    kl, kl_error = mean_and_error(np.array(divergences))
    top1, top1_error = mean_and_error(logits.argmax(1) == exact.argmax(1))
    return {
        # Later decimals are the noise of float32.
        "kl": rounded(round(kl, 6), 3),
        "kl_error": rounded(round(kl_error, 6), 2),
        "top1": rounded(top1),
        "top1_error": rounded(share_error(top1, top1_error, len(logits)), 2),
        "scored_tokens": len(logits),
        "scored_on": label,
        "probe": True,
    }


def _tokens(files: Mapping[str, Any], context: int) -> list[int]:
    return list(np.load(files["tokens.npy"])[:context].tolist())


def of_file(job: Job[str | None]) -> dict[str, Any]:
    path = job.files["model"][job.params] if job.params else find_model(job.files["model"])
    constants = job.results["model"]["runtime"].get("constants")
    with running(path):
        do_without_torch()
        runner = open_runner(path, constants)
        logits = runner.feed(_tokens(job.files["float"], runner.context_length), 0, every=True)
    return _figures(job, logits, describe_runner(runner))


def of_weights(job: Job[Simulation]) -> dict[str, Any]:
    import torch

    from edgemake.checkpoint.unmerged import with_updates
    from edgemake.checkpoint.weights import open_tensors
    from edgemake.interpreter import reference

    spec, context = job.params.spec, job.params.context
    weights = with_updates(open_tensors(job.files["tensors"], spec), job.files)
    linear = reference.int8_linear(job.params.rounded)
    kept = {8: reference.round_activations, 16: lambda x: x.half().float()}
    with torch.no_grad():
        ids = torch.tensor([_tokens(job.files["float"], context)])
        attended = kept.get(job.params.cache_bits or 0)
        x = reference.hidden_states(spec, weights, ids, context, linear=linear, attended=attended)
        logits = reference.logits(spec, weights, x, linear=linear)[0].numpy()
    return _figures(job, logits, "the file's weights in PyTorch; the file itself was not scored")
