"""The link stage of the CPU backends."""

from dataclasses import dataclass
from typing import Any

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.task import Job
from edgemake.formats.pte.program import read_program
from edgemake.graph.spec import ModelSpec
from edgemake.linker.contract import requirements
from edgemake.linker.encodings import encode
from edgemake.linker.growth import Growth
from edgemake.linker.link import Instance, link
from edgemake.linker.weights import ModelTensors


@dataclass(frozen=True)
class Placement:
    part: str  # the name of the job's input
    prefix: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Linking:
    spec: ModelSpec
    placements: tuple[Placement, ...]
    context: int
    constants: dict[str, Any]
    external: bool


def link_model(job: Job[Linking]) -> dict[str, Any]:
    params = job.params
    tensors = ModelTensors(
        params.spec, open_tensors(job.files["tensors"], params.spec), params.context
    )
    names = {placement.part for placement in params.placements}
    parts = {name: read_program(job.files[name]["part.pte"]) for name in names}
    instances = []
    for at in params.placements:
        compiled, weights = job.results[at.part], {}
        rows = compiled.get("vocab_size")
        growth = Growth(rows, params.spec.vocab_size) if rows else None
        for digest, slot in compiled["slots"].items():
            shape = tuple(growth.extents(slot["shape"]) if growth else slot["shape"])
            weights[digest] = encode(tensors, at.prefix + slot["tensor"], shape, slot["encoding"])
        instances.append(Instance(parts[at.part], at.inputs, at.outputs, weights, growth))
    path = job.out / "model.pte"
    forward = link(path, instances, params.constants, external=params.external, threads=job.threads)
    return {"runtime": requirements(forward), "parts": forward["parts"]}
