"""Verify records a task's calls on the reference, and replays them on the file.

Each call gets the inputs that it had in PyTorch, so one method's rounding cannot hide another's
fault.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.devices.wheel import RemoteBuild
from edgemake.engine.step import Job
from edgemake.errors import REPORT, fail
from edgemake.formats.pte.data_file import data_beside
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime import other_builds, releases
from edgemake.runtime.methods import Arrays, Batch, open_methods, place_of, recorded
from edgemake.runtime.native import do_without_torch, native_output
from edgemake.tasks.common.expected import case_of, misses
from edgemake.tasks.common.model import LoadedModel
from edgemake.tasks.common.planning import RecordParams, VerifyParams
from edgemake.verify import on_device as device
from edgemake.verify.app_runtime import ARM_CPUS

_ARRAYS, _CALLS = "arrays.npz", "calls.json"
_WORST = 4.0


@dataclass(frozen=True)
class Call:
    """`rounded` are the outputs with the runtime's rounding of activations."""

    method: str
    inputs: Arrays
    exact: Arrays
    rounded: Arrays


def rms(values: Any) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean())) if np.size(values) else 0.0


def _probed(job: Job[RecordParams]) -> tuple[list[Batch], Any]:
    """The task's calls on the reference, batch by batch, with their outputs; and expected.json."""
    setup = job.params.setup
    exact = job.params.exact.open(job.files["weights"])
    batches = list[Batch]()

    def recalling(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        """An encoder takes seconds, and the probe has given it the same clip or picture."""
        for name, (inputs, *_), outputs in batches if method.endswith("encoder") else ():
            if name == method and all(map(np.array_equal, inputs, calls[0])):
                return outputs
        return exact(method, calls)

    setup.task.probe(LoadedModel(setup, recorded(exact, batches), job.files))
    usual = rms([rms(each[0]) for _, _, outputs in batches for each in outputs])
    return batches, case_of(LoadedModel(setup, recalling, job.files), job.params.system, usual)


def record(job: Job[RecordParams]) -> dict[str, Any]:
    params, (batches, case) = job.params, _probed(job)
    again = params.rounded and params.rounded.open(job.files["weights"])
    arrays: dict[int, tuple[str, Any]] = {}  # one that many calls take is stored once

    def named(given: Arrays) -> list[str]:
        return [arrays.setdefault(id(each), (str(len(arrays)), each))[0] for each in given]

    rows = [
        [method, *map(named, call)]
        for method, calls, outputs in batches
        for call in zip(calls, outputs, again(method, calls) if again else outputs, strict=True)
    ]
    np.savez(job.out / _ARRAYS, **dict(arrays.values()))
    (job.out / _CALLS).write_text(json.dumps(rows))
    return {"expected": case}


def _read_calls(files: Mapping[str, Path]) -> list[Call]:
    with np.load(files[_ARRAYS]) as stored:
        arrays = dict(stored)
    return [
        Call(method, *([arrays[name] for name in names] for names in named))
        for method, *named in json.loads(files[_CALLS].read_bytes())
    ]


def _check_form(got: Arrays, exact: Arrays, where: str, fix: str) -> None:
    if not all(np.isfinite(each).all() for each in exact):
        fail("these weights overflow even in float32", "check the checkpoint and its params")
    found, wanted = (", ".join(f"{x.dtype} {x.shape}" for x in each) for each in (got, exact))
    if found != wanted:
        fail(f"the outputs of {where} are {found}, not {wanted}")
    if not all(np.isfinite(each).all() for each in got):
        fail(f"the outputs of {where} hold NaN or infinity", fix)


def _compare(
    params: VerifyParams, calls: Sequence[Call], outputs: Sequence[Arrays], runtime: str
) -> dict[str, float]:
    """Each output's relative error in the runtime is held to what rounding makes it in PyTorch."""
    task, precision, title = params.setup.task, params.precision, params.reference_title
    fix = REPORT if precision == task.PRECISION else "use export.dtype=fp32"
    fix = params.precision_fix or fix
    measured: dict[tuple[str, int], list[list[float]]] = {}
    for call, got in zip(calls, outputs, strict=True):
        _check_form(got, call.exact, f"{call.method} in {runtime}", fix)
        for at, three in enumerate(zip(got, call.exact, call.rounded, strict=True)):
            ours, exact, rounded = (each.astype(np.float64) for each in three)
            counts = (exact > task.RULED_OUT) | (ours > task.RULED_OUT)
            sizes = [rms(each * counts) for each in (exact, ours - exact, rounded - exact)]
            measured.setdefault((call.method, at), []).append(sizes)
    figures: dict[str, float] = {}
    for (method, at), rows in measured.items():
        sizes, errors, noise = np.transpose(rows) / max(rms([row[0] for row in rows]), 1e-20)
        found = {
            "typical": (rms(errors), task.SLACK * rms(noise) + precision),
            "worst": (errors.max(), _WORST * (noise.max() + precision)),
        }
        for kind, (error, limit) in found.items():
            if error > limit:
                message = f"the outputs of {method} in {runtime} are not those of {title}"
                detail = f"The {kind} relative error is {error:.3g}; rounding explains {limit:.3g}."
                fail(message, fix, detail)
            name = f"{method}_{at}_{kind}" if at else f"{method}_{kind}"
            figures |= {f"{name}_error": float(error), f"{name}_limit": float(limit)}
    return figures


def _check_constants(path: Path, constants: Mapping[str, Any]) -> None:
    found = read_outline(path).metadata
    for name, expected in constants.items():
        if np.ravel(found.get(name, ())).tolist() != np.ravel(expected).tolist():
            fail(f"{name} returns {found.get(name)}, not {expected}")


@contextmanager
def _in_the_runtime() -> Iterator[None]:
    try:
        with native_output():
            yield
    except RuntimeError as error:
        printed = "\n".join(getattr(error, "__notes__", ())).strip().splitlines()[-5:]
        fail("ExecuTorch cannot run the file", detail="\n".join([str(error), *printed]))


def _other_build(which: str) -> tuple[other_builds.Build, str]:
    """A release, an emulated processor or this one, and its name in a sentence."""
    if which in releases.OLDER:
        where = f"ExecuTorch {releases.OLDER[which].executorch}'s own wheel"
        return other_builds.older_release(which), where
    if which in ARM_CPUS:
        where = f"emulated ARM64 with {ARM_CPUS[which]} instructions"
        return other_builds.emulated_arm(which), where
    return other_builds.installed(), "this ARM64 machine"


def _replay(job: Job[Any], build: other_builds.Build | RemoteBuild, where: str) -> dict[str, float]:
    path, files = job.files["model"]["model.pte"], job.files["reference"]
    calls, named = _read_calls(files), json.loads(files[_CALLS].read_bytes())
    script = [[*place_of(path, method), inputs] for method, inputs, *_ in named]
    try:
        flat = build.run(model=path, data=data_beside(path), script=script, arrays=files[_ARRAYS])
    except RuntimeError as error:
        fail(f"{where} cannot run the file", detail=str(error))
    ends = np.cumsum([each.size for call in calls for each in call.exact])
    pieces: Iterator[NDArray[Any]] = iter(np.split(flat["logits"], ends[:-1]))
    outputs = [[next(pieces).astype(x.dtype).reshape(x.shape) for x in c.exact] for c in calls]
    return _compare(job.params.verification, calls, outputs, where)


def on_other_build(job: Job[Any]) -> dict[str, Any]:
    """The params are an `OtherBuild`, whose verification is a `VerifyParams`."""
    build, where = _other_build(job.params.which)
    return {"checks": [f"on {where}, the outputs match too"], "figures": _replay(job, build, where)}


def _first_calls(params: VerifyParams, calls: Sequence[Call]) -> dict[str, tuple[Arrays, float]]:
    """Each method's longest inputs at position 0, and the error that rounding explains."""

    def rank(inputs: Arrays) -> tuple[bool, int]:
        is_later = any(x.shape == (1,) and x.dtype == np.int64 and x[0] for x in inputs)
        return not is_later, sum(x.size for x in inputs)

    found = {}
    for method in dict.fromkeys(each.method for each in calls):
        own = [each for each in calls if each.method == method]
        figures = _compare(params, own, [each.exact for each in own], "PyTorch")
        found[method] = max((each.inputs for each in own), key=rank), max(figures.values())
    return found


def on_device(job: Job[device.DeviceCheck]) -> dict[str, Any]:
    params = job.params.verification

    def distance(got: Any, wanted: Any) -> float:
        counts = np.maximum(got, wanted) > params.setup.task.RULED_OUT
        return rms((got.astype(np.float64) - wanted) * counts) / max(rms(wanted * counts), 1e-20)

    with device.reached(job.params.device) as (shell, where):
        if shell.device.scheme == "ssh":
            return device.passed(where, _replay(job, RemoteBuild(shell), where))
        calls = _first_calls(params, _read_calls(job.files["reference"]))
        return device.same_as_here(shell, where, job.files["model"]["model.pte"], calls, distance)


def verify(job: Job[VerifyParams]) -> dict[str, Any]:
    params, path = job.params, job.files["model"]["model.pte"]
    calls = _read_calls(job.files["reference"])
    _check_constants(path, params.constants)
    with _in_the_runtime():
        do_without_torch()
        model = LoadedModel(params.setup, open_methods(path), job.files)
        outputs = [model.outputs(each.method, *each.inputs) for each in calls]
        figures = _compare(params, calls, outputs, "the runtime")
        limit = max(value for name, value in figures.items() if name.endswith("worst_limit"))
        checks, not_checked = params.setup.task.check_file(model, path, limit)
        missed = misses(job.results["reference"]["expected"], model)
    methods = ", ".join(dict.fromkeys(each.method for each in calls))
    return {
        "ran_on": "ExecuTorch's runtime, on the build machine's CPU",
        "checks": [
            f"{len(calls)} calls of {methods} match {params.reference_title}",
            *["the file returns its task and its other constants"] * bool(params.constants),
            *checks,
        ],
        "not_checked": ["running on a phone", *not_checked],
        "warnings": missed,
        "figures": figures,
    }
