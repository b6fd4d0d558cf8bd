"""The chosen point as a recipe that extends the swept one, so that it follows later edits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgemake.errors import InputError
from edgemake.recipe.compose import Composed, Composer
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT
from edgemake.recipe.project import list_recipes
from edgemake.routes.protocol import Checked


def _differing(values: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Raises KeyError for a key of `base` that is gone, which extending cannot say."""
    if gone := base.keys() - values.keys():
        raise KeyError(gone)
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            found |= {name: inner} if (inner := _differing(value, base[name])) else {}
        elif name not in base or value != base[name]:
            found[name] = value
    return found


def _extension(composer: Composer, point: Composed) -> dict[str, Any]:
    before = composer.compose().groups
    groups = {
        section: option or "null"
        for section, option in point.groups.items()
        if option != before.get(section) and section not in OUTSIDE_THE_ARTIFACT
    }
    base = composer.compose([f"{section}={option}" for section, option in groups.items()])
    defaults = [point.name, *({f"override /{s}": point.groups[s]} for s in groups)]
    values, inherited = (each.job(resolve=False) for each in (point, base))
    for section in OUTSIDE_THE_ARTIFACT:
        values[section] = inherited[section]
    if not point.stated("eval.enabled"):  # a sweep scores by itself
        values["eval"]["enabled"] = inherited["eval"]["enabled"]
    return {"defaults": defaults, **_differing(values, inherited)}


def chosen_recipe(composer: Composer, chosen: Checked, paths: Sequence[Path]) -> dict[str, Any]:
    """For the files at `paths`. It stands alone if the swept recipe cannot be named from them."""
    point = chosen.composed
    named = list_recipes(point.root).get(point.name)
    hidden = any(path.resolve() in point.files or path.stem == point.name for path in paths)
    recipe = point.standalone()
    if named and named.resolve() == point.file and not hidden:
        with suppress(InputError, KeyError):  # the command line completed it, or removed a key
            recipe = _extension(composer, point)
    if (revision := chosen.model.fetched.revision) and revision != point.recipe.source.revision:
        recipe.setdefault("source", {})["revision"] = revision
    return recipe
