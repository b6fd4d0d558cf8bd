"""Reads `source.adapters`, and finds what in them or in the recipe rules out one shared .ptd."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.checkpoint.load import Checkpoint, read_model
from edgemake.checkpoint.unmerged import MERGE_IT, read_updates
from edgemake.engine.step import File
from edgemake.errors import Problem
from edgemake.formats.discover import bare
from edgemake.formats.faults import collect
from edgemake.graph.adapted import Adapted
from edgemake.recipe.schema import Recipe

_KEY = "source.adapters"


@dataclass(frozen=True)
class Adapter:
    """`merged` and its `weights` are the float model, as `source.adapter` would make it."""

    spec: Adapted
    merged: Checkpoint
    weights: Mapping[str, File]


def _text_form(checkpoint: Checkpoint) -> dict[str, Any]:
    found = checkpoint.tokenizer
    return {
        "vocabulary": found and (found.size, found.plain_size),
        "chat template": found and found.settings.template,
    }


def _read(files: Mapping[str, File], recipe: Recipe, base: Checkpoint) -> Adapter:
    paths = {name: file.path for name, file in files.items()}
    merged = read_model(paths, recipe.params)
    updates = read_updates({name: paths[name] for name in merged.weight_files}, base.spec)
    spec = Adapted.of(base.spec, {name: each.down.shape[0] for name, each in updates.items()})
    return Adapter(spec, merged, {name: files[name] for name in merged.weight_files})


def _differences(merged: Checkpoint, base: Checkpoint) -> Iterator[Problem]:
    yield from (p for p in merged.problems if p.severity != "note" and p not in base.problems)
    for what, own in _text_form(merged).items():
        if own != _text_form(base)[what]:
            fix = f"set source.tokenizer to the one to ship, or {MERGE_IT}"
            yield Problem(f"it has its own {what}, and all adapters share one tokenizer", fix)


def read_adapters(
    recipe: Recipe, files: Mapping[str, File], base: Checkpoint
) -> tuple[dict[str, Adapter], list[Problem]]:
    """`files` is the file set of the recipe's `source`."""
    adapters, problems = {}, list[Problem]()
    if recipe.source.adapter or any(p.severity == "error" for p in base.problems):
        return {}, []
    common = {name: file for name, file in files.items() if not name.startswith("adapters/")}
    for name in recipe.source.adapters:
        own = {n: file for n, file in files.items() if n.startswith(f"adapters/{name}/")}
        found: list[Problem] = []
        with collect(found):
            own = {f"adapter/{bare(n)}": file for n, file in own.items()}
            adapters[name] = _read(common | own, recipe, base)
            found += _differences(adapters[name].merged, base)
        problems += (about(name, problem) for problem in found)
    return adapters, problems


def about(name: str, problem: Problem) -> Problem:
    own = problem.key in (None, "source.adapter", "source.uri")
    key = f"{_KEY}.{name}" if own else problem.key
    return replace(problem, message=f"adapter {name}: {problem.message}", key=key)


def check_adapters(
    recipe: Recipe, adapters: Mapping[str, Adapter], base: Checkpoint
) -> Iterator[Problem]:
    if not recipe.source.adapters:
        return
    one = "or build each adapter as a model of its own, with source.adapter"
    scored = "run `edgemake eval` on each NAME.pte, with its own"
    for key, is_set, why, fix in (
        ("source.adapter", recipe.source.adapter, "is merged", "move it into source.adapters"),
        (
            "backend.name",
            recipe.backend.name not in ("xnnpack", "portable"),
            f"is {recipe.backend.name}, which has no weights in a .ptd",
            "use xnnpack or portable",
        ),
        ("export.link", not recipe.export.link, "is false, so no .ptd is written", "remove it"),
        (
            "quant.method",
            recipe.quant.method == "guided",
            "is guided, which transforms the matrices that the adapters were trained beside",
            "use quant.method=gptq",
        ),
        (
            "quant.budget_mb",
            recipe.quant.budget_mb is not None,
            "leaves no room for an adapter",
            "choose the widths with quant.rules",
        ),
        ("eval.examples", recipe.eval.examples, "has one task's answers", f"{scored} --examples"),
        ("eval.tasks", recipe.eval.tasks, "scores one file", f"{scored} --tasks"),
    ):
        if is_set:
            yield Problem(f"{_KEY} cannot go with {key}: it {why}", f"{fix}; {one}", key=key)
    for name, adapter in adapters.items():
        for key in ("bos_id", "eos_ids"):
            own, shared = getattr(adapter.merged, key), getattr(base, key)
            if own != shared and getattr(recipe.metadata, key) in (None, ()):
                message = f"it has {key} {own}, and the base model {shared}"
                fix = f"set metadata.{key} for all of them, or {MERGE_IT}"
                yield about(name, Problem(message, fix))
