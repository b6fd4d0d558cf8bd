"""The verify stage of a task: the real runtime is held to the same weights in PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from edgemake.engine.step import Job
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


def fail(message: str, fix: str = _REPORT, detail: str | None = None) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))


def rms(values: Floats, axis: int | None = None) -> Any:
    return np.sqrt(np.square(values, dtype=np.float64).mean(axis))


def check_form(got: Floats, exact: Floats, where: str, fix: str = _REPORT) -> None:
    if not np.isfinite(exact).all():
        fail("these weights overflow even in float32", "check the checkpoint and its params")
    if got.shape != exact.shape or got.dtype != exact.dtype:
        fail(f"the outputs are {got.dtype} {got.shape}, not {exact.dtype} {exact.shape}")
    if not np.isfinite(got).all():
        fail(f"the outputs of {where} hold NaN or infinity", fix)


def within_rounding(
    errors: Floats, noise: Floats, *, slack: float, precision: float, where: str, fix: str = _REPORT
) -> dict[str, float]:
    """Each call's relative error in the runtime, and what rounding makes it in PyTorch."""
    found = {
        "typical": (rms(errors), slack * rms(noise) + precision),
        "worst": (errors.max(), _WORST * (noise.max() + precision)),
    }
    for kind, (error, limit) in found.items():
        if error > limit:
            detail = f"The {kind} relative error is {error:.3g}; rounding explains {limit:.3g}."
            fail(
                f"the outputs of {where} are not those of the same weights in PyTorch", fix, detail
            )
    return {
        f"{kind}_{name}": float(value)
        for kind, pair in found.items()
        for name, value in zip(("error", "limit"), pair, strict=True)
    }


def _compare(params: Proving, files: Files, got: Floats, where: str) -> dict[str, float]:
    """`files` are the reference stage's."""
    exact, precision = np.load(files["exact.npy"]), _PRECISION[params.dtype]
    rounded = np.load(files.get("rounded.npy", files["exact.npy"]))
    fix = _REPORT if params.dtype == "fp32" else "use export.dtype=fp32"
    check_form(got, exact, where, fix)
    size = max(rms(exact), 1e-20)
    errors, noise = (rms(each - exact, 1) / size for each in (got, rounded))
    figures = within_rounding(
        errors, noise, slack=params.slack, precision=precision, where=where, fix=fix
    )
    if (moved := rms(got[-PADDED:] - got[:PADDED], 1).max() / size) > figures["worst_limit"]:
        fail("padding changes the output", detail=f"It moves by {moved:.3g} of its size.")
    return figures


def check_constants(path: Path, constants: Mapping[str, Any]) -> None:
    found = read_outline(path).metadata
    for name, expected in constants.items():
        if np.ravel(found.get(name, ())).tolist() != np.ravel(expected).tolist():
            fail(f"{name} returns {found.get(name)}, not {expected}")


@contextmanager
def in_the_runtime() -> Iterator[None]:
    try:
        with native_output():
            yield
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-5:]
        fail("ExecuTorch cannot run the file", detail="\n".join([str(error), *printed]))


def other_build(which: str) -> tuple[other_builds.Build, str]:
    """A release, an emulated processor or this one, and its name in a sentence."""
    if which in releases.OLDER:
        where = f"ExecuTorch {releases.OLDER[which].executorch}'s own wheel"
        return other_builds.older_release(which), where
    if which in ARM_CPUS:
        where = f"emulated ARM64 with {ARM_CPUS[which]} instructions"
        return other_builds.emulated_arm(which), where
    return other_builds.installed(), "this ARM64 machine"


def on_other_build(job: Job[Any]) -> dict[str, Any]:
    """The params are an `OtherBuild`, whose verification is a `Proving`."""
    path, (build, where) = job.files["model"]["model.pte"], other_build(job.params.which)
    feeds = [list(feed.inputs.values()) for feed in read_feeds(job.files["feeds"])]
    try:
        got = build.run(model=path, data=data_file(path), feeds=feeds)["logits"]
    except RuntimeError as error:
        fail(f"{where} cannot run the file", detail=str(error))
    figures = _compare(job.params.verification, job.files["reference"], got, where)
    return {"checks": [f"on {where}, the outputs match too"], "figures": figures}


def verify(job: Job[Proving]) -> dict[str, Any]:
    path, feeds = job.files["model"]["model.pte"], read_feeds(job.files["feeds"])
    with in_the_runtime():
        do_without_torch()
        got = TaskProgram(path).outputs([*feeds, feeds[0]])
    figures = _compare(job.params, job.files["reference"], got[:-1], "the runtime")
    if rms(got[-1] - got[0]) > _PRECISION["fp32"] * rms(got):
        fail("a text's output depends on the texts before it")
    check_constants(path, job.params.constants)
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
