"""What lm-eval's tasks read on this machine, found without running or importing any of it."""

import glob
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, install_extra, refuse
from edgemake.recipe.keys import nearest

_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Suite:
    """`wanted` are names, task files and folders of them. Paths start at `folder`, in `files`."""

    wanted: tuple[str, ...]
    folder: str
    files: Mapping[str, File]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _config(path: Path) -> dict[str, Any]:
    try:
        found = yaml.load(path.read_bytes(), yaml.BaseLoader)  # strings only: no tag is followed
    except (yaml.YAMLError, RecursionError) as error:
        fix, where = "correct the task's file", str(path)
        raise refuse("this is not valid YAML", fix, str(error), where=where) from None
    return found if isinstance(found, dict) else {}


def _add_reads(path: Path, root: Path, found: set[Path]) -> None:
    """A task's file, those that it includes or groups, the Python beside it and its local data."""
    if path in found or not path.is_file():
        return
    config = _config(path)
    found |= {path, *path.parent.glob("*.py")}
    modules = (name.rpartition(".")[0] for name in _strings(config) if name.isascii())
    found |= {
        file
        for module in modules
        if module.replace(".", "").isidentifier() and len(module) < 200
        if (file := path.parent / f"{module.replace('.', '/')}.py").is_file()
    }
    others = [path.parent / name for name in _strings(config.get("include"))]
    if "group" in config:
        others += [file for file in path.parent.rglob("*") if file.suffix in _YAML]
    for other in others:
        _add_reads(Path(os.path.normpath(other)), root, found)
    options = config.get("dataset_kwargs")
    options = options if isinstance(options, dict) else {}
    folder = next(_strings(options.get("data_dir")), "")
    data = [str(Path(folder, name)) for name in _strings(options.get("data_files"))] or [folder]
    for pattern in filter(None, (*data, *_strings(config.get("dataset_path")))):
        for name in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            place = Path(os.path.normpath(root / name))
            found |= {file for file in (place, *place.rglob("*")) if file.is_file()}


def _unknown(names: Sequence[str], own: set[Path], library: Path) -> Iterator[Problem]:
    """Most tasks are named as their files are. Only for others is lm-eval's slow index made."""
    stems = {Path(name).stem.lstrip("_") for *_, files in os.walk(library) for name in files}
    if odd := [name for name in names if name not in stems]:
        from lm_eval.tasks import TaskManager

        known = TaskManager(include_path=[*{path.parent for path in own}]).all_tasks
        for name in (name for name in odd if name not in known):
            near = nearest(name, known)
            fix = f"did you mean {near}?" if near else "`lm-eval ls tasks` lists the names"
            yield Problem(f"{name} is neither a task of lm-eval nor a file", fix)


def task_paths(wanted: Sequence[str], root: Path) -> set[Path]:
    """Every local file that the tasks read. A relative path starts at `root`."""
    found: set[Path] = set()
    for each in wanted:
        path = Path(os.path.normpath(root / each))
        files = [f for f in (path, *path.rglob("*")) if f.suffix in _YAML and f.is_file()]
        if path.exists() and not any({"task", "group"} & _config(f).keys() for f in files):
            fix = "give a .yaml file that has a `task` key, or a folder of such files"
            raise refuse(f"{path} defines no task of lm-eval", fix)
        for file in files:
            _add_reads(file, root, found)
    return found


def find_suite(wanted: Sequence[str], root: Path, store: Store) -> Suite:
    library = importlib.util.find_spec("lm_eval")
    if library is None or library.origin is None:
        message = "lm-eval's tasks need the lm-eval extra, which is not installed"
        raise refuse(message, install_extra("lm-eval"))
    paths, names = task_paths(wanted, root), [n for n in wanted if not (root / n).exists()]
    own = {path for path in paths if path.suffix in _YAML}
    if names and (problems := [*_unknown(names, own, Path(library.origin).with_name("tasks"))]):
        raise InputError(*problems)
    top = Path(os.path.commonpath([root, *paths]))
    return Suite(
        tuple(each if each in names else os.path.relpath(root / each, root) for each in wanted),
        str(root.relative_to(top)),
        {str(path.relative_to(top)): store.file(path) for path in sorted(paths)},
    )
