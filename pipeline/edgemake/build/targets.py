"""A recipe's targets, checked against one reading of the checkpoint and written as one folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from edgemake.build.checking import check_recipe, load_model
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import Problem
from edgemake.formats import manifest
from edgemake.recipe.composed import Composed
from edgemake.recipe.targets import each_target, of_target
from edgemake.routes.protocol import Checked

Contents = Mapping[str, File | str]


def check_targets(composed: Composed, store: Store) -> dict[str, Checked]:
    """By name; a recipe without targets has one, named "". Raises with the problems of all."""
    model = load_model(composed, store)
    return each_target(composed.by_target, lambda _, each: check_recipe(each, model))


def gathered(problems: Mapping[str, Sequence[Problem]]) -> tuple[Problem, ...]:
    """What every target has is said once, and the rest with its target's name."""
    first, *others = problems.values()
    common = [each for each in first if all(each in other for other in others)]
    own = (of_target(t, (p for p in found if p not in common)) for t, found in problems.items())
    return (*common, *(problem for found in own for problem in found))


def described(targets: Mapping[str, object]) -> dict[str, Any]:
    return {"format": manifest.TARGETS_FORMAT, "targets": list(targets)}


def joined(contents: Mapping[str, Contents], metrics: Mapping[str, Any] | None) -> Contents:
    """Each target's files in its folder, under a manifest that names them and their metrics."""
    if "" in contents:
        return contents[""]
    return {
        manifest.FILE_NAME: manifest.dump(described(contents)),
        manifest.METRICS_NAME: manifest.dump(metrics),
        **{f"{t}/{name}": each for t, files in contents.items() for name, each in files.items()},
    }
