"""The JSON files beside a checkpoint, read within limits."""

import json
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, refuse
from edgemake.formats.sniff import read_head

MAX_JSON_BYTES = 16 << 20  # the largest configs, with every added token, have about 1 MB
MAX_DEPTH = 32


def read_bytes(name: str, path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    read_head(name, path)
    if (size := path.stat().st_size) > limit:
        message = f"{name} has {size:,} bytes; the limit for such a file is {limit:,}"
        raise refuse(message, "check that it is the right file")
    return path.read_bytes()


def parse_object(name: str, data: bytes | str, **options: Any) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        value = json.loads(data, **options)
    except json.JSONDecodeError as error:
        fix = "correct it; JSON has double quotes, no comments and no comma before a bracket"
        if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
            fix = "download or save it again: it ends too early"
        message = f"{name} is not valid JSON: {error.msg.removesuffix(' at')}"
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        detail = f"Column {error.colno} has {found!r}." if found else None
        raise refuse(message, fix, detail, where=f"{name}:{error.lineno}") from error
    except UnicodeDecodeError as error:
        raise refuse(f"{name} is not UTF-8 text", "save it as UTF-8 JSON") from error
    except RecursionError as error:
        raise _too_deep(name) from error
    except ValueError as error:
        raise refuse(f"{name} holds a number that is too long", "correct it") from error
    if not isinstance(value, dict):
        raise refuse(f"{name} is not a JSON object", 'write it as {"KEY": VALUE, …}')
    return value


def read_json(name: str, path: Path) -> dict[str, Any]:
    """Like `parse_object`, and refuses deep nesting and a key with two values."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise refuse(f"{name} gives {key} twice, with different values", "keep one")
        return found

    document = parse_object(name, read_bytes(name, path), object_pairs_hook=unique)
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (x for item in level for x in (item.values() if isinstance(item, dict) else item))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise _too_deep(name)
    return document


def _too_deep(name: str) -> InputError:
    return refuse(f"{name} nests more than {MAX_DEPTH} deep", "check that it is the right file")
