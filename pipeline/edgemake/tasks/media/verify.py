"""The verify stage of a file of several methods. Each gets the inputs that it had in PyTorch, so
one method's rounding cannot hide another's fault."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.graph.ops import PADDED
from edgemake.graph.spec import Floats
from edgemake.runtime.native import data_file, do_without_torch
from edgemake.tasks.common import verify as shared
from edgemake.tasks.common.protocol import Setup
from edgemake.tasks.media.program import open_methods, place_of
from edgemake.tasks.media.script import ARRAYS, Answered, named_calls, read_script

_PRECISION = 1e-3  # relative error that float32 may cause


def _compare(
    calls: Sequence[Answered], outputs: Sequence[Floats], slack: float, where: str
) -> dict[str, float]:
    figures: dict[str, float] = {}
    for method in dict.fromkeys(each.method for each in calls):
        sizes, errors, noise, name = [], [], [], f"{method} in {where}"
        for call, got in zip(calls, outputs, strict=True):
            if call.method == method:
                shared.check_form(got, call.exact, name)
                # A logit that is ruled out counts for nothing, if the file rules it out too.
                free = (call.exact > PADDED / 2) | (got > PADDED / 2)
                sizes.append(shared.rms(call.exact * free))
                errors.append(shared.rms((got - call.exact) * free))
                noise.append(shared.rms((call.rounded - call.exact) * free))
        size = max(shared.rms(np.array(sizes)), 1e-20)
        relative = (np.array(each) / size for each in (errors, noise))
        found = shared.within_rounding(*relative, slack=slack, precision=_PRECISION, where=name)
        figures |= {f"{method}_{key}": value for key, value in found.items()}
    return figures


def on_other_build(job: Job[Any]) -> dict[str, Any]:
    """The params are an `OtherBuild`, whose verification is that of `verify`."""
    path, files = job.files["model"]["model.pte"], job.files["reference"]
    (build, where), calls = shared.other_build(job.params.which), read_script(files)
    script = [[*place_of(path, method), inputs] for method, inputs, *_ in named_calls(files)]
    try:
        flat = build.run(model=path, data=data_file(path), script=script, arrays=files[ARRAYS])
    except RuntimeError as error:
        shared.fail(f"{where} cannot run the file", detail=str(error))
    pieces = np.split(flat["logits"], np.cumsum([each.exact.size for each in calls[:-1]]))
    outputs = [piece.reshape(each.exact.shape) for piece, each in zip(pieces, calls, strict=True)]
    figures = _compare(calls, outputs, job.params.verification[0].task.SLACK, where)
    return {"checks": [f"on {where}, the outputs match too"], "figures": figures}


def verify(job: Job[tuple[Setup, dict[str, Any]]]) -> dict[str, Any]:
    """The params have the constant methods, as the recipe settles them."""
    (setup, constants), path = job.params, job.files["model"]["model.pte"]
    calls = read_script(job.files["reference"])
    tokenizer = job.files["tokenizer"][job.results["tokenizer"]["file"]]
    shared.check_constants(path, constants)
    with shared.in_the_runtime():
        do_without_torch()
        call = open_methods(path)
        outputs = [call(each.method, *each.inputs) for each in calls]
        figures = _compare(calls, outputs, setup.task.SLACK, "the runtime")
        checks, not_checked = setup.task.on_runner(call, setup, path, tokenizer)
    methods = ", ".join(dict.fromkeys(each.method for each in calls))
    return {
        "ran_on": "ExecuTorch's runtime, on the build machine's CPU",
        "checks": [
            f"{len(calls)} calls of {methods} match the same weights in PyTorch, "
            "with a second text from position 0",
            "the file returns its task, its ids and its context length",
            *checks,
        ],
        "not_checked": ["running on a phone", "texts as long as the context", *not_checked],
        "warnings": [],
        "figures": figures,
    }
