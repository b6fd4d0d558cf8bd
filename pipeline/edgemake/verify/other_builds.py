"""The stages that run a file on an older release's own wheel, on ARM64's, and on a device."""

from typing import Any

import numpy as np
import pytorch_tokenizers

from edgemake.devices.wheel import RemoteBuild
from edgemake.engine.step import Job
from edgemake.errors import VerificationError
from edgemake.formats.pte.data_file import data_beside
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime import other_builds, releases
from edgemake.runtime.native import native_output
from edgemake.runtime.signature import read_signature
from edgemake.tokenizer.files import kind_of
from edgemake.tokenizer.load import load_tokenizer
from edgemake.verify import on_device as device
from edgemake.verify.app_runtime import ARM_CPUS, OtherBuild
from edgemake.verify.distance import relative_errors
from edgemake.verify.ids import AROUND, NATIVE, TEXTS
from edgemake.verify.logits import compare, fail

_MOST_ADDED = 64
_REPORT = "report this as a fault in edgemake with the recipe"


def _run(
    job: Job[Any], build: other_builds.Build | RemoteBuild, where: str, fix: str, **more: Any
) -> dict[str, Any]:
    """Holds the prefill and the decoding to the reference, as verify does here."""
    path, reference, params = (
        job.files["model"][job.params.verification.file],
        job.files["reference"],
        job.params,
    )
    tokens, expected = np.load(reference["tokens.npy"]).tolist(), np.load(reference["logits.npy"])
    prefilled = len(tokens) - len(expected) + 1
    calls = [(tokens[:prefilled], 0), *(([tokens[i]], i) for i in range(prefilled, len(tokens)))]
    try:
        answer = build.run(model=path, data=data_beside(path), calls=calls, **more)
        figures = compare(answer["logits"], expected, job.results["reference"], params.verification)
    except RuntimeError as error:
        fail(f"{where} cannot run the file", fix, str(error))
    except VerificationError as error:
        (found,) = error.problems
        fail(f"on {where}, {found.message.partition(': ')[2]}", fix, found.detail)
    return answer | {"figures": figures}


def on_release(job: Job[OtherBuild]) -> dict[str, Any]:
    release, shipped = job.params.which, job.results.get("tokenizer", {})
    where = f"ExecuTorch {releases.OLDER[release].executorch}"
    fix = f"raise export.min_runtime, and {_REPORT}"
    request, wanted = _tokenizing(job) if shipped else ({}, [])
    answer = _run(
        job, other_builds.older_release(release), where, fix, chunk=job.params.chunk, **request
    )
    checks = [f"on {where}'s own wheel, the logits match too"]
    for text, ids, got in zip(request.get("texts", ()), wanted, answer.get("ids", ()), strict=True):
        if got != ids:
            detail = f"For {text[:200]!r} it gives {got[:20]}, not {ids[:20]}."
            fail(f"the tokenizer of {where} gives other ids than the installed one", fix, detail)
    not_checked = [f"XNNPACK's weights cache on {where}, whose wheel cannot turn it on"]
    if shipped:
        checks.append(f"the tokenizer of {where} gives the same ids")
        if answer["generated"]:
            checks[-1] += ", and its text runner generates"
        else:
            not_checked.append(f"the text runner of {where}, which its wheel lacks")
    return {"checks": checks, "not_checked": not_checked, "figures": answer["figures"]}


def _tokenizing(job: Job[OtherBuild]) -> tuple[dict[str, Any], list[list[int]]]:
    """What to ask of the older tokenizer, and the ids that the installed one gives."""
    files, name = job.files["tokenizer"], job.results["tokenizer"]["file"]
    added = list(load_tokenizer(files).added.values())[:_MOST_ADDED]
    texts, kind = [*TEXTS, *map(AROUND.format, added)], NATIVE[kind_of(name, files[name])]
    with native_output():
        (native := kind()).load(str(files[name]))
        wanted = [list(native.encode(text, 0, 0)) for text in texts]
    named = next(key for key, value in vars(pytorch_tokenizers).items() if value is kind)
    return {"tokenizer": files[name], "tokenizer_class": named, "texts": texts}, wanted


def on_arm(job: Job[OtherBuild]) -> dict[str, Any]:
    cpu = job.params.which
    if cpu == "native":
        build, where = other_builds.installed(), "this ARM64 machine"
    else:
        build = other_builds.emulated_arm(cpu)
        where = f"emulated ARM64 with {ARM_CPUS[cpu]} instructions (qemu -cpu {cpu})"
    figures = _run(job, build, where, _REPORT, chunk=job.params.chunk)["figures"]
    return {"checks": [f"on {where}, the logits match too"], "figures": figures}


def on_device(job: Job[device.DeviceCheck]) -> dict[str, Any]:
    verification, reference = job.params.verification, job.files["reference"]
    path = job.files["model"][verification.file]
    form = read_signature(read_outline(path), path)
    with device.reached(job.params.device) as (shell, where):
        if shell.device.scheme == "adb":
            inputs = form.inputs(np.load(reference["tokens.npy"])[: form.chunk], 0)
            expected = np.load(reference["logits.npy"])
            limit = compare(expected, expected, job.results["reference"], verification)[
                "worst_limit"
            ]
            return device.same_as_here(shell, where, path, {"forward": (inputs, limit)}, _distance)
        answer = _run(
            job, RemoteBuild(shell), where, device.fix_for(shell.device), chunk=form.chunk
        )
    return device.passed(where, answer["figures"])


def _distance(got: Any, wanted: Any) -> float:
    return float(relative_errors(got.astype(np.float32), wanted.astype(np.float32)).max())
