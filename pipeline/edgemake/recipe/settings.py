"""Values on their way into a recipe, each with the place that it came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgemake.recipe.keys import entry_at, is_section
from edgemake.recipe.yaml_file import Key

DELETE = ...  # the value of ~KEY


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
    elif not (value in (None, {}) and _holds_keys(key)):
        yield key, written, value


def _holds_keys(key: Key) -> bool:
    entry = entry_at(key)
    return entry.holds_keys if entry else not key
