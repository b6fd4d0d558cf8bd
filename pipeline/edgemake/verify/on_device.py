"""`verify.device`: what `check` refuses, its step, and what that step does for every task."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.devices import android
from edgemake.devices.address import EXECUTOR_RUNNER, Device, parse_device
from edgemake.devices.shell import Shell, connected
from edgemake.engine.step import Stage, Step
from edgemake.errors import InputError, Problem, VerificationError
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.composed import Composed
from edgemake.runtime.methods import Arrays, open_methods, place_of
from edgemake.runtime.native import do_without_torch
from edgemake.runtime.open import running
from edgemake.verify.steps import ON_DEVICE, verify_step

KEY = "verify.device"
OF_TEXT = "edgemake.verify.other_builds:on_device"
# On Android a file is compared with this machine's runtime, so that must run it too.
_BACKENDS = {"ssh": ("xnnpack", "portable", "coreml"), "adb": ("xnnpack", "portable")}


@dataclass(frozen=True)
class DeviceCheck:
    device: Device
    verification: Any  # the params of the task's own verify


def check_device(composed: Composed) -> Iterator[Problem]:
    """It does not connect."""
    verify, backend = composed.recipe.verify, composed.recipe.backend.name
    if not verify.device:
        return
    try:
        device = parse_device(verify.device, composed.root, KEY)
        android.require_runner(device, EXECUTOR_RUNNER, "verifying", KEY)
    except InputError as error:
        yield from error.problems
        return
    if backend not in (known := _BACKENDS[device.scheme]):
        message = f"{KEY} cannot run the backend {backend} over {device.scheme}://"
        yield Problem(message, f"remove it, or use {' or '.join(known)}", key=KEY)
    elif not verify.enabled:
        message = f"{KEY} has no effect, as verify.enabled is false"
        yield Problem(message, "remove one of the two", key=KEY, severity="warning")


def device_check(like: Step, composed: Composed, run: str) -> dict[str, Step]:
    """The step, if the recipe asks for one, that does on the device what `like` would do here."""
    if not (address := composed.recipe.verify.device):
        return {}
    params = DeviceCheck(parse_device(address, composed.root, KEY), like.params)
    stage = Stage(ON_DEVICE, run, ("executorch", "torch", "numpy"), local=True)
    inputs = {name: like.inputs[name] for name in ("model", "reference")}
    return {ON_DEVICE: Step(stage, params, inputs, like.label, like.memory)}


def text_device_check(
    target: Target, upstream: Upstream, link: Step, composed: Composed
) -> dict[str, Step]:
    """Of a language model, whose own verify step may not run the file."""
    if not composed.recipe.verify.device:
        return {}
    if target.options.name == "coreml":  # whose KV cache is fp16, whatever the rest computes in
        target = replace(target, export=replace(target.export, dtype="fp16"))
    return device_check(verify_step(target, upstream, link), composed, OF_TEXT)


def fix_for(device: Device) -> str:
    return f"delete {device.folder} on the device and try again, or report it with the recipe"


@contextmanager
def reached(device: Device) -> Iterator[tuple[Shell, str]]:
    """Its shell, and its name in a sentence."""
    with connected(device) as shell:
        yield shell, f"the device, {shell.facts()}"


def passed(where: str, figures: Mapping[str, float]) -> dict[str, Any]:
    """The result of replaying verify's calls there."""
    checks = [f"on {where}, the outputs match too"]
    ran = {"ran_on": f"ExecuTorch's runtime, on {where}", "settles": "the file was not run"}
    return ran | {"checks": checks, "figures": figures}


def same_as_here(
    shell: Shell,
    where: str,
    model: Path,
    calls: Mapping[str, tuple[Arrays, float]],
    distance: Callable[[Any, Any], float],
) -> dict[str, Any]:
    """executor_runner cannot replay verify's calls, so one call of each method is stretched to the
    largest shapes, and held to this machine's runtime. `calls` has its inputs, and the limit."""
    figures, fix = dict[str, float](), fix_for(shell.device)
    do_without_torch()
    for method, (given, limit) in calls.items():
        inputs = android.at_largest(*(place := place_of(model, method)), given)
        with running(model):
            (wanted,) = open_methods(model)(method, [inputs])
        try:
            got = android.outputs_of(shell, *place, inputs, wanted)
        except RuntimeError as error:
            message = f"verification failed: {where} cannot run the file"
            raise VerificationError(Problem(message, fix, str(error))) from None
        for apart in map(distance, got, wanted):
            if not apart <= limit:
                message = f"verification failed: on {where}, {method} gives other outputs than here"
                detail = (
                    f"The relative error is {apart:.3g}; rounding explains at most {limit:.3g}."
                )
                raise VerificationError(Problem(message, fix, detail))
            figures |= {f"{method}_error": apart, f"{method}_limit": limit}
    methods = ", ".join(calls)
    return {
        "checks": [
            f"on {where}, one call of {methods} at the largest shapes gives the same outputs"
        ],
        "not_checked": [
            f"other shapes and later positions on the phone, which {EXECUTOR_RUNNER} cannot feed"
        ],
        "settles": "running on a phone",
        "figures": figures,
    }
