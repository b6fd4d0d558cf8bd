"""Timing calls on a device. Its own clock counts, so the connection's speed does not."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from edgemake.devices import android
from edgemake.devices.address import EXECUTOR_RUNNER, LLAMA_MAIN, Device
from edgemake.devices.shell import Shell
from edgemake.devices.wheel import RemoteBuild, platform_of
from edgemake.errors import refuse
from edgemake.formats.pte.data_file import data_beside
from edgemake.runtime.methods import Arrays, place_of

Call = tuple[str, Arrays]  # a method and its inputs

_GENERATIONS, _READINGS, _STEPS = 2, 5, 32


@dataclass(frozen=True)
class Workload:
    """The calls that read an input of `read` tokens or rows, and those of each step of decoding."""

    reading: Sequence[Call]
    read: int
    steps: Sequence[Sequence[Call]]


@dataclass(frozen=True)
class Timings:
    """In seconds and bytes. `busy` counts the cores that other programs used meanwhile."""

    runner: str
    load: float
    read: int
    readings: Sequence[float]
    steps: Sequence[float]
    memory: float | None = None
    busy: float | None = None


def ready(device: Device) -> Device:
    """With its facts. Raises at once if it gives no answer, or could not run ExecuTorch."""
    shell = Shell(device)
    if device.scheme == "ssh":
        platform_of(shell)
    return replace(device, facts=shell.facts())


def on_wheel(shell: Shell, model: Path, workload: Workload) -> Timings:
    arrays: dict[int, tuple[str, Any]] = {}  # one that many calls take is sent once

    def row(method: str, inputs: Arrays) -> list[Any]:
        names = [arrays.setdefault(id(each), (str(len(arrays)), each))[0] for each in inputs]
        return [*place_of(model, method), names]

    reading, *steps = ([row(*c) for c in calls] for calls in (workload.reading, *workload.steps))
    request = {"model": model, "data": data_beside(model), "reading": reading, "steps": steps}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "arrays.npz"), **dict(arrays.values()))
        found = RemoteBuild(shell).run(**request, arrays=path)
    figures = (found[name] for name in ("readings", "steps", "memory", "busy"))
    return Timings("the ExecuTorch runtime", found["load"], workload.read, *figures)


def on_executor_runner(shell: Shell, model: Path, workload: Workload) -> Timings:
    """Each call runs in a process of its own, and the first step stands for all."""

    def largest(method: str, inputs: Arrays) -> Arrays:
        return android.at_largest(*place_of(model, method), inputs)

    def fit(calls: Sequence[Call]) -> bool:
        return all(
            x.shape == y.shape for c in calls for x, y in zip(c[1], largest(*c), strict=True)
        )

    def timed(calls: Sequence[Call], count: int) -> tuple[float, list[float]]:
        found = [
            android.time_call(shell, *place_of(model, c[0]), largest(*c), count) for c in calls
        ]
        return sum(load for load, _ in found), np.sum([runs for _, runs in found], 0).tolist()

    step, fits = next(iter(workload.steps), ()), fit(workload.reading)
    if not fit(step):
        message = f"{EXECUTOR_RUNNER} takes only the largest shapes, so it cannot decode this model"
        raise refuse(message, "time it on an ARM machine, over ssh://")
    load, readings = timed(workload.reading, _READINGS)
    runner = EXECUTOR_RUNNER + " at the file's largest shapes" * (not fits)
    steps = timed(step, _STEPS)[1] if step else []
    return Timings(runner, load, workload.read * fits, readings, steps)


def on_llama_main(shell: Shell, model: Path, tokenizer: Path, prompt: str, count: int) -> Timings:
    runs = [android.generate(shell, model, tokenizer, prompt, count) for _ in range(_GENERATIONS)]
    load, steps = fmean(each.load for each in runs), [each.step for each in runs if each.step]
    prefills = [each.prefill for each in runs]
    return Timings(LLAMA_MAIN, load, runs[0].prompt_tokens, prefills, steps, runs[0].memory)
