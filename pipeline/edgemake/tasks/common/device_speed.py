"""The step that times a file of any task on a device. The calls are chosen here, and sent there."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgemake.devices import timing
from edgemake.devices.address import EXECUTOR_RUNNER, LLAMA_MAIN, Device
from edgemake.devices.android import require_runner
from edgemake.devices.shell import Shell, connected
from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import EdgemakeError, Problem, refuse
from edgemake.evaluate.speed import DECODE_TOKENS, PREFILL_TOKENS, PROMPT, speed_from
from edgemake.formats.pte.outline import read_outline
from edgemake.routes.protocol import Checked, Program
from edgemake.runtime.methods import Arrays, Batch, Methods, open_methods, place_of, recorded
from edgemake.runtime.native import do_without_torch
from edgemake.runtime.open import running
from edgemake.runtime.signature import Signature, read_signature
from edgemake.tasks.common import planning
from edgemake.tasks.common.model import LoadedModel, Setup
from edgemake.tokenizer.load import load_tokenizer

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

_STAGE = Stage("speed", f"{__name__}:measure", ("executorch",), exclusive=True, local=True)
_MEMORY = 700 << 20


@dataclass(frozen=True)
class DeviceTiming:
    """A language model has no `setup`, as its file says how to call it. `run` tells runs apart."""

    device: Device
    setup: Setup | None
    run: int


def check_timing(device: Device, file_name: str, is_text: bool) -> None:
    """Raises InputError unless the device can time such a file."""
    if not file_name.endswith(".pte"):
        message = f"a device runs ExecuTorch, which cannot load {file_name}"
        raise refuse(message, "leave the device out, or use another backend")
    kind = LLAMA_MAIN if is_text else EXECUTOR_RUNNER
    require_runner(device, kind, "timing a language model" if is_text else "timing this model")


def device_speed_step(params: DeviceTiming, model: Input, own: Mapping[str, Input]) -> Step:
    """Its result has the fields of `Speed`. `own` is what a `LoadedModel` reads."""
    label, size = (model.label, model.disk) if isinstance(model, Step) else ("", 0)
    return Step(_STAGE, params, {"model": model, **own}, label, memory=_MEMORY + size)


def timing_on(device: Device, task: "Task", checked: Checked, program: Program, run: int) -> Step:
    """In place of `task.timing`."""
    own = planning.own_inputs(task, program.tokenizer, checked.model.samples)
    setup = None if task.CONVERSES else planning.setup_of(task, checked)
    return device_speed_step(DeviceTiming(device, setup, run), program.link, own)


def _of_text(form: Signature) -> timing.Workload:
    """A prefill, and steps from position 0 on. No id changes how long a call takes."""

    def call(start: int, end: int) -> timing.Call:
        count = (end - start if form.kv_cache else end) if form.dynamic else form.chunk
        ids = [at % form.vocab_size for at in range(end, end + count)]
        return "forward", form.inputs(ids, min(start, form.context_length - count))

    read, decoded = (min(n, form.context_length) for n in (PREFILL_TOKENS, DECODE_TOKENS + 1))
    reading = [call(at, min(at + form.chunk, read)) for at in range(0, read, form.chunk)]
    return timing.Workload(reading, read, [[call(at, at + 1)] for at in range(decoded)])


def _zeros(model: Path) -> Methods:
    """Outputs of the right shapes, for a file whose backend may not run on this machine."""

    def methods(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        path, name = place_of(model, method)
        found = read_outline(path).method(name)
        assert found
        return [[np.zeros(each.shape, each.dtype) for each in found.outputs] for _ in calls]

    return methods


def _of_task(setup: Setup, path: Path, files: Mapping[str, Mapping[str, Path]]) -> timing.Workload:
    runs_here = set(read_outline(path).backends) <= {"XnnpackBackend"}
    methods, log = open_methods(path) if runs_here else _zeros(path), list[Batch]()

    def taken() -> list[timing.Call]:
        """The calls since this was last asked."""
        batches, log[:] = log.copy(), []
        return [(method, inputs) for method, calls, _ in batches for inputs in calls]

    with running(path):
        do_without_torch()
        started = setup.task.workload(LoadedModel(setup, recorded(methods, log), files))
        return timing.Workload(
            taken(), started.read, [taken() for _ in started.steps(setup.context)]
        )


def _timings(job: Job[DeviceTiming], shell: Shell) -> timing.Timings:
    setup, on_android = job.params.setup, shell.device.scheme == "adb"
    path = job.files["model"]["model.pte"]
    if setup:
        run = timing.on_executor_runner if on_android else timing.on_wheel
        return run(shell, path, _of_task(setup, path, job.files))
    form = read_signature(read_outline(path), path)
    if not on_android:
        return timing.on_wheel(shell, path, _of_text(form))
    if "tokenizer" not in job.files:
        raise refuse(f"{LLAMA_MAIN} needs a tokenizer", "set source.tokenizer")
    files, room = job.files["tokenizer"], form.context_length
    tokenizer = load_tokenizer(files)
    ids = tokenizer.encode(f" {PROMPT}" * PREFILL_TOKENS)[: min(PREFILL_TOKENS, room // 2)]
    file, count = files[job.results["tokenizer"]["file"]], min(DECODE_TOKENS, room // 3)
    return timing.on_llama_main(shell, path, file, tokenizer.decode(ids), count)


def measure(job: Job[DeviceTiming]) -> dict[str, Any]:
    with connected(job.params.device) as shell:
        try:
            found = _timings(job, shell)
        except RuntimeError as error:
            fix = "check that the device has the file's backend, and enough memory"
            problem = Problem(f"{shell.device} cannot run the file", fix, str(error))
            raise EdgemakeError(problem) from None
        label, temperature = f"{found.runner} on {shell.facts()}", shell.temperature()
    measured = found.load, found.memory, found.read, found.readings, found.steps
    speed = speed_from(label, *measured, latency=bool(job.params.setup))
    busy = found.busy and round(max(found.busy, 0), 1)
    return asdict(speed) | {"busy_cores": busy, "temperature_c": temperature}
