"""The differences between two JSON objects, by dotted key."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    """None stands for a side that lacks the key."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {_brief(self.before)} -> {_brief(self.after)}"


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and len(value) == 64 and value.isalnum():
        return value[:12]
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, Mapping):
        stated = (f"{key}: {_brief(each)}" for key, each in value.items() if each is not None)
        return f"{{{', '.join(stated)}}}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", list(value) if isinstance(value, tuple) else value


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[Change, ...]:
    old, new = dict(flat(before)), dict(flat(after))
    pairs = (Change(key, old.get(key), new.get(key)) for key in old | new)
    return tuple(change for change in pairs if change.before != change.after)
