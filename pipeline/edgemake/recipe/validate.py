"""Has pydantic turn values into the schema's dataclasses, and words each of its complaints."""

import functools
import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from edgemake.errors import InputError
from edgemake.plugins.code import read_code
from edgemake.plugins.registry import Plugin, defined, using
from edgemake.recipe.keys import BACKENDS, RECIPE, Entry, all_keys, is_url, nearest, suggest
from edgemake.recipe.references import UNRESOLVED
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.backend import PluginOptions
from edgemake.recipe.settings import Merged
from edgemake.recipe.yaml_file import Key, scalar

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_adapter = functools.cache(TypeAdapter)


def _unfit(merged: Merged, key: Key, value: Any, entry: Entry) -> Any:
    text = json.dumps(value, ensure_ascii=False, default=lambda _: "${…}")
    other = "a list" if entry.item else "a mapping"
    words = ["null" if each is type(None) else _NOUNS.get(each, other) for each in entry.types]
    if entry.choices:
        words.insert(0, f"one of {', '.join(map(str, entry.choices))}")
    wanted = "a path" if entry.path and str in entry.types else " or ".join(dict.fromkeys(words))
    close = isinstance(value, str) and nearest(value, map(str, entry.choices))
    fix = f"set its keys: {', '.join(entry.keys)}" if entry.keys else f"set it to {wanted}"
    message = f"is {text if len(text) <= 60 else text[:59] + '…'}, not {wanted}"
    merged.report(key, message, f"did you mean {close}?" if close else fix, entry.doc)
    return UNRESOLVED


def _unknown(merged: Merged, key: Key, section: Entry) -> None:
    *prefix, name = key
    detail = f"{'.'.join(prefix) or 'A recipe'} has the keys {', '.join(section.keys)}."
    everywhere = {each[-1]: ".".join(each) for each in sorted(all_keys(), key=len, reverse=True)}
    far = nearest(name, everywhere, cutoff=1 if nearest(name, section.keys) else 0.7)
    if far and not nearest(name, section.keys, cutoff=0.85):
        fix = f"did you mean {everywhere[far]}?"
    else:
        fix = f"did you mean {'.'.join([*prefix, nearest(name, section.keys, cutoff=0) or ''])}?"
    if key == ("hydra",):
        fix = "remove it: Hydra only composes the recipe. To declare a sweep, use sweep.over"
    takers = [each for each, options in BACKENDS.items() if name in Entry(options).keys]
    if takers and prefix == ["backend"]:
        fix = f"remove it, or choose backend={' or '.join(takers)}"
    merged.report(key, "is not a recipe key", fix, detail)


def _text(merged: Merged, key: Key, value: Any, entry: Entry) -> Any:
    """0012 keeps its spelling, and a relative path starts where it was written."""
    origin = merged.origin(key)
    if not isinstance(value, str):
        value = origin.spelling if origin.spelling and "${" not in origin.spelling else str(value)
    if value.strip() in entry.choices:
        return value.strip()
    if key == ("quant", "method") and value not in (methods := defined("method")):
        return _unfit(merged, key, value, replace(entry, hint=Literal[*entry.choices, *methods]))
    if not entry.path or is_url(value) or (key[0] == "plugins" and value.isidentifier()):
        return value
    if "\0" in value or not value.strip():
        return _unfit(merged, key, value, entry)
    return os.path.normpath(origin.folder / os.path.expanduser(value))  # noqa: PTH111


