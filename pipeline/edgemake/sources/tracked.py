"""Paths that DVC tracks. DVC is imported only when something has to be pulled."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.sources import dvc_client


def _outputs(file: Path) -> list[tuple[Path, int]]:
    """What a .dvc file or a dvc.lock tracks, with the number of files in each folder."""
    import yaml

    try:
        document = yaml.safe_load(file.read_bytes()) or {}
        stages = document.get("stages", {}).values() if file.name == "dvc.lock" else [document]
        return [
            (Path(os.path.normpath(file.parent / out["path"])), int(out.get("nfiles", 0)))
            for stage in stages
            for out in stage.get("outs", ())
        ]
    except (yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        fix = "restore it from git, or resolve its merge conflict"
        raise InputError(Problem("this file of DVC's is damaged", fix, where=str(file))) from None


def _records(path: Path) -> Iterator[Path]:
    for place in (path, *path.parents):
        if place.name:
            yield place.with_name(f"{place.name}.dvc")
        if not path.exists():  # a stage's output that is there is taken as its stage left it
            yield place / "dvc.lock"


def _pull(record: Path, top: Path, key: str) -> None:
    print(f"pulling {top.name} with DVC", file=sys.stderr)
    message = f"{top} is tracked by DVC, but could not be pulled"
    fix = "check the remote (`dvc remote list`), and that the data was pushed to it"
    with dvc_client.opened(record.parent, message, fix, key) as repo:
        top = top.parent.resolve() / top.name
        if not top.exists():
            try:
                repo.checkout([str(top)])  # needs no remote while DVC's cache has the data
            except Exception:
                repo.pull([str(top)])
            return
        # A checkout that fails deletes the whole folder, edits and all. So these are copied.
        tree = repo.dvcfs
        for name in tree.find(f"/{top.relative_to(repo.root_dir).as_posix()}", dvc_only=True):
            if not (path := Path(repo.root_dir, name.lstrip("/"))).exists():
                dvc_client.copy_checked(tree.fs, name, path, key)


def pull_missing(path: Path, key: str) -> None:
    """Bring back what is gone of `path`, if DVC tracks it. What is there stays as it is."""
    for record in filter(Path.is_file, _records(path)):
        for top, count in _outputs(record):
            if path.is_relative_to(top):
                if not path.exists() or (count and sum(len(f) for *_, f in os.walk(top)) < count):
                    _pull(record, top, key)
                return
