"""A recipe's entries in dvc.yaml. All else in the file stays, comments included."""

import io
import re
from pathlib import Path
from typing import Any

from edgemake.build.checking import located, read_source
from edgemake.commands.release.changes import flat
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, refuse
from edgemake.evaluate.task_files import task_paths
from edgemake.quant.auto import files_read
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT, Composed
from edgemake.recipe.keys import entry_at, plain, split_key
from edgemake.recipe.schema import Recipe
from edgemake.recipe.yaml_file import load_yaml
from edgemake.sources import Fetched, pins
from edgemake.sources.address import addresses
from edgemake.sources.records import write_text
from edgemake.tasks import get_task
from edgemake.tasks.common.examples import media_of

_MODEL_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_-]*[A-Za-z0-9])?")


def stage_name(name: str) -> str:
    return f"build-{name}"


def artifact_path(name: str) -> str:
    return f"artifacts/{name}"


def metrics_path(name: str) -> str:
    """A copy of metrics.json that git keeps, since DVC allows no output inside another."""
    return f"artifacts/{name}.metrics.json"


def check_name(name: str) -> None:
    if not _MODEL_NAME.fullmatch(name):
        message = f"{name} cannot name a model in DVC's registry"
        fix = "give a recipe's name: letters, digits, - and _, with no - or _ at either end"
        raise refuse(message, fix)


def other_files(composed: Composed) -> dict[str, Path]:
    """Recipe key -> the local file that it names, for the keys outside `source`."""
    found = {}
    for name, value in flat(plain(composed.recipe)):
        key = split_key(name)
        names_a_file = isinstance(value, str) and (entry := entry_at(key)) and entry.path
        if names_a_file and key[0] not in ("source", *OUTSIDE_THE_ARTIFACT):
            found[name] = Path(value)
    # Any other value is a name, as of a runtime.
    return {name: path for name, path in found.items() if path.is_absolute() and path.exists()}


def local_sources(composed: Composed, fetched: Fetched) -> list[Path]:
    """The folders and files on this machine that the recipe's `source` reads."""
    paths = []
    for address in addresses(composed.recipe.source):
        if address.kind == "local":
            place = Path(address.place)
            role = address.folder
            whole = place.is_dir() and not composed.root.is_relative_to(place)
            files = [f.path for name, f in fetched.files.items() if name.rpartition("/")[0] == role]
            paths += [place] if whole else files
    folders = [path for path in paths if path.is_dir()]
    return [path for path in dict.fromkeys(paths) if not set(path.parents) & set(folders)]


def _named_media(composed: Composed, recipe: Recipe, fetched: Fetched) -> list[Path]:
    """The files that a recipe's examples name. A folder of examples is a dependency already."""
    if not recipe.eval.examples or (path := Path(recipe.eval.examples)).is_dir():
        return []
    with located(composed):
        task = get_task(read_source(recipe, fetched, Store(), composed.root).task)
        return list(media_of(path, task.read_examples(path, recipe.eval.match)).values())


def _entries(composed: Composed, fetched: Fetched) -> dict[str, Any]:
    root, name = composed.root, composed.name

    def written(path: Path) -> str:
        text = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
        return text.replace("${", r"\${")

    # The package's own groups are covered by its version in the lock.
    configs = [path for path in files_read(composed) if path.is_relative_to(root)]
    configs = [path for path in configs if "site-packages" not in path.relative_to(root).parts]
    params = sorted((path for path in configs if load_yaml(path)), key=lambda p: p != composed.file)
    package = root / "pipeline" / "edgemake"  # in edgemake's own repository, its code counts too
    recipes = [each.recipe for each in composed.by_target.values()]
    deps = [
        root / pins.LOCK_NAME,
        *([package] if package.is_dir() else []),
        *(path for path in configs if path not in params),  # DVC takes no empty params file
        *(
            pins.pin_path(address, root / "pins")
            for address in addresses(composed.recipe.source)
            if pins.moving_name(address)
        ),
        *local_sources(composed, fetched),
        *(root / file for code in composed.code for file in sorted(code.files)),
        *(path for each in composed.by_target.values() for path in other_files(each).values()),
        *(path for each in recipes for path in _named_media(composed, each, fetched)),
        *sorted(task_paths([t for each in recipes for t in each.eval.tasks], root)),
    ]
    return {
        "cmd": f"edgemake track {name} --build",
        "deps": list(dict.fromkeys(map(written, deps))),
        "params": [{written(path): None} for path in params],
        "outs": [{artifact_path(name): {"persist": True}}],
        "metrics": [{metrics_path(name): {"cache": False, "persist": True}}],
    }


def _read(path: Path) -> tuple[Any, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    try:
        document = yaml.load(path.read_bytes()) if path.exists() else None
    except YAMLError as error:
        problem = Problem("this is not valid YAML", "correct it", str(error), where=str(path))
        raise InputError(problem) from None
    document = {} if document is None else document
    if not isinstance(document, dict) or not all(
        isinstance(document.get(section) or {}, dict) for section in ("stages", "artifacts")
    ):
        fix = "`stages` and `artifacts` must each map names to entries"
        raise refuse("this is not a DVC pipeline", fix, where=path)
    return yaml, document


def is_tracked(root: Path, name: str) -> bool:
    return stage_name(name) in (_read(root / "dvc.yaml")[1].get("stages") or {})


def write_stage(composed: Composed, fetched: Fetched) -> bool:
    """Make dvc.yaml say what the recipe reads and writes now. Returns whether that changed it."""
    path, name = composed.root / "dvc.yaml", composed.name
    yaml, document = _read(path)
    wanted = {
        "stages": (stage_name(name), "cmd", _entries(composed, fetched)),
        "artifacts": (name, "path", {"path": artifact_path(name), "type": "model"}),
    }
    changed = False
    for section, (title, mark, entries) in wanted.items():
        present = (document.get(section) or {}).get(title, {})
        if present and (not isinstance(present, dict) or present.get(mark) != entries[mark]):
            message = f"{section}.{title} is there already, and edgemake did not write it"
            raise refuse(message, "rename it, or the recipe", where=path)
        if stale := {key: value for key, value in entries.items() if present.get(key) != value}:
            if not document.get(section):
                document[section] = {}
            document[section].setdefault(title, {}).update(stale)
            changed = True
    if changed:
        text = io.StringIO()
        yaml.dump(document, text)
        write_text(path, text.getvalue())
    return changed
