"""`export.min_runtime` and `verify.arm`: what `check` refuses, their steps, and the manifest's
statement of the oldest runtime. None of this imports torch."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem, raise_errors
from edgemake.formats.discover import Files
from edgemake.formats.faults import some
from edgemake.graph.ops import operations
from edgemake.graph.spec import ModelSpec
from edgemake.linker.contract import most_tokens
from edgemake.recipe.schema import Recipe
from edgemake.runtime import releases
from edgemake.runtime.releases import CURRENT, RELEASES, Needs
from edgemake.tokenizer.info import TokenizerInfo
from edgemake.tokenizer.old_runners import ALL_READ_FROM, expected_needs
from edgemake.verify.steps import Verification

_KEY = "export.min_runtime"
_CPU_BACKENDS = ("xnnpack", "portable")
# The graph's operations that become an operator which 1.0 lacks, by how the file is compiled.
_LINKED = {"delta_rule": "llama::gated_delta_rule.out"}
_TRACED = {"gelu": "XNNApproxGelu"}
_SDPA = "llama::custom_sdpa.out"
_HALF_SDPA = {f"the operator {_SDPA} in fp16": "1.4"}
_OLDER = Stage(
    "verify-release", "edgemake.verify.other_builds:on_release", ("numpy", "pytorch-tokenizers")
)
_ARM = Stage("verify-arm", "edgemake.verify.other_builds:on_arm", ("executorch", "torch", "numpy"))
# qemu's names, with the instructions that XNNPACK chooses its integer kernels by. Phones with
# i8mm seldom offer SVE, and without SVE qemu has no SME2.
_SME2 = "max,sme-default-vector-length=64"
ARM_CPUS = {"cortex-a76": "dot product", "max,sve=off": "i8mm", _SME2: "SME2"}


@dataclass(frozen=True)
class OtherBuild:
    which: str  # a release, one of ARM_CPUS, or "native"
    verification: Verification
    chunk: int


def min_release(recipe: Recipe) -> str | None:
    return releases.release_of(recipe.export.min_runtime or "")


def _is_arm() -> bool:
    return platform.machine() in ("aarch64", "arm64")


def _arm_cpus() -> list[str]:
    from edgemake.runtime.other_builds import qemu_has_sme2

    return ["native"] if _is_arm() else [cpu for cpu in ARM_CPUS if cpu != _SME2 or qemu_has_sme2()]


def too_new(release: str, needs: Needs) -> list[Problem]:
    lacking = releases.newer_than(release, needs)
    if not lacking:
        return []
    least = releases.oldest(lacking)
    things = some([what for what, since in lacking.items() if since == least])
    message = f"{_KEY} is {release}, but {things} needs ExecuTorch {least}"
    return [Problem(message, f'set it to "{least}", and update the app to that release', key=_KEY)]


def check_min_runtime(
    recipe: Recipe, spec: ModelSpec | None, tokenizer: TokenizerInfo | None, files: Files
) -> Iterator[Problem]:
    """Without a `spec`, only the finished file shows which operators it needs."""
    parts = spec.parts if spec else ()
    stated, release, backend = recipe.export.min_runtime, min_release(recipe), recipe.backend.name
    if stated is None:
        return
    if release is None:
        message = f"{_KEY} is {stated}, which is no release that edgemake builds for"
        yield Problem(message, f"use one of {', '.join(RELEASES)}", key=_KEY)
    elif backend.startswith("llama2"):
        message = f"{_KEY} has no effect, as ExecuTorch does not run a {backend} file"
        yield Problem(message, "remove it", key=_KEY)
    else:
        needs = releases.delegate_needs(backend)
        if backend in _CPU_BACKENDS:
            becomes = _LINKED if recipe.export.link else _TRACED if backend == "xnnpack" else {}
            needs = releases.operator_needs(becomes.get(op, op) for op in operations(parts))
        if backend == "xnnpack" and recipe.export.dtype == "fp16":
            nodes = (node for part in parts for node in part.graph.nodes)
            needs |= _HALF_SDPA if any(n.op == "attention" and not n.cap for n in nodes) else {}
        if tokenizer and RELEASES.index(release) < RELEASES.index(ALL_READ_FROM):
            needs |= expected_needs(tokenizer, files)
        yield from too_new(release, needs)


def check_arm(recipe: Recipe) -> Iterator[Problem]:
    key = "verify.arm"
    if not recipe.verify.arm:
        return
    from edgemake.runtime.other_builds import lacks_for_arm

    if recipe.backend.name not in _CPU_BACKENDS:
        message = f"{key} runs ExecuTorch's CPU kernels, but the backend is {recipe.backend.name}"
        yield Problem(message, f"remove it, or use {' or '.join(_CPU_BACKENDS)}", key=key)
    elif not recipe.verify.enabled:
        message = f"{key} has no effect, as verify.enabled is false"
        yield Problem(message, "remove one of the two", key=key, severity="warning")
    elif not _is_arm() and (missing := lacks_for_arm()):
        fix = "sudo apt-get install qemu-user"
        if "apt-get" in missing:
            fix = f"build on ARM64, or in a Debian container after `{fix}`"
        yield Problem(f"{key} needs {some(missing)}, which this machine lacks", fix, key=key)
    elif not _is_arm() and _SME2 not in _arm_cpus():
        message = f"{key} leaves out the SME2 kernels of new phones, which need qemu 10.1 or later"
        fix = "put a newer qemu-aarch64 on PATH, or conda-forge's qemu-execve-aarch64"
        yield Problem(message, fix, key=key, severity="note")


def with_app_checks(verify: Step, recipe: Recipe) -> Step:
    """`verify`, which now waits for the file to pass on the app's release and processor."""
    release, checks = min_release(recipe), {}

    def add(stage: Stage, which: str, *wanted: str) -> None:
        inputs = {name: verify.inputs[name] for name in wanted if name in verify.inputs}
        params = OtherBuild(which, verify.params, most_tokens(recipe.export))
        label = "sme2" if which == _SME2 else which.partition(",")[0]
        checks[f"{stage.name}-{label}"] = Step(stage, params, inputs, label, verify.memory)

    if release and release != CURRENT:
        add(_OLDER, release, "model", "reference", "tokenizer")
    if recipe.verify.arm:
        for cpu in _arm_cpus():
            add(_ARM, cpu, "model", "reference")
    return replace(verify, inputs={**verify.inputs, **checks})


def with_oldest(
    runtime: dict[str, Any], model: Path, of_tokenizer: Needs, recipe: Recipe
) -> dict[str, Any]:
    """The manifest's `runtime`, with its oldest release. That may not be past the recipe's."""
    if model.suffix != ".pte":
        return runtime
    needs = {**releases.file_needs(runtime, None if recipe.export.link else model), **of_tokenizer}
    needs |= runtime.get("needs", {})
    if recipe.export.dtype == "fp16" and _SDPA in runtime["operators"]:
        needs |= _HALF_SDPA
    raise_errors(too_new(min_release(recipe) or CURRENT, needs))
    stated = {"min_executorch": releases.oldest(needs), "needs": dict(sorted(needs.items()))}
    return runtime | stated
