"""The link stage: that of the CPU backends, with a report of what the GPU was given."""

from collections import Counter
from typing import Any

from edgemake.backends.delegation import delegation
from edgemake.engine.step import Job
from edgemake.formats.pte.program import read_program
from edgemake.linker.stage import Linking, link_model


def run(job: Job[Linking]) -> dict[str, Any]:
    runtime, delegated = link_model(job)["runtime"], Counter[str]()
    for name in job.params.compiled:
        delegated.update(job.results[name].get("delegated", {}))
    report = delegation(read_program(job.out / "model.pte").method(), delegated)
    return {"runtime": runtime | {"delegation": report}}
