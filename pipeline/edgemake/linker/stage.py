"""The link stage of the backends whose parts are compiled without weights."""

import json
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgemake.checkpoint.unmerged import open_updates
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.pte.program import Blob, Program, read_program
from edgemake.graph.spec import PREPROCESSOR, ModelSpec
from edgemake.linker.assembly import Assembled
from edgemake.linker.contract import requirements
from edgemake.linker.link import Instance, Method, link
from edgemake.linker.one_call import from_the_start
from edgemake.linker.positions import is_positional, positions_part
from edgemake.linker.weights import ModelTensors, encode

ASSEMBLED, LOWERED = "part.json", "part.pte"
SETTINGS = "preprocessing.json"  # how an app prepares a clip or a picture


@dataclass(frozen=True)
class Linking:
    """A compile step's result has "slots", and "inputs" and "outputs". In those, "N" or "N:suffix"
    stands for the Nth name of the model's part, and any other name for itself."""

    spec: ModelSpec
    compiled: tuple[str, ...]  # for each of the model's parts, the name of the job's input, or ""
    context: int
    chunk: int
    constants: dict[str, Any]
    external: bool


def real_weights(tensors: ModelTensors, prefix: str, slots: Mapping[str, Any]) -> dict[str, Blob]:
    return {
        digest: encode(tensors, prefix + slot["tensor"], tuple(slot["shape"]), slot["encoding"])
        for digest, slot in slots.items()
    }


def _read(files: Mapping[str, Path]) -> Program:
    return Assembled.load(files[ASSEMBLED]) if ASSEMBLED in files else read_program(files[LOWERED])


def _bound(compiled: list[str], own: tuple[str, ...]) -> tuple[str, ...]:
    split = ((name, *name.partition(":")) for name in compiled)
    return tuple(
        own[int(n)] + colon + rest if n.isdigit() else name for name, n, colon, rest in split
    )


def _method(params: Linking, name: str, instances: list[Instance]) -> Method:
    signature, parts = params.spec.methods[name], params.spec.parts_of(name)
    if wanted := tuple(dict.fromkeys(n for i in instances for n in i.inputs if is_positional(n))):
        chunk, embedded = signature.chunk or params.chunk, parts[0].graph.nodes[0].shape
        first = positions_part(wanted, params.context, chunk, embedded)
        instances.insert(0, Instance(first, (signature.inputs[0], "input_pos"), wanted))
    if "input_pos" not in signature.inputs and any("input_pos" in i.inputs for i in instances):
        instances.insert(0, from_the_start())
    return Method(instances, signature.inputs, parts[-1].outputs)


def link_model(
    job: Job[Any],
    file: str = "model.pte",
    shared: Container[str] | None = None,
    rest: Instance | None = None,
) -> dict[str, Any]:
    """The params are a `Linking`. `rest` takes the place of all parts that were not compiled."""
    params, spec = job.params, job.params.spec
    tensors = ModelTensors(spec, open_tensors(job.files["tensors"], spec), open_updates(job.files))
    programs = {name: _read(job.files[name]) for name in set(params.compiled) - {""}}
    chains: dict[str, list[Instance]] = {name: [] for name in spec.methods}
    for part, name in zip(spec.parts, params.compiled, strict=True):
        if not name:
            chains[part.method] += [rest] if rest else []
            rest = None
            continue
        result = job.results[name]
        names = _bound(result["inputs"], part.inputs), _bound(result["outputs"], part.outputs)
        weights = real_weights(tensors, part.prefix, result["slots"])
        chains[part.method].append(Instance(programs[name], *names, weights))
    methods = {name: _method(params, name, chain) for name, chain in chains.items()}
    apart = methods.pop(PREPROCESSOR, None)
    plans = link(
        job.out / file,
        methods,
        params.constants,
        external=params.external,
        shared=shared,
        threads=job.threads,
    )
    if apart:
        plans += link(job.out / f"{PREPROCESSOR}.pte", {"forward": apart}, {})
    if settings := getattr(spec, "preprocessing", None):
        (job.out / SETTINGS).write_text(json.dumps(asdict(settings), indent=2) + "\n")
    return {"runtime": requirements(*plans), "parts": plans[0]["parts"]}
