"""KEY=VALUE words of the command line, in Hydra's grammar but for the values of path keys."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, refuse
from edgemake.recipe.keys import entry_at
from edgemake.recipe.references import escape
from edgemake.recipe.settings import DELETE
from edgemake.recipe.yaml_file import Key, scalar

_WORD = re.compile(r"(~|\+{0,2})([\w-]+(?:[./][\w-]+)*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Word:
    """An override, split. `text` is None for ~KEY; `where` is its place, for messages."""

    key: Key
    text: str | None
    where: str

    @property
    def is_path(self) -> bool:
        entry = entry_at(self.key)
        is_list = entry and entry.item and str(self.text).startswith("[")
        return entry is not None and entry.path and not (entry.is_open or is_list)

    def error(self, message: str, fix: str, detail: str | None = None) -> InputError:
        return refuse(message, fix, detail, ".".join(self.key), self.where)


def split_override(override: str) -> Word:
    where = f"command line: {override}"
    match = _WORD.fullmatch(override)
    if not match or (match[3] is None and match[1] != "~"):
        fix = "write KEY=VALUE with no space around the =, as in quant.group_size=64"
        raise refuse(f"{override!r} is not an override", fix, where=where)
    return Word(tuple(match[2].split(".")), None if match[1] == "~" else match[3], where)


@functools.lru_cache(maxsize=4096)
def parse_value(text: str) -> Any:
    """Hydra's Override for the right side of KEY=VALUE. Raises ValueError with its complaint."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        raise ValueError(str(error).partition("\n")[0]) from error


def parse_text(word: Word) -> Any:
    """Hydra's reading of the value, which may be a sweep."""
    try:
        return parse_value(word.text or "")
    except ValueError as error:
        name = ".".join(word.key)
        fix = f"close its brackets, or if it is text, quote it: \"{name}='TEXT'\""
        raise word.error(f"the value of {name} cannot be read", fix, str(error)) from error


def value_of(word: Word) -> Any:
    text = word.text
    if text is None:
        return DELETE
    if word.is_path:
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and not Path(text).exists():
            text = text[1:-1]  # quoted for Hydra, by habit
        elif text == "null":
            return None
        return text if "${oc.env:" in text and not Path(text).exists() else escape(text)
    parsed = parse_text(word)
    if parsed.is_sweep_override():
        name = ".".join(word.key)
        fix = f"use `build -m` or `edgemake sweep` to build each, or write a list: {name}=[A,B]"
        raise word.error(f"{name} is given several values", fix)
    return parsed.value()


def spell(value: Any) -> str:
    """`value` in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spell(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    is_name = re.fullmatch(r"[\w./-]+", value, re.ASCII) and scalar(value) == value
    if is_name and not re.fullmatch(r"-?(inf|nan)", value, re.IGNORECASE):
        return value
    # Only the backslashes before a quote are escapes, and the closing quote is one too.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), value)
    return f"'{escaped}'"