def _as_meant(merged: Merged, key: Key, value: Any, entry: Entry) -> Any:
    """Reads values as people write them: "4" is 4, none is null, and one item is a list of one."""
    is_text = str in entry.types or "none" in entry.choices
    may_be_null = type(None) in entry.types and not is_text
    if value is None or value is UNRESOLVED:
        return value
    if may_be_null and str(value).strip().lower() in ("null", "none"):
        return None
    if entry.item and not isinstance(value, list):
        value = [value]
    if isinstance(value, dict | list):
        names = value if isinstance(value, dict) else map(str, range(len(value)))
        found = {}
        for name, item in zip(names, value.values() if names is value else value, strict=True):
            if (inner := entry.child(str(name))) or not (entry.keys and names is value):
                found[name] = _as_meant(merged, (*key, str(name)), item, inner or Entry(Any))
            else:
                _unknown(merged, (*key, str(name)), entry)
        return found if names is value else [*found.values()]
    if key[:2] == ("params", "prompts") and isinstance(value, str):
        return value  # its last space counts
    is_word = key[:2] in (("params", "language"), ("params", "labels"))
    if str in entry.types or (is_word and isinstance(value, bool | str)):
        return _text(merged, key, value, entry)  # "no" is Norwegian
    if isinstance(next(iter(entry.choices), None), str):
        return str(value).strip()
    if isinstance(value, str) and value.strip() and (entry.hint is not Any or key[0] == "params"):
        value = scalar(value.strip())  # no parameter is text that looks like a number
    if entry.hint is Any or value is None:
        if isinstance(value, float) and not math.isfinite(value):
            merged.report(key, f"is {value}", "give a finite number")
        return value
    # pydantic would take true for 1, and "t" for true.
    kinds = (bool, int) if bool in entry.types else (int, float)
    if type(value) not in kinds or not abs(value) < 2**63:
        return _unfit(merged, key, value, entry)
    if entry.minimum is not None and value < entry.minimum:
        merged.report(key, f"is {value}", f"set it to {entry.minimum:g} or more")
    return int(value) if entry.choices and value == int(value) else value


def _section(merged: Merged, name: str, value: Any, entry: Entry) -> Any:
    try:
        return _adapter(entry.hint).validate_python(_as_meant(merged, (name,), value, entry))
    except ValidationError as failure:
        for error in failure.errors():
            key, inner = [name], entry
            for step in map(str, error["loc"]):  # in a union, the last step is no key
                if child := inner.child(step):
                    key, inner = [*key, step], child
            if error["input"] is not UNRESOLVED:
                value = None if error["type"] == "missing" else error["input"]
                _unfit(merged, tuple(key), value, inner)
        return entry.default


def _backend(merged: Merged, values: Any, entry: Entry) -> Any:
    """Its keys are those of the backend that it names, which may be a plugin's."""
    stated = values.get("name", entry.default.name) if isinstance(values, dict) else "xnnpack"
    if (name := str(stated).strip()) in BACKENDS:
        return _section(merged, "backend", values, replace(entry, hint=BACKENDS[name]))
    if name in (outside := defined("backend")):
        options = getattr(outside[name], "Options", PluginOptions)
        return _section(merged, "backend", values, replace(entry, hint=options))
    if stated is not UNRESOLVED:
        fix = suggest(name, [*BACKENDS, *outside])
        merged.report(
            ("backend", "name"), f"cannot be {name}, and backend has no option of that name", fix
        )
    return entry.default


def build_recipe(
    values: dict[str, Any], merged: Merged, root: Path
) -> tuple[Recipe, tuple[Plugin, ...]]:
    """Raises InputError with the problems of `merged`, and with every value that does not fit."""
    named = _section(merged, "plugins", values.get("plugins", []), RECIPE.keys["plugins"])
    sections = {"plugins": named}
    try:
        plugins = tuple(n if n.isidentifier() else read_code(Path(n), root) for n in named)
        with using(plugins):
            for name, value in values.items():
                if name not in RECIPE.keys:
                    _unknown(merged, (name,), RECIPE)
                elif name == "backend":
                    sections[name] = _backend(merged, value, RECIPE.keys[name])
                elif name != "plugins":
                    sections[name] = _section(merged, name, value, RECIPE.keys[name])
    except InputError as error:
        where = merged.origin(("plugins",)).where if named else None
        merged.problems += [replace(each, where=each.where or where) for each in error.problems]
    if merged.problems:
        raise InputError(*dict.fromkeys(merged.problems))
    return Recipe(**sections), plugins
