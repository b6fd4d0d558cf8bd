"""The schema's dataclasses, seen as a tree of keys."""

import dataclasses
import difflib
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from edgemake.recipe.schema import Recipe
from edgemake.recipe.yaml_file import Key


@dataclasses.dataclass(frozen=True)
class Entry:
    """One key of the schema."""

    hint: Any
    default: Any = None
    doc: str = ""
    minimum: float | None = None
    path: bool = False

    @functools.cached_property
    def _alternatives(self) -> tuple[Any, ...]:
        is_union = get_origin(self.hint) in (Union, types.UnionType)
        return get_args(self.hint) if is_union else (self.hint,)

    def _arguments(self, *kinds: Any) -> list[Any]:
        return [
            a for each in self._alternatives if get_origin(each) in kinds for a in get_args(each)
        ]

    @property
    def types(self) -> list[Any]:
        """What it takes besides its `choices`."""
        return [each for each in self._alternatives if get_origin(each) is not Literal]

    @property
    def choices(self) -> list[Any]:
        return self._arguments(Literal)

    @property
    def item(self) -> Any:
        """The type of its items; None if it takes no list."""
        return next(iter(self._arguments(tuple, list)), None)

    @functools.cached_property
    def keys(self) -> dict[str, "Entry"]:
        """A section's keys. Of several kinds of section, the first that has a key describes it."""
        found: dict[str, Entry] = {}
        for section in filter(dataclasses.is_dataclass, self.types):
            hints = get_type_hints(section)
            for each in dataclasses.fields(section):
                default = each.default_factory() if callable(each.default_factory) else each.default
                found.setdefault(each.name, Entry(hints[each.name], default, **each.metadata))
        return found

    @property
    def is_open(self) -> bool:
        """Whether the user names the keys under it, as under `params`."""
        return bool(self._arguments(dict))

    @property
    def holds_keys(self) -> bool:
        return self.is_open or bool(self.keys)

    def child(self, name: str) -> "Entry | None":
        """The key under it of that name or number; None where the schema says nothing of it."""
        hint = self.item if name.isdecimal() and self.item else [Any, *self._arguments(dict)][-1]
        inner = hint is not Any and dataclasses.replace(self, hint=hint, default=None)
        return inner or self.keys.get(name)


RECIPE = Entry(Recipe)
SECTIONS = [name for name, entry in RECIPE.keys.items() if entry.holds_keys]
# The section of each of edgemake's own backends.
BACKENDS = {n: s for s in RECIPE.keys["backend"].types for n in Entry(s).keys["name"].choices}


@functools.lru_cache(maxsize=4096)
def entry_at(key: Key) -> Entry | None:
    """None for a key that the schema does not declare, such as one under `params`."""
    return (above := entry_at(key[:-1])) and above.child(key[-1]) if key else RECIPE


def is_section(key: Key) -> bool:
    return bool((entry := entry_at(key)) and entry.keys)


def all_keys(section: Entry = RECIPE, prefix: Key = ()) -> Iterator[Key]:
    for name, entry in section.keys.items():
        yield (*prefix, name)
        yield from all_keys(entry, (*prefix, name))


def split_key(text: str) -> Key:
    return tuple(re.findall(r"[^.\[\]]+", text))


def is_url(text: str) -> bool:
    return "://" in text or text.startswith("dvc+")


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for a word that is none of `known`."""
    known = list(known)
    close = nearest(word, known)
    listed = f"use one of {', '.join(known)}"
    return f"did you mean {close}? Otherwise {listed}" if close else listed


def plain(value: Any) -> Any:
    """A recipe, or a part of one, as dicts and lists."""
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def map_values(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A copy of dicts and lists, with `change(key, value)` for every other value in them."""
    if isinstance(value, dict):
        return {name: map_values(item, change, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [map_values(item, change, (*key, str(i))) for i, item in enumerate(value)]
    return change(key, value)
