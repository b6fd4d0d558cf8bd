"""ExecuTorch's own executables on Android: their flags, and the figures that they print."""

import json
import re
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.devices.address import EXECUTOR_RUNNER, LLAMA_MAIN, Device
from edgemake.devices.shell import Reply, Shell
from edgemake.errors import InputError, refuse
from edgemake.formats.pte.data_file import data_beside
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime.methods import Arrays

_STATISTICS = re.compile(r"PyTorchObserver (\{.*\})")
_MEMORY = re.compile(r"RSS after finishing text generation: ([\d.]+) MiB")
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_LOADED = re.compile(r"Model loaded in ([\d.]+) ms")
_TICK = 1e-3  # seconds, of llama_main's clock


@dataclass(frozen=True)
class Generation:
    """Times are in seconds. `memory` is the whole process's peak, in bytes."""

    load: float
    prompt_tokens: int
    prefill: float
    step: float | None  # a token's mean
    memory: float | None


def require_runner(device: Device, kind: str, doing: str, key: str | None = None) -> None:
    if device.scheme == "adb" and device.runner_kind != kind:
        message = f"{doing} on Android takes {kind}, not {device.runner_kind}"
        raise refuse(message, f"name it: {device}?runner=PATH/{kind}", key=key)


def _run(shell: Shell, flags: Mapping[str, Any], after: str = "true") -> Reply:
    """A flag's value may be a path, or a list of paths. Raises RuntimeError with the log."""
    runner = Path(shell.device.runner)
    paths = {
        k: v if isinstance(v, list) else [v] for k, v in flags.items() if isinstance(v, Path | list)
    }
    places = shell.copy({runner, *(path for each in paths.values() for path in each)})
    values = {**flags, **{k: ",".join(places[path] for path in v) for k, v in paths.items()}}
    words = [places[runner], *(f"--{k}={v}" for k, v in values.items() if v is not None)]
    script = f'chmod 700 {places[runner]} && TMPDIR="$PWD/scratch" {shlex.join(words)} >&2'
    if (reply := shell.run(f"{script} && {after}")).status:
        raise RuntimeError(f"{reply.last_lines}\nIts exit status is {reply.status}.")
    return reply


def _no_figures(kind: str, reply: Reply) -> InputError:
    fix = "build it from ExecuTorch 1.4 or later, with -DEXECUTORCH_ENABLE_LOGGING=1"
    return refuse(f"{kind} printed no timings", fix, reply.last_lines or None)


def generate(shell: Shell, model: Path, tokenizer: Path, prompt: str, count: int) -> Generation:
    """Greedily, after a warm-up, and past any stop token."""
    flags = {"model_path": model, "data_paths": data_beside(model), "tokenizer_path": tokenizer}
    settings = {"temperature": 0, "max_new_tokens": count, "ignore_eos": 1, "warmup": 1}
    reply = _run(shell, {**flags, "prompt": prompt, **settings})
    try:
        found = json.loads(_STATISTICS.findall(reply.log)[-1])  # the model's own text comes first
        unit, tokens = found["SCALING_FACTOR_UNITS_PER_SECOND"], found["generated_tokens"]

        def seconds(start: str, end: str) -> float:
            return float(max((found[f"{end}_ms"] - found[f"{start}_ms"]) / unit, _TICK))

        return Generation(
            seconds("model_load_start", "model_load_end"),
            found["prompt_tokens"],
            seconds("inference_start", "prompt_eval_end"),
            seconds("prompt_eval_end", "inference_end") / tokens if tokens else None,
            max((float(each) * 2**20 for each in _MEMORY.findall(reply.log)), default=0) or None,
        )
    except (IndexError, ValueError, KeyError):
        raise _no_figures(LLAMA_MAIN, reply) from None


def at_largest(model: Path, method: str, inputs: Arrays) -> list[NDArray[Any]]:
    """executor_runner takes only a method's largest shapes, so values repeat to fill those."""
    found = read_outline(model).method(method)
    assert found
    return [np.resize(each, most.shape) for each, most in zip(inputs, found.inputs, strict=True)]


def _execute(
    shell: Shell, model: Path, method: str, inputs: Arrays, after: str, **more: Any
) -> Reply:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"input-{at}") for at in range(len(inputs))]
        for path, values in zip(files, inputs, strict=True):
            path.write_bytes(values.tobytes())
        flags = {"model_path": model, "data_path": data_beside(model), "method_name": method}
        return _run(shell, {**flags, "inputs": files, "print_output": "none", **more}, after)


def time_call(
    shell: Shell, model: Path, method: str, inputs: Arrays, count: int
) -> tuple[float, list[float]]:
    """The seconds to load the method and call it once, and those of `count` further calls."""
    reply = _execute(shell, model, method, inputs, "true", num_executions=1 + count)
    loads, calls = ([float(ms) / 1e3 for ms in p.findall(reply.log)] for p in (_LOADED, _ITERATION))
    if len(loads) != 1 or len(calls) != 1 + count:
        raise _no_figures(EXECUTOR_RUNNER, reply)
    return loads[0] + calls[0], calls[1:]


def outputs_of(shell: Shell, model: Path, method: str, inputs: Arrays, like: Arrays) -> Arrays:
    """The outputs of one call, which should have the types and shapes of `like`."""
    files = " ".join(f"scratch/output-{at}.bin" for at in range(len(like)))
    after = f"cat {files} && rm {files}"
    data = _execute(shell, model, method, inputs, after, output_file="scratch/output").output
    starts = np.cumsum([0, *(each.nbytes for each in like)])
    if len(data) != starts[-1]:
        raise RuntimeError(f"{method} returns {len(data)} bytes, not {starts[-1]}.")
    placed = zip(like, starts, strict=False)
    return [np.frombuffer(data, x.dtype, x.size, int(at)).reshape(x.shape) for x, at in placed]
