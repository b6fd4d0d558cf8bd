"""Files and folders on this machine. What DVC tracks is pulled when it is missing."""

import difflib
from pathlib import Path

from edgemake.formats.discover import POOLING_FOLDER, TEMPLATE_FOLDER
from edgemake.sources import choice
from edgemake.sources.address import FORMS, Address
from edgemake.sources.runs import may_hold_weights
from edgemake.sources.tracked import pull_missing


def _names(folder: Path) -> list[str]:
    """The folder's files, those that DVC has yet to pull and broken links included."""
    entries = list(folder.iterdir())
    names = {entry.name.removesuffix(".dvc") for entry in entries if not entry.is_dir()}
    return sorted(names - {entry.name for entry in entries if entry.is_dir()})


def _paths(folder: Path, depth: int = 2) -> list[str]:
    """The folder's files, and those of a training run's checkpoints in it."""
    inner = [entry for entry in folder.iterdir() if depth and may_hold_weights(entry.name)]
    below = [f"{d.name}/{path}" for d in inner if d.is_dir() for path in _paths(d, depth - 1)]
    sides = (folder / POOLING_FOLDER, folder / TEMPLATE_FOLDER, *folder.glob("*_Dense"))
    for side in filter(Path.is_dir, sides):
        below += [f"{side.name}/{name}" for name in _names(side)]
    return _names(folder) + sorted(below)


def _missing(address: Address, path: Path) -> None:
    if path.is_symlink():
        address.fail(f"{path} is a link to {path.readlink()}, which is gone", "restore that file")
    near = path.parent.is_dir() and difflib.get_close_matches(
        path.name, [entry.name for entry in path.parent.iterdir()], 1
    )
    fix = f"did you mean {path.with_name(near[0])}?" if near else f"set {address.key} to {FORMS}"
    address.fail(f"{address.key} is {path}, which does not exist", fix)


def fetch(address: Address, root: Path) -> dict[str, Path]:
    path = root / Path(address.place).expanduser()
    pull_missing(path, address.key)
    if not path.exists():
        _missing(address, path)
    try:
        if path.is_dir() and address.role == "inputs":
            below = (file.relative_to(path).as_posix() for file in path.rglob("*"))
            folder, names = path, choice.from_folder(address, sorted(below))
        elif path.is_dir():
            folder, names = path, choice.from_folder(address, _paths(path))
        else:
            folder, names = path.parent, choice.with_file(address, path.name, _names(path.parent))
        for file in (folder / name for name in names):
            if not file.exists():
                pull_missing(file, address.key)
            if not file.exists():
                _missing(address, file)
            if not file.is_file():
                address.fail(f"{file} is not a regular file", "save its content to a file")
            file.open("rb").close()
    except PermissionError as error:
        address.fail(f"{error.filename} may not be read", "check its permissions")
    return {choice.name_in_set(address, name): folder / name for name in names}
