"""The keys of a recipe that do not apply to its model's task."""

from collections.abc import Iterator, Mapping
from typing import Any

from edgemake.errors import Problem
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT
from edgemake.recipe.keys import plain
from edgemake.recipe.schema import Recipe
from edgemake.tasks.common.task import Task

# Any other key must keep its default, so one that is added later is refused until it is listed.
_APPLIES = (
    *(*OUTSIDE_THE_ARTIFACT, "targets", "params", "gates", "verify", "plugins", "task"),
    *(f"source.{key}" for key in ("uri", "revision", "sha256", "params", "tokenizer", "adapter")),
    *(f"quant.{key}" for key in ("scheme", "group_size", "method", "embedding", "rules")),
    *(f"export.{key}" for key in ("context_length", "external_weights", "min_runtime")),
    *("backend.name", "metadata.extra", "eval.enabled", "eval.examples"),
)


def _changed(
    values: Mapping[str, Any], usual: Mapping[str, Any], applying: tuple[str, ...], above: str = ""
) -> Iterator[str]:
    for name, value in values.items():
        if (key := above + name) in applying or value == usual.get(name, value):
            continue
        nested = isinstance(value, dict) and usual[name]
        yield from _changed(value, usual[name], applying, f"{key}.") if nested else [key]


def inapplicable_keys(recipe: Recipe, task: Task) -> Iterator[Problem]:
    if task.KEYS is None:
        return
    usual = Recipe(backend=type(recipe.backend)())
    for key in _changed(plain(recipe), plain(usual), (*_APPLIES, *task.KEYS)):
        yield Problem(f"{key} does not apply to {task.TITLE}", "remove it", key=key)
