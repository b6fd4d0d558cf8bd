"""Putting an artifact in its folder, so that the folder always holds one whole artifact."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from edgemake.engine.store import Store
from edgemake.engine.task import File
from edgemake.errors import InputError, Problem
from edgemake.formats import manifest


def _earlier_files(out: Path) -> set[str]:
    try:
        return set(manifest.read_manifest(out)["outputs"])
    except InputError:
        return set()


def check_destination(out: Path, inputs: Collection[File]) -> None:
    """Refuse, before any work, a folder where publishing would overwrite somebody's files."""
    fix, resolved = "give --out a folder of its own", out.resolve()
    if blocker := next((p for p in (out, *out.parents) if p.exists() and not p.is_dir()), None):
        raise InputError(Problem(f"cannot write the artifact to {out}: {blocker} is a file", fix))
    if any(file.path.parent.resolve() == resolved for file in inputs):
        raise InputError(Problem(f"{out} holds this build's own inputs", fix))
    found = out / manifest.FILE_NAME
    if found.is_file() and (text := found.read_bytes()) and b'"format"' not in text:
        raise InputError(Problem(f"{found} was not written by edgemake", fix))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(-100, a, -100, b, 2) == 0)  # AT_FDCWD, RENAME_EXCHANGE
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(a, b, 2) == 0)  # RENAME_SWAP


def _swap_in(draft: Path, out: Path, leaving: set[str]) -> bool:
    """Complete the draft with what stays, and swap. Not for a folder that is in other use."""
    staying = [path for path in out.iterdir() if path.name not in leaving]
    if draft.parent == out or out == Path.cwd() or any(path.is_dir() for path in staying):
        return False
    try:
        for path in staying:
            os.link(path, draft / path.name, follow_symlinks=False)
    except OSError:
        return False
    shutil.copymode(out, draft)
    return _exchange(draft, out)


def publish(store: Store, out: Path, files: Mapping[str, File], texts: Mapping[str, str]) -> None:
    """Write only what differs. Files of the previous artifact go; any others stay."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with _locked(out.parent):
        new_files = [
            name
            for name, file in files.items()
            if not (out / name).is_file() or store.file(out / name).digest != file.digest
        ]
        new_texts = [
            name
            for name, text in texts.items()
            if not (out / name).is_file() or (out / name).read_bytes() != text.encode()
        ]
        beside = not out.is_mount() and os.access(out.parent, os.W_OK)
        draft = (out.parent if beside else out) / f".{out.name}.edgemake-draft"
        shutil.rmtree(draft, ignore_errors=True)  # left by a build that was killed
        if not new_files and not new_texts:
            return
        stale = _earlier_files(out) - set(files)
        draft.mkdir()
        try:
            for name in new_files:
                store.export(files[name], draft / name)
            for name in new_texts:
                (draft / name).write_bytes(texts[name].encode())
            if not out.exists():
                draft.rename(out)
            elif not _swap_in(draft, out, {*new_files, *new_texts, *stale}):
                for name in (*new_files, *new_texts):
                    (draft / name).replace(out / name)
                for name in stale:
                    (out / name).unlink(missing_ok=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
