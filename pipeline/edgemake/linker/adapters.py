"""Links a model into model.pte and model.ptd, and each adapter into a .pte that reads that .ptd."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.engine.step import Job, Step
from edgemake.formats.pte.data_file import SHARED, read_data_file
from edgemake.linker.stage import Linking, link_model


@dataclass(frozen=True)
class LinkingAdapters:
    """By file name. An adapter's inputs are the job's that are called "FILE INPUT"."""

    base: Linking
    adapters: dict[str, Linking]


def link_together(base: Step, adapters: Mapping[str, Step], extra_bytes: int) -> Step:
    """One step in place of these link steps. Its result has each adapter's under "adapters"."""
    params = LinkingAdapters(base.params, {file: step.params for file, step in adapters.items()})
    inputs = {f"{file} {n}": each for file, t in adapters.items() for n, each in t.inputs.items()}
    return replace(
        base,
        stage=replace(base.stage, run=f"{__name__}:link_adapters"),
        params=params,
        inputs={**base.inputs, **inputs},
        disk=base.disk + extra_bytes,
    )


def _own(inputs: Mapping[str, Any], file: str) -> dict[str, Any]:
    named = ((name.partition(" "), value) for name, value in inputs.items())
    return {name: value for (owner, _, name), value in named if owner == file}


def link_adapters(job: Job[LinkingAdapters]) -> dict[str, Any]:
    def job_of(params: Linking, files: Mapping[str, Any], results: Any) -> Job[Linking]:
        return Job(params, files, results, job.out, job.progress, job.threads)

    result = link_model(job_of(job.params.base, job.files, job.results))
    shared = read_data_file(job.out / SHARED).entries.keys()
    adapters = {
        file: link_model(
            job_of(params, _own(job.files, file), _own(job.results, file)), file, shared
        )
        for file, params in job.params.adapters.items()
    }
    return result | {"adapters": adapters}
