"""The keys of a recipe that do not apply to its model's task."""

from collections.abc import Iterator, Mapping
from typing import Any

from edgemake.errors import Problem
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT, Composed
from edgemake.recipe.keys import plain
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.tasks.common.task import Task

# Any other key must keep its default, so one that is added later is refused until it is listed.
_APPLIES = (
    *(*OUTSIDE_THE_ARTIFACT, "targets", "params", "gates", "verify", "plugins", "task"),
    *(f"source.{key}" for key in ("uri", "revision", "sha256", "params", "tokenizer", "adapter")),
    *(f"quant.{key}" for key in ("scheme", "group_size", "method", "embedding", "rules")),
    *(f"export.{key}" for key in ("context_length", "external_weights", "min_runtime", "route")),
    *(f"backend.{key}" for key in ("name", "soc", "shard_mb", "compute_units", "minimum_os")),
    *("metadata.extra", "eval.enabled", "eval.examples"),
)


def _changed(
    values: Mapping[str, Any], usual: Mapping[str, Any], applying: tuple[str, ...], above: str = ""
) -> Iterator[str]:
    for name, value in values.items():
        if (key := above + name) in applying or value == usual.get(name, value):
            continue
        nested = isinstance(value, dict) and usual[name]
        yield from _changed(value, usual[name], applying, f"{key}.") if nested else [key]


def inapplicable_keys(
    composed: Composed, task: Task, of_route: tuple[str, ...]
) -> Iterator[Problem]:
    if task.KEYS is None:
        return
    recipe, usual = composed.recipe, Recipe(backend=type(composed.recipe.backend)())
    # Keys that quant=best, or a device's group such as backend=qnn, sets for a language model.
    device = not isinstance(recipe.backend, CpuOptions)
    of_groups = ["export.logits", "export.dtype", "quant.calibration"] * device
    of_groups += ["quant.classifier.bits", "quant.budget_share"]
    inherited = (key for key in of_groups if not composed.stated(key))
    for key in _changed(
        plain(recipe), plain(usual), (*_APPLIES, *task.KEYS, *of_route, *inherited)
    ):
        yield Problem(f"{key} does not apply to {task.TITLE}", "remove it", key=key)
