"""What a release keeps so that it can be rebuilt: its inputs, and its calibrated results.

    kept/source.uri/model.safetensors     a folder for each recipe key that names files
    kept/code/plugins/acme.py             the project's Python files, under their own paths
    kept/stages/PLACE/...                 a folder for each calibrated output

DVC stores equal files once, so a checkpoint that it tracks already costs the remote no more.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgemake.commands.release.dvc_file import other_files
from edgemake.commands.release.trace import Trace, restore_step
from edgemake.engine import disk
from edgemake.engine.step import File, Step
from edgemake.engine.store import Store
from edgemake.sources.address import addresses

MEASURING = ("eval", "gates", "verify")  # sections that cannot change the shipped bytes


def choose(traced: Trace, target: str) -> tuple[dict[str, File], dict[str, str]]:
    """The files by their names in kept/, and each recipe key's path there."""
    composed, model = traced.plan.checked.composed, traced.plan.checked.model
    fetched, store = model.fetched, model.store
    files: dict[str, File] = {}
    paths = {}
    for address in addresses(composed.recipe.source):
        own = {
            f"{address.key}/{name.rpartition('/')[2]}": file
            for name, file in fetched.files.items()
            if name.rpartition("/")[0] == address.folder
        }
        named = f"{address.key}/{Path(address.inside or address.place).name}"
        paths[address.key] = named if named in own else address.key
        files |= own
    for key, path in other_files(composed).items():
        if not key.startswith(MEASURING):
            paths[key] = str(Path(key, target, path.name))
            files[paths[key]] = store.file(path)
    for code in composed.code:
        files |= {f"code/{name}": store.file(composed.root / name) for name in code.files}
    for place, output in traced.calibrated().items():
        files |= {f"stages/{place}/{name}": file for name, file in output.files.items()}
    return files, paths


def lay_out(files: Mapping[str, File], folder: Path, store: Store) -> None:
    disk.remove(folder)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        store.export(file, folder / name)


def stage_records(traced: Trace) -> list[dict[str, Any]]:
    """Each stage's description. A kept one also has its result, which is not in a file."""
    results = {place: output.result for place, output in traced.calibrated().items()}
    return [
        stage | ({"kept_result": results[stage["place"]]} if stage["place"] in results else {})
        for stage in traced.described()
    ]


def restores(record: Mapping[str, Any], folder: Path) -> dict[str, Step]:
    """By place, the steps that give back a release's calibrated outputs from `folder`."""
    steps = {}
    for stage in record["stages"]:
        if "kept_result" in stage:
            prefix = f"stages/{stage['place']}/"
            files = {
                name.removeprefix(prefix): File(folder / name, file["sha256"], file["bytes"])
                for name, file in record["kept"].items()
                if name.startswith(prefix)
            }
            steps[stage["place"]] = restore_step(stage["stage"], files, stage["kept_result"])
    return steps
