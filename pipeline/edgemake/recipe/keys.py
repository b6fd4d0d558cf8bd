"""The schema's dataclasses, seen as a tree of keys."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from edgemake.recipe.schema import Recipe
from edgemake.recipe.yaml_file import Key


@dataclasses.dataclass(frozen=True)
class Entry:
    """One key of a section."""

    hint: Any
    default: Any
    doc: str
    minimum: float | None
    path: bool

    @property
    def is_open(self) -> bool:
        """Whether the user names the keys under it, as under `params`."""
        return value_hint(self.hint) is not None

    @property
    def holds_keys(self) -> bool:
        return self.is_open or bool(sections(self.hint))


@functools.cache
def entries(section: type) -> dict[str, Entry]:
    hints = typing.get_type_hints(section)
    return {
        field.name: Entry(
            hints[field.name],
            field.default_factory() if callable(field.default_factory) else field.default,
            field.metadata.get("doc", ""),
            field.metadata.get("minimum"),
            field.metadata.get("path", False),
        )
        for field in dataclasses.fields(section)
    }


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def sections(hint: Any) -> list[type]:
    """The dataclasses that `hint` allows. Several are told apart by their `name`."""
    return [each for each in alternatives(hint) if dataclasses.is_dataclass(each)]  # type: ignore[misc]


def choices(hint: Any) -> list[Any]:
    literals = (each for each in alternatives(hint) if typing.get_origin(each) is typing.Literal)
    return [choice for each in literals for choice in typing.get_args(each)]


def item_hint(hint: Any) -> Any:
    """The type of a list's items; None if `hint` allows no list."""
    lists = (each for each in alternatives(hint) if typing.get_origin(each) in (tuple, list))
    return next((typing.get_args(each)[0] for each in lists), None)


def value_hint(hint: Any) -> Any:
    """The type of the values whose keys the user names; None if `hint` allows no such mapping."""
    mappings = (each for each in alternatives(hint) if typing.get_origin(each) is dict)
    return next((typing.get_args(each)[1] for each in mappings), None)


@functools.lru_cache(maxsize=4096)
def entry_at(key: Key) -> Entry | None:
    """None for a key that the schema does not declare, such as one under `params`."""
    hint: Any = Recipe
    entry = None
    for name in key:
        if entry and name.isdecimal() and item_hint(hint):
            entry = dataclasses.replace(entry, hint=item_hint(hint), default=None)
        elif entry and value_hint(hint) not in (None, Any):
            entry = dataclasses.replace(entry, hint=value_hint(hint), default=None)
        else:
            entry = next((entries(s)[name] for s in sections(hint) if name in entries(s)), None)
        if entry is None:
            return None
        hint = entry.hint
    return entry


def is_section(key: Key) -> bool:
    entry = entry_at(key)
    return not key or bool(entry and sections(entry.hint))


def all_keys(hint: Any = Recipe, prefix: Key = ()) -> Iterator[Key]:
    for section in sections(hint):
        for name, entry in entries(section).items():
            yield (*prefix, name)
            yield from all_keys(entry.hint, (*prefix, name))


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
