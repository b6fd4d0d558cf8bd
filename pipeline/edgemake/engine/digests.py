"""SHA-256 of files, remembered so that an unchanged file is read once."""

import functools
import hashlib
import os
import time
from pathlib import Path
from typing import Any

from edgemake.engine.disk import read_note, write_note
from edgemake.engine.step import File
from edgemake.errors import InputError, Problem

# A second write within one tick of the file system's clock leaves every timestamp as it was.
_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def digest_stream(stream: Any, kind: str = "sha256") -> str:
    return hashlib.file_digest(stream, kind).hexdigest()


def digest_file(path: Path, kind: str = "sha256") -> str:
    with path.open("rb") as stream:
        return digest_stream(stream, kind)


@functools.cache
def boot_id() -> str:
    return read_note(Path("/proc/sys/kernel/random/boot_id"))


def _signature(status: os.stat_result) -> str:
    # A program can set mtime back, but not ctime.
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _settle(status: os.stat_result) -> bool:
    """Whether any write from now on must change the signature. Waits a short tick out."""
    tick = _TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    remaining = status.st_ctime_ns + tick - time.time_ns()
    if 0 < remaining <= _TICK_NS:
        time.sleep(remaining / 1e9)
    return remaining <= _TICK_NS


def note_path(notes: Path, status: os.stat_result) -> Path:
    return notes / f"{status.st_dev:x}-{status.st_ino:x}"


def remember(path: Path, digest: str, notes: Path) -> None:
    """Note the digest of a file that was hashed as it was written."""
    status = path.stat()
    if _settle(status):
        write_note(
            note_path(notes, status),
            f"{digest} {digest_text(_signature(status) + digest + boot_id())}",
        )


def identify(path: Path, notes: Path, epoch: str = "") -> File:
    """The file with its digest. What was noted under another `epoch` is not trusted."""
    for _ in range(3):
        status = path.stat()
        signature, note = _signature(status), note_path(notes, status)
        digest, _, seal = read_note(note).partition(" ")
        if seal in (digest_text(signature + digest + e) for e in (epoch, boot_id())):
            return File(path, digest, status.st_size)
        settled = _settle(status)
        digest = digest_file(path)
        if _signature(path.stat()) == signature:
            if settled:
                write_note(note, f"{digest} {digest_text(signature + digest + epoch)}")
            return File(path, digest, status.st_size)
    fix = "wait for the program that writes it to finish, then try again"
    raise InputError(Problem(f"{path.name} keeps changing as it is read", fix, where=str(path)))
