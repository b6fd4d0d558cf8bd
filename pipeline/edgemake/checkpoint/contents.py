"""Reads weights files of every form, and checks that a set of them is one whole checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path

from edgemake.errors import Problem, raise_errors, refuse
from edgemake.formats.discover import Files, bare, weight_names
from edgemake.formats.distcp import INDEX, is_distcp, read_distcp
from edgemake.formats.faults import collect, some
from edgemake.formats.flat.header import looks_flat
from edgemake.formats.json_file import read_json
from edgemake.formats.safetensors_file import read_safetensors
from edgemake.formats.sniff import container, excerpt, read_head
from edgemake.formats.stored import Contents, Tensor

_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\..*)")
_PARALLEL = re.compile(r"(consolidated\.)([0-9]{1,3})(\..*)")
_FETCH = "download or copy what is missing into the same folder"


def read_contents(name: str, path: Path) -> Contents:
    """One weights file, whatever it is called."""
    head = read_head(name, path)
    if looks_flat(path):  # first: a width of 640 begins as a pickle does
        from edgemake.checkpoint.llama2c_bin import read_flat_file

        return read_flat_file(name, path)
    kind = container(head)
    if kind == "safetensors":
        return read_safetensors(name, path)
    if kind in ("zip", "pickle"):
        from edgemake.formats.torch_file import read_torch

        return read_torch(name, path, zipped=kind == "zip")
    raise refuse(
        f"{name} is not a checkpoint: not safetensors, torch.save or a llama2.c .bin",
        "name the model's folder, or its weights file",
        excerpt(head),
    )


def read_shards(files: Files) -> dict[str, Contents]:
    """Each weights file among `files`. An index only says which of them must be there."""
    problems: list[Problem] = []
    shards: dict[str, Contents] = {}
    names = weight_names(files)
    if is_distcp(names):
        # The other files stand in the result for their names alone.
        return {INDEX: read_distcp(files)} | {n: Contents({}) for n in names if n != INDEX}
    expected = _expected_by_name(names)
    for name in names:
        with collect(problems):
            if container(read_head(name, files[name])) == "json":
                expected |= _expected_by_index(name, files[name])
            else:
                shards[name] = read_contents(name, files[name])
    if missing := sorted(expected - {bare(name) for name in names}):
        count = f"{len(missing)} of the checkpoint's {len(expected)} shards"
        verb = "is" if len(missing) == 1 else "are"
        problems.append(Problem(f"{count} {verb} missing: {some(missing)}", _FETCH))
    elif not shards and not problems:
        found = f"Found only {some(sorted(files), 8)}." if files else None
        fix = "name a folder or file with safetensors or torch.save weights"
        problems.append(Problem("there are no weights", fix, found))
    raise_errors(problems)
    return shards


def is_model_parallel(names: list[str]) -> bool:
    return all(_PARALLEL.fullmatch(name) for name in names)


def union(shards: Mapping[str, Contents]) -> dict[str, Tensor]:
    """The tensors of shards that each hold whole tensors."""
    tensors: dict[str, Tensor] = {}
    for name, contents in shards.items():
        if twice := sorted(tensors.keys() & contents.tensors.keys()):
            other = next(other for other in shards if twice[0] in shards[other].tensors)
            raise refuse(
                f"{other} and {name} both hold {twice[0]}, so there is more than one checkpoint",
                "name the one file to build, or move the others away",
            )
        tensors |= contents.tensors
    return tensors


def _expected_by_name(names: list[str]) -> set[str]:
    expected: set[str] = set()
    for name in map(bare, names):
        if match := _NUMBERED.fullmatch(name):
            # torchtune and transformers count from 1, a few others from 0.
            first = int(f"{match[1]}{0:0{len(match[2])}}{match[3]}" not in map(bare, names))
            numbers = range(first, first + int(match[4]))
            if not first and int(match[2]) >= int(match[4]):
                continue
        elif match := _PARALLEL.fullmatch(name):
            numbers = range(int(match[2]) + 1)
        else:
            continue
        expected |= {f"{match[1]}{i:0{len(match[2])}}{match[3]}" for i in numbers}
    return expected


def _expected_by_index(name: str, path: Path) -> set[str]:
    places = read_json(name, path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise refuse(
            f"{name} is JSON, and neither weights nor an index of shards with a weight_map",
            "name the model's folder, or its weights file",
        )
    return set(places.values())
