"""The stages that read a finished .pte without running it."""

import shutil
from collections.abc import Mapping
from typing import Any

from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.outline import read_outline
from edgemake.formats.pte.program import read_program
from edgemake.linker.contract import requirements
from edgemake.routes.exported.params import MODEL
from edgemake.runtime.releases import file_needs

_SLOW = 0.5  # of the work in the delegate


def runtime_of(job: Job[Any]) -> dict[str, Any]:
    """The manifest's `runtime`, for the file that `job` wrote."""
    path = job.out / MODEL
    needs, forward = requirements(read_program(path).method()), read_outline(path).method("forward")
    assert forward
    return needs | {"needs": file_needs(needs, path), "outputs": [*map(str, forward.outputs)]}


def copy(job: Job[None]) -> dict[str, Any]:
    (path,) = job.files["program"].values()
    shutil.copyfile(path, job.out / MODEL)
    return {"runtime": runtime_of(job)}


def describe(job: Job[None]) -> dict[str, Any]:
    """What the stages before it found, for the manifest's `verified`."""
    warnings = [note for result in job.results.values() for note in result.get("notes", ())]
    runtime = job.results["model"]["runtime"]
    if not (report := runtime.get("delegation")):
        said = "that the file computes its model: edgemake did not build it, and has no float model"
        return {"not_checked": [said]}
    outside = ", ".join(
        f"{count} {name.partition('::')[2]}" for name, count in report["on_cpu"].items()
    )
    calls, backends = report["delegate_calls"], " and ".join(runtime["backends"])
    share = f"{backends} has {report['share']:.1%} of the work, in {calls} call{'s' * (calls != 1)}"
    share += f"; these operators stay outside it: {outside}" if outside else ""
    if calls and report["share"] < _SLOW:
        warnings.append(f"most of the work runs in ExecuTorch's slow portable kernels: {share}")
    checks = ["the exported graph matches the model, at the least and the largest shapes"]
    return {"checks": [*checks, *[share] * bool(calls)], "warnings": warnings}


def unrun(job: Job[Mapping[str, Any]]) -> dict[str, Any]:
    """The params are the constants that the file must return."""
    outline = read_outline(job.files["model"][MODEL])
    for name, value in job.params.items():
        if (found := outline.metadata.get(name)) != value and [found] != value:
            raise VerificationError(Problem(f"verification failed: {name} returns {found}"))
    delegates = " and ".join(outline.backends)
    return {
        "ran_on": None,
        "checks": ["the file is a whole program, and returns its constants"],
        "not_checked": [f"the file was not run: ExecuTorch's Python runtime has no {delegates}"],
        "warnings": [],
    }
