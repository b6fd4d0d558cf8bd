"""Pins: the commit that a branch or tag had at its first use.

A project keeps them in pins/, one file each, so that git shares them and a DVC stage depends on
its own pins only. Outside a project they are kept in the store.
"""

import re
from collections.abc import Callable
from pathlib import Path

from edgemake.engine.digests import digest_text
from edgemake.errors import InputError, Problem
from edgemake.sources.address import Address
from edgemake.sources.records import read_record, write_record

FORMAT = 1
LOCK_NAME = "edgemake.lock"
_COMMIT = re.compile("[0-9a-f]{40}")


def pin_folder(root: Path, store_root: Path) -> Path:
    in_project = (root / LOCK_NAME).exists()
    return root / "pins" if in_project else store_root / "pins"


def moving_name(address: Address) -> str | None:
    """The branch or tag that `address` follows, if it follows one."""
    if address.kind not in ("hub", "dvc") or _COMMIT.fullmatch(address.revision or ""):
        return None
    return address.revision or ("main" if address.kind == "hub" else "HEAD")


def pin_path(address: Address, folder: Path) -> Path:
    identity = f"{address.shown}@{moving_name(address)}"
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", identity.rpartition("://")[2])[-60:].strip("-")
    return folder / f"{readable}-{digest_text(identity)[:8]}.json"


def read_pin(path: Path) -> str | None:
    if not path.exists():
        return None
    record = read_record(path)
    if record.get("format") != FORMAT or not _COMMIT.fullmatch(str(record.get("commit"))):
        fix = "restore it from git, or delete it to pin the newest commit"
        raise InputError(Problem("this is not a pin that edgemake can read", fix, where=str(path)))
    return str(record["commit"])


def write_pin(address: Address, folder: Path, commit: str) -> None:
    record = {"format": FORMAT, "source": address.shown, "follows": moving_name(address)}
    write_record(pin_path(address, folder), record | {"commit": commit})


def pinned_commit(
    address: Address, folder: Path, resolve: Callable[[Address, str], str]
) -> tuple[str, list[Problem]]:
    """The commit to use. `resolve` is asked only for a name that has no pin yet."""
    name = moving_name(address)
    if name is None:
        return str(address.revision), []
    if commit := read_pin(pin_path(address, folder)):
        return commit, []
    commit = resolve(address, name)
    write_pin(address, folder, commit)
    message = f"pinned {address.shown} at {name} to {commit}"
    detail = "It stays there until `edgemake lock --source RECIPE` moves it."
    return commit, [Problem(message, detail=detail, severity="note")]
