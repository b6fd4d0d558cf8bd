"""Has pydantic turn values into the schema's dataclasses, and words each of its complaints."""

import json
import math
import os
from typing import Any

from pydantic_core import ErrorDetails, ValidationError

from edgemake.errors import InputError
from edgemake.recipe.keys import (
    all_keys,
    alternatives,
    choices,
    entries,
    entry_at,
    is_url,
    item_hint,
    map_values,
    nearest,
    sections,
    suggest,
)
from edgemake.recipe.references import UNRESOLVED
from edgemake.recipe.rules import TAG, validator
from edgemake.recipe.schema import Recipe
from edgemake.recipe.traced import Traced
from edgemake.recipe.yaml_file import Key, scalar

__all__ = ["build_recipe", "describe", "is_url"]

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def describe(hint: Any) -> str:
    """What a key takes, in words."""
    words = []
    for each in alternatives(hint):
        if choices(each):
            words.append("one of " + ", ".join(map(str, choices(each))))
        elif item_hint(each):
            words.append("a list")
        else:
            words.append("null" if each is type(None) else _NOUNS.get(each, "a mapping"))
    return " or ".join(dict.fromkeys(words))


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=lambda _: "${…}")
    return text if len(text) <= 60 else text[:59] + "…"


def _as_meant(traced: Traced, key: Key, value: Any) -> Any:
    """What takes the value's origin: 0012 for a key of text, and where a path starts."""
    entry = entry_at(key)
    if entry is None:
        if key == ("params", "language"):  # "no" is Norwegian
            return traced.origin(key).spelling or value if isinstance(value, bool) else value
        if key[0] == "params" and isinstance(value, str) and value.strip():
            value = scalar(value.strip())  # no parameter is text that looks like a number
        if isinstance(value, float) and not math.isfinite(value):
            traced.report(key, f"is {value}", "give a finite number")
        return value
    if str not in alternatives(item_hint(entry.hint) or entry.hint):
        return value
    origin = traced.origin(key)
    if isinstance(value, int | float):
        value = origin.spelling if origin.spelling and "${" not in origin.spelling else str(value)
    if not (entry.path and isinstance(value, str)) or is_url(value) or "\0" in value:
        return value
    if value.strip() in ("", *choices(entry.hint)):
        return value.strip()
    return os.path.normpath(origin.folder / os.path.expanduser(value))  # noqa: PTH111


def _names(section: type) -> list[str]:
    return choices(entries(section)["name"].hint)


def _unknown(key: Key, section: type, others: list[type]) -> tuple[str, ...]:
    *prefix, name = key
    own = list(entries(section))
    if not prefix and name == "hydra":
        fix = "remove it; to declare a sweep, use sweep.over"
        return "is not a recipe key: Hydra only composes the recipe", fix
    detail = f"{'.'.join(prefix) or 'A recipe'} has the keys {', '.join(own)}."
    if takers := [other for other in others if name in entries(other)]:
        names = " or ".join(each for other in takers for each in _names(other))
        return (
            f"is a key of {names} only",
            f"remove it, or choose {'.'.join(prefix)}={names}",
            detail,
        )
    everywhere = sorted(all_keys(), key=len, reverse=True)
    elsewhere = {each[-1]: ".".join(each) for each in everywhere}
    close = nearest(name, own)
    if name in elsewhere and not nearest(name, own, cutoff=0.85):
        best = elsewhere[name]
    elif not close and (far := nearest(name, elsewhere, cutoff=0.7)):
        best = elsewhere[far]
    else:
        best = ".".join([*prefix, close or nearest(name, own, cutoff=0) or ""])
    return "is not a recipe key", f"did you mean {best}?", detail


def _explain(error: ErrorDetails, values: dict[str, Any]) -> tuple[Any, ...]:
    """The key at fault, what is wrong with it, the fix, and perhaps a detail."""
    steps = [str(step) for step in error["loc"]]
    full = tuple(step for step in steps if not step.startswith(TAG))
    key: Key = ()
    value: Any = values
    for name in full:  # a list of one may have been written as its item
        if isinstance(value, list) or (isinstance(value, dict) and name in value):
            key, value = (*key, name), value[int(name)] if isinstance(value, list) else value[name]
    above = entry_at(full[:-1])
    options: list[type] = sections(above.hint) if above else [Recipe]
    tags = {step.removeprefix(TAG) for step in steps[-2:] if step.startswith(TAG)}
    named = [each for each in options if len(options) == 1 or tags & {*_names(each)}]
    if error["type"] == "extra_forbidden":
        return key, *_unknown(key, named[0], options)
    if UNRESOLVED is (value.get("name") if error["type"] == "union_tag_invalid" else value):
        return ()
    entry = (named and entries(named[0]).get(full[-1])) or entry_at(full)
    assert entry
    if error["type"] == "union_tag_invalid":
        names = [name for each in sections(entry.hint) for name in _names(each)]
        return (*key, "name"), f"cannot be {value['name']}", suggest(str(value["name"]), names)
    if error["type"] == "greater_than_equal" and math.isfinite(error["input"]):
        return key, f"is {value}", f"set it to {entry.minimum:g} or more"
    if entry.path and isinstance(value, str) and str in alternatives(entry.hint):
        return key, f"is {_quoted(value)}, not a path", "give a path, or null"
    fix = f"set it to {describe(entry.hint)}"
    if isinstance(value, str) and (close := nearest(value, map(str, choices(entry.hint)))):
        fix = f"did you mean {close}?"
    elif kinds := sections(entry.hint):
        fix = f"set its keys: {', '.join(entries(kinds[0]))}"
    return key, f"is {_quoted(value)}, not {describe(entry.hint)}", fix, entry.doc


def build_recipe(values: dict[str, Any], traced: Traced) -> Recipe:
    """Raises InputError with the problems of `traced`, and with every value that does not fit."""
    values = map_values(values, lambda key, value: _as_meant(traced, key, value))
    try:
        recipe: Recipe = validator().validate_python(values)
    except ValidationError as failure:
        found = filter(None, (_explain(error, values) for error in failure.errors()))
        order = {key: place for place, key in enumerate(traced.origins)}
        for key, *words in sorted(found, key=lambda each: order.get(each[0], len(order))):
            traced.report(key, *words)
    if traced.problems:
        raise InputError(*dict.fromkeys(traced.problems))
    return recipe
