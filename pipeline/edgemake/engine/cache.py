"""Showing and trimming the store. Trimming is safe beside running builds."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgemake.engine import disk
from edgemake.engine.digests import note_path
from edgemake.engine.locks import hold
from edgemake.engine.record import DamagedError, parse_record
from edgemake.engine.session import sweep_sessions
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem

_BYTES = {"b": 1.0} | {
    f"{prefix}{suffix}": float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "w": 604800.0}
_ITEM = re.compile(r"(\w+-)?[0-9a-f]{64}")  # nothing else is ours to remove
_DOWNLOADING_SECONDS = 60  # a download written to since then may be under way
_NOTE_SECONDS = 90 * 86400


@dataclass(frozen=True)
class StageUsage:
    stage: str
    entries: int
    bytes: int


@dataclass(frozen=True)
class CacheReport:
    """The store's size after any trimming.

    `in_use` counts the entries that were not removed because a running build uses them.
    """

    root: Path
    entries: int
    bytes: int
    stages: tuple[StageUsage, ...]
    removed_entries: int
    removed_bytes: int
    in_use: int
    dry_run: bool


@dataclass(frozen=True)
class _Item:
    folder: Path
    stage: str
    size: int
    last_used: float
    busy: bool


def _quantity(value: str | float, units: Mapping[str, float], what: str, example: str) -> float:
    """A number is in the first of `units`. Text must name its unit, since a guess would delete."""
    if isinstance(value, str):
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?) *([a-z]*)", value.strip().lower())
        if match and (match[2] in units or not (match[2] or float(match[1]))):
            return float(match[1]) * units.get(match[2], 0)
    elif value >= 0:
        return value
    raise InputError(Problem(f"{value!r} is not {what}", f"give a number and a unit: {example}"))


def _statuses(folder: Path) -> list[os.stat_result]:
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found.append(Path(parent, name).lstat())
    return found


def _item(folder: Path, store: Store, pinned: set[str]) -> _Item:
    files, busy = _statuses(folder), folder.name in pinned
    if folder.parent == store.downloads:
        stage = "(downloads)"
        busy |= any(time.time() - file.st_mtime < _DOWNLOADING_SECONDS for file in files)
    else:
        try:
            stage = parse_record(disk.read_note(folder / "record.json"), folder.name).stage
        except DamagedError:
            stage = "(damaged)"
    return _Item(folder, stage, sum(file.st_size for file in files), folder.stat().st_mtime, busy)


def _items(store: Store, pinned: set[str]) -> list[_Item]:
    """Least recently used first."""
    items = []
    for folder in (*store.home.glob("entries/*"), *store.downloads.glob("*")):
        if _ITEM.fullmatch(folder.name) and folder.is_dir():
            with contextlib.suppress(FileNotFoundError):
                items.append(_item(folder, store, pinned))
    return sorted(items, key=lambda item: item.last_used)


def _choose(items: list[_Item], size: float | None, age: float | None) -> tuple[list[_Item], int]:
    """The items to remove, and how many more would go if they were not in use."""
    chosen, spared = [], 0
    total, now = sum(item.size for item in items), time.time()
    for item in items:
        too_large = size is not None and (total > size or not size)
        if too_large or (age is not None and now - item.last_used > age):
            if item.busy:
                spared += 1
            else:
                chosen.append(item)
                total -= item.size
    return chosen, spared


def _remove(item: _Item, store: Store) -> None:
    # The record goes first: an entry that is half removed reads as damaged, and is rebuilt.
    # Nothing is written, so this works on a full disk.
    for status in _statuses(item.folder):
        note_path(store.home / "digests", status).unlink(missing_ok=True)
    (item.folder / "record.json").unlink(missing_ok=True)
    disk.remove(item.folder)


def _remove_old_notes(store: Store, age: float) -> None:
    for kind in ("logs", "history", "digests", "offered"):
        for path in store.home.glob(f"{kind}/*"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > age:
                    path.unlink()


def cache(
    *,
    trim_to: str | int | None = None,
    older_than: str | float | None = None,
    clear: bool = False,
    dry_run: bool = False,
    store: Store | None = None,
) -> CacheReport:
    """Report the size of the store, after trimming it if you ask for that.

    Trimming removes the least recently used entries first. `trim_to` is a number of bytes, or a
    text such as "10GB". `older_than` is a number of seconds, or a text such as "30d".
    """
    store = store or Store()
    size = age = None
    if trim_to is not None:
        size = _quantity(trim_to, _BYTES, "a size", "500MB, 10GB or 2GiB")
    if older_than is not None:
        age = _quantity(older_than, _SECONDS, "an age", "90min, 12h, 30d or 2w")
    if clear:
        size = 0
    with store.writing("the store"), contextlib.ExitStack() as stack:
        pinned: set[str] = set()
        trimming = size is not None or age is not None
        if trimming and store.root.is_dir():
            (store.home / "sessions").mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold(store.home / "trim.lock", shared=False))
            pinned = sweep_sessions(store.home)
        items = _items(store, pinned)
        removed, spared = _choose(items, size, age)
        if trimming and not dry_run:
            for item in removed:
                _remove(item, store)
            _remove_old_notes(store, 0 if clear else _NOTE_SECONDS)
    kept = set(items) - set(removed)
    stages = [
        StageUsage(stage, len(sizes), sum(sizes))
        for stage in sorted({item.stage for item in kept})
        if (sizes := [item.size for item in kept if item.stage == stage])
    ]
    return CacheReport(
        root=store.root,
        entries=len(kept),
        bytes=sum(item.size for item in kept),
        stages=tuple(sorted(stages, key=lambda usage: -usage.bytes)),
        removed_entries=len(removed),
        removed_bytes=sum(item.size for item in removed),
        in_use=spared,
        dry_run=dry_run,
    )
