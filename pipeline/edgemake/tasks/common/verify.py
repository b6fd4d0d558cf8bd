"""The verify stage of a task: the real runtime is held to the same weights in PyTorch."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from edgemake.engine.task import Job
from edgemake.errors import Problem, VerificationError
from edgemake.formats.discover import Files
from edgemake.formats.pte.outline import read_outline
from edgemake.graph.spec import Floats
from edgemake.runtime import other_builds, releases
from edgemake.runtime.native import data_file, do_without_torch, native_output
from edgemake.tasks.common.inputs import read_feeds
from edgemake.tasks.common.probes import PADDED
from edgemake.tasks.common.program import TaskProgram
from edgemake.verify.app_runtime import ARM_CPUS

_REPORT = "report this as a fault in edgemake, with the recipe"
# Relative error of the outputs that arithmetic in each type may cause.
_PRECISION = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
_WORST = 4.0


@dataclass(frozen=True)
class Proving:
    slack: float
    dtype: str
    longest: int
    constants: dict[str, Any]


def _fail(message: str, fix: str = _REPORT, detail: str | None = None) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))


def _rms(values: Floats, axis: int | None = None) -> Any:
    return np.sqrt(np.square(values, dtype=np.float64).mean(axis))


def _compare(params: Proving, files: Files, got: Floats, where: str) -> dict[str, float]:
    """`files` are the reference stage's."""
    exact, precision = np.load(files["exact.npy"]), _PRECISION[params.dtype]
    rounded = np.load(files.get("rounded.npy", files["exact.npy"]))
    fix = _REPORT if params.dtype == "fp32" else "use export.dtype=fp32"
    if not np.isfinite(exact).all():
        _fail("these weights overflow even in float32", "check the checkpoint and its params")
    if got.shape != exact.shape or got.dtype != exact.dtype:
        _fail(f"the outputs are {got.dtype} {got.shape}, not {exact.dtype} {exact.shape}")
    if not np.isfinite(got).all():
        _fail(f"the {params.dtype} outputs of {where} hold NaN or infinity", fix)
    size = max(_rms(exact), 1e-20)
    errors, noise = (_rms(each - exact, 1) / size for each in (got, rounded))
    worst = _WORST * (noise.max() + precision)
    found = {
        "typical": (_rms(errors), params.slack * _rms(noise) + precision),
        "worst": (errors.max(), worst),
    }
    for kind, (error, limit) in found.items():
        if error > limit:
            detail = f"The {kind} relative error is {error:.3g}; rounding explains {limit:.3g}."
            _fail(
                f"the outputs of {where} are not those of the same weights in PyTorch", fix, detail
            )
    if (moved := _rms(got[-PADDED:] - got[:PADDED], 1).max() / size) > worst:
        _fail("padding changes the output", detail=f"It moves by {moved:.3g} of its size.")
    return {
        f"{kind}_{name}": float(value)
        for kind, pair in found.items()
        for name, value in zip(("error", "limit"), pair, strict=True)
    }


def on_other_build(job: Job[Any]) -> dict[str, Any]:
    """The params are an `OtherBuild`, whose verification is a `Proving`."""
    path, which = job.files["model"]["model.pte"], job.params.which
    if which in releases.OLDER:
        build = other_builds.older_release(which)
        where = f"ExecuTorch {releases.OLDER[which].executorch}'s own wheel"
    elif which in ARM_CPUS:
        build = other_builds.emulated_arm(which)
        where = f"emulated ARM64 with {ARM_CPUS[which]} instructions"
    else:
        build, where = other_builds.installed(), "this ARM64 machine"
    feeds = [list(feed.inputs.values()) for feed in read_feeds(job.files["feeds"])]
    try:
        got = build.run(model=path, data=data_file(path), feeds=feeds)["logits"]
    except RuntimeError as error:
        _fail(f"{where} cannot run the file", detail=str(error))
    figures = _compare(job.params.verification, job.files["reference"], got, where)
    return {"checks": [f"on {where}, the outputs match too"], "figures": figures}


def verify(job: Job[Proving]) -> dict[str, Any]:
    path, feeds = job.files["model"]["model.pte"], read_feeds(job.files["feeds"])
    try:
        with native_output():
            do_without_torch()
            got = TaskProgram(path).outputs([*feeds, feeds[0]])
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-5:]
        _fail("ExecuTorch cannot run the file", detail="\n".join([str(error), *printed]))
    figures = _compare(job.params, job.files["reference"], got[:-1], "the runtime")
    if _rms(got[-1] - got[0]) > _PRECISION["fp32"] * _rms(got):
        _fail("a text's output depends on the texts before it")
    found = read_outline(path).metadata
    for name, expected in job.params.constants.items():
        if found.get(name) != expected:
            _fail(f"{name} returns {found.get(name)}, not {expected}")
    reached = max(len(feed.tokens) for feed in feeds)
    return {
        "ran_on": "ExecuTorch's runtime, on the build machine's CPU",
        "checks": [
            f"the outputs for {len(feeds)} inputs of 1 to {reached} tokens match the same weights "
            "in PyTorch",
            "neither masked padding nor an earlier text changes an output",
            "the file returns its task, its limit and the schema of its inputs",
        ],
        "not_checked": [
            "running on a phone",
            "the ids that the app's own tokenizer gives",
            *[f"texts past {reached} tokens, which take too long"] * (reached < job.params.longest),
        ],
        "warnings": [],
        "figures": figures,
    }
