"""Writing a folder of results: all old or all new, and never over somebody else's files."""

import ctypes
import errno
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from edgemake.engine.disk import read_note
from edgemake.engine.locks import hold
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem
from edgemake.formats import manifest

Owned = Callable[[Path], Collection[str]]  # the files in a folder that an earlier run wrote
_BESIDE = {"usage_file": manifest.USAGE_NAME, "expected_file": manifest.EXPECTED_NAME}
_LISTS = (manifest.FILE_NAME, "results.json")


def artifact_files(out: Path) -> set[str]:
    """What the manifest in `out` lists, and the files that come with every manifest."""
    if manifest.read_targets(out):
        return {manifest.FILE_NAME, manifest.METRICS_NAME}
    try:
        found = manifest.read_manifest(out)
        listed = [*found["outputs"], *(n for key, n in _BESIDE.items() if found.get(key) == n)]
    except (InputError, IsADirectoryError):
        text = read_note(out / manifest.FILE_NAME)
        if not re.match(r'\{\s*"format": 1,\s*"recipe": \{', text):
            return set()
        # Ours, but damaged. Building again mends it, and what it still lists.
        listed = re.findall(r'"(\w[\w.-]*)": \{\s*"sha256"', text.partition('"outputs"')[2])
        listed += [name for key, name in _BESIDE.items() if f'"{key}"' in text]
    return {*listed, manifest.FILE_NAME, manifest.METRICS_NAME}


def with_targets(targets: Iterable[str], owned: Owned = artifact_files) -> Owned:
    """`owned`, in the folder itself and in those of its earlier targets and of `targets`."""
    coming = ["", *targets]
    return lambda out: {
        str(Path(target, name))
        for target in (*coming, *manifest.read_targets(out))
        for name in owned(out / target)
    }


def _folders(names: Iterable[str]) -> set[str]:
    return {str(parent) for name in names for parent in Path(name).parents[:-1]}


def _refuse(message: str, fix: str = "give --out a folder of its own") -> NoReturn:
    raise InputError(Problem(message, fix))


def _check_writable(out: Path) -> None:
    nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
    try:
        nearest.stat()
    except FileNotFoundError:  # a link to a folder that is yet to be made
        return _check_writable(nearest.resolve())
    except OSError as error:
        cause = "is a loop of links" if error.errno == errno.ELOOP else f"fails: {error.strerror}"
        _refuse(f"cannot write to {out}: {nearest} {cause}")
    if not nearest.is_dir():
        _refuse(f"cannot write to {out}: {nearest} is a file")
    try:
        with suppress(FileNotFoundError):
            out.stat()  # a name may be too long
        # Only trying tells, since root has every permission on /proc too.
        with TemporaryFile(dir=nearest):
            return None
    except OSError as error:
        _refuse(f"cannot write to {out}: {error.strerror} in {nearest}")


def check_destination(
    out: Path, names: Collection[str], inputs: Collection[File] = (), owned: Owned = artifact_files
) -> None:
    """Refuse a folder that cannot be written, or where `names` would replace somebody's files."""
    _check_writable(out)
    if any(file.path.parent.resolve() == out.resolve() for file in inputs):
        _refuse(f"{out} holds this build's own inputs")
    ours = owned(out)
    folders = [n for n in _folders(names) if (out / n).is_symlink() or (out / n).is_file()]
    files = [n for n in names if (out / n).is_dir() or (os.path.lexists(out / n) and n not in ours)]
    if in_the_way := folders + files:
        message = f"{out / in_the_way[0]} is in the way, and edgemake did not write it"
        _refuse(message, "move it, or give --out another folder")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(-100, a, -100, b, 2) == 0)  # AT_FDCWD, RENAME_EXCHANGE
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(a, b, 2) == 0)  # RENAME_SWAP


def _contents(out: Path, folders: Collection[str]) -> Iterator[str]:
    """What is in `out`, with each of `folders` opened."""
    for folder in (out / name for name in ("", *folders)):
        names = (str(path.relative_to(out)) for path in folder.iterdir()) if folder.is_dir() else ()
        yield from (name for name in names if name not in folders)


def _swap_in(draft: Path, out: Path, leaving: set[str], folders: set[str]) -> bool:
    """Complete the draft with what stays, and swap. Not for a folder that is in other use."""
    staying = [name for name in _contents(out, folders) if name not in leaving]
    in_use = Path.cwd().is_relative_to(out) or any((out / name).is_dir() for name in staying)
    if draft.parent == out or in_use:
        return False
    try:
        for name in staying:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(out / name, draft / name, follow_symlinks=False)
    except OSError:
        return False
    shutil.copymode(out, draft)
    return _exchange(draft, out)


def _move_in(draft: Path, out: Path, new: Collection[str], stale: Collection[str]) -> None:
    """In such an order that, wherever this is killed, the manifest lists every file of ours."""
    for name in stale:
        (out / name).unlink()
    for name in sorted(_folders(stale), reverse=True):
        with suppress(OSError):
            (out / name).rmdir()
    for name in sorted(new, key=lambda name: Path(name).name not in _LISTS):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)


def _is_there(store: Store, content: File | str, path: Path) -> bool:
    if isinstance(content, str):
        return path.is_file() and path.read_bytes() == content.encode(errors="replace")
    return path.is_file() and store.file(path).digest == content.digest


def _write(store: Store, content: File | str, path: Path, shown: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode(errors="replace"))
        else:
            store.export(content, path)
    except OSError as error:
        message = f"cannot write {shown.name}: {error.strerror}"
        fix = "free some space there, or write to another disk; the folder is as it was"
        raise EdgemakeError(Problem(message, fix, where=str(shown))) from error


def publish(
    store: Store, out: Path, contents: Mapping[str, File | str], owned: Owned = artifact_files
) -> None:
    """Write those files and texts that differ. Other `owned` files go, and any others stay.

    A name may have a folder in it.
    """
    _check_writable(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with hold(out.parent, shared=False):
        check_destination(out, contents, owned=owned)
        new = [name for name, each in contents.items() if not _is_there(store, each, out / name)]
        stale = {name for name in owned(out) if name not in contents and (out / name).is_file()}
        beside = not out.is_mount() and os.access(out.parent, os.W_OK)
        draft = (out.parent if beside else out) / f".{out.name}.edgemake-draft"
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
        if not new and not stale:
            return
        draft.mkdir()
        try:
            for name in new:
                _write(store, contents[name], draft / name, out / name)
            if not out.exists():
                draft.rename(out)
            elif not _swap_in(draft, out, {*new, *stale}, _folders([*contents, *stale])):
                _move_in(draft, out, new, stale)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
