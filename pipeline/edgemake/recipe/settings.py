"""Values on their way into a recipe, each with the place that it came from, and their merging."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgemake.errors import Problem, refuse
from edgemake.recipe.keys import entry_at, is_section
from edgemake.recipe.yaml_file import MAX_DEPTH, Key

DELETE = ...  # the value of ~KEY
MAX_KEYS = 5000


@dataclass(frozen=True)
class Origin:
    where: str
    folder: Path  # where a relative path starts
    stated: bool  # by a recipe or the command line, not by a group
    spelling: str | None = None


@dataclass(frozen=True)
class Setting:
    """One value. `inner` has the origins of what a list holds, by their keys within it."""

    key: Key
    value: Any
    origin: Origin
    inner: Mapping[Key, Origin] = field(default_factory=dict)


def leaves(value: Any, key: Key = (), written: Key = ()) -> Iterator[tuple[Key, Key, Any]]:
    """Each value that is no mapping, with its key and its key as written, where a.b is one name."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            parts = str(name).split(".") if is_section(key) else [str(name)]
            yield from leaves(item, (*key, *parts), (*written, str(name)))
    elif not (value in (None, {}) and (entry := entry_at(key)) and entry.holds_keys):
        yield key, written, value


def _without_deleted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_deleted(item) for name, item in value.items() if item is not DELETE}
    is_list = isinstance(value, list)
    return [_without_deleted(item) for item in value if item is not DELETE] if is_list else value


class Merged:
    """What settings come to, earliest first. A mapping's origin is that of its last setting."""

    def __init__(self, settings: Sequence[Setting], problems: list[Problem]) -> None:
        self.data: dict[str, Any] = {}
        self.origins: dict[Key, Origin] = {}
        self.problems = problems
        self._strays: dict[Key, Origin] = {}  # items that their lists do not have
        for count, setting in enumerate(settings):
            if count == MAX_KEYS or len(setting.key) > MAX_DEPTH:
                fault = f"are more than {MAX_KEYS:,}, or nest more than {MAX_DEPTH} deep"
                where = setting.origin.where
                raise refuse(f"the recipe's keys {fault}", "use fewer", where=where)
            self._set(setting)
        self.data = _without_deleted(self.data)
        for key, origin in self._strays.items():
            if self.origins.get(key) is origin:  # else a later setting has replaced the list
                self.report(key, "is not in its list", "count from 0, or set the whole list")

    def _set(self, setting: Setting) -> None:
        key = setting.key
        holder: Any = self.data
        for size, name in enumerate(key, 1):
            is_item = isinstance(holder, list)
            if is_item and name not in map(str, range(len(holder))):
                self.origins[key[:size]] = self._strays[key[:size]] = setting.origin
                return
            place = int(name) if is_item else name
            old = holder[place] if is_item else holder.get(name, DELETE)
            holds = isinstance(old, dict | list)
            if setting.value is DELETE and (old is DELETE or (size < len(key) and not holds)):
                return
            if size == len(key) or not holds:
                holder[place] = copy.deepcopy(setting.value) if size == len(key) else {}
            holder = holder[place]
        if holds:
            self.origins = {k: each for k, each in self.origins.items() if k[: len(key)] != key}
        self.origins |= {key[:size]: setting.origin for size in range(1, len(key) + 1)}
        self.origins |= {key + inner: origin for inner, origin in setting.inner.items()}

    def origin(self, key: Key) -> Origin:
        """Of a key that is in `data`."""
        return self.origins.get(key) or self.origin(key[:-1])

    def report(self, key: Key, message: str, fix: str, detail: str | None = None) -> None:
        name, where = ".".join(key), self.origin(key).where
        self.problems.append(Problem(f"{name} {message}", fix, detail, name, where))
