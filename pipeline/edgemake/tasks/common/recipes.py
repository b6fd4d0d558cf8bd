"""A recipe as a task reads it: the task's own defaults, and the keys that do not apply."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.backends.baked.graph import OPERATIONS
from edgemake.checkpoint.load import Checkpoint
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.evaluate.gates import check_limits, limits
from edgemake.evaluate.metrics import COMPARED, MEMORY, PREFILL, SIZE, metric_named
from edgemake.evaluate.own_task_checks import Wanted
from edgemake.formats.faults import collect
from edgemake.graph.ops import operations
from edgemake.graph.spec import TEXT_TASK, ModelSpec
from edgemake.linker.one_call import SCHEMA, TASK
from edgemake.linker.target import Target
from edgemake.quant.stage import METHODS
from edgemake.recipe.composed import OUTSIDE_THE_ARTIFACT, Composed
from edgemake.recipe.keys import plain
from edgemake.recipe.schema import Export, Recipe
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.tasks import get_task
from edgemake.tasks.common.corpus import read_pairs
from edgemake.tasks.common.protocol import MediaTask, ModelTask
from edgemake.tasks.media.examples import check_examples
from edgemake.tasks.media.planning import setup_of

# Any other key must keep its default, so one that is added later is refused until it is listed.
_APPLIES = (
    *(*OUTSIDE_THE_ARTIFACT, "targets", "params", "gates", "backend.name", "metadata.extra"),
    *(f"source.{key}" for key in ("uri", "revision", "sha256", "params", "tokenizer")),
    *(f"quant.{key}" for key in ("scheme", "group_size", "method", "embedding", "rules")),
    *(f"export.{key}" for key in ("context_length", "external_weights", "min_runtime")),
    *("eval.enabled", "eval.examples", "verify.enabled", "verify.arm"),
)

_TEXT_SCHEME = "8da4w"  # in an older project's conf/config.yaml, where it is meant for text only
_ROOM = 256  # tokens that a default context leaves beside the shortest


def _changed(
    values: Mapping[str, Any], usual: Mapping[str, Any], task: ModelTask, above: str = ""
) -> Iterator[str]:
    for name, value in values.items():
        if (key := above + name) in (*_APPLIES, *task.KEYS) or value == usual[name]:
            continue
        nested = isinstance(value, dict) and usual[name]
        yield from _changed(value, usual[name], task, f"{key}.") if nested else [key]


def why_not_measured(metric: str, task_name: str) -> tuple[str, str] | None:
    """Why a model of that task never has the metric, and the fix."""
    if task_name == TEXT_TASK:
        if metric_named(metric) not in COMPARED:
            return None
        return f"{metric} is not measured on a text model", "use kl, or another of its metrics"
    task = get_task(task_name)
    if metric_named(metric) in (*task.METRICS, SIZE, PREFILL, MEMORY):
        return None
    names = ", ".join(each.name for each in task.METRICS)
    return f"{metric} is not measured on {task.TITLE}", f"use one of {names}"


def _refusals(recipe: Recipe, task: ModelTask, spec: ModelSpec) -> Iterator[Problem]:
    if not isinstance(recipe.backend, CpuOptions):
        message = f"the {recipe.backend.name} backend cannot build {task.TITLE}"
        own = (name for name in operations(spec.parts) if name not in OPERATIONS)
        detail = f"It lacks the operations {', '.join(own)}."
        yield Problem(message, "use backend=xnnpack or backend=portable", detail, "backend.name")
        return
    for key in _changed(plain(recipe), plain(Recipe()), task):
        yield Problem(f"{key} does not apply to {task.TITLE}", "remove it", key=key)
    if recipe.quant.method not in METHODS:
        message = f"quant.method is {recipe.quant.method}, which cannot calibrate {task.TITLE}"
        yield Problem(message, f"use {' or '.join(METHODS)}", key="quant.method")
    if recipe.export.context_length < spec.shortest:
        key, fix = "export.context_length", f"set it to {spec.shortest} or more"
        yield Problem(f"{key} leaves no room for a text", fix, key=key)
    for name in sorted(recipe.metadata.extra.keys() & {TASK, SCHEMA, *spec.methods} - {"forward"}):
        key = f"metadata.extra.{name}"
        yield Problem(f"{key} is a method that edgemake writes itself", "remove it", key=key)


def _with_defaults(composed: Composed, task: ModelTask, checkpoint: Checkpoint) -> Composed:
    quant, export, groups = composed.recipe.quant, composed.recipe.export, composed.groups
    if quant.scheme == _TEXT_SCHEME and not composed.stated("quant.scheme"):
        eight_bits: dict[str, Any] = {"scheme": task.SCHEME, "group_size": None, "method": "rtn"}
        quant = replace(
            quant, **{k: v for k, v in eight_bits.items() if not composed.stated(f"quant.{k}")}
        )
        groups = {**groups, "quant": task.SCHEME}
    if not composed.stated("export.context_length"):
        usual = max(Export.context_length, 1 << (checkpoint.spec.shortest + _ROOM).bit_length())
        export = replace(export, context_length=min(checkpoint.max_context or usual, usual))
    recipe = replace(composed.recipe, quant=quant, export=export)
    return replace(composed, recipe=recipe, groups=groups)


def settle(composed: Composed, checkpoint: Checkpoint) -> Composed:
    """A text model's recipe stays as it is. Raises InputError with all that does not apply."""
    name = checkpoint.spec.task
    faults = ((key, why_not_measured(c.metric, name)) for key, c in limits(composed.recipe.gates))
    problems = [Problem(*fault, key=key) for key, fault in faults if fault]
    if name != TEXT_TASK:
        composed = _with_defaults(composed, get_task(name), checkpoint)
        problems += _refusals(composed.recipe, get_task(name), checkpoint.spec)
    if problems:
        raise InputError(*checkpoint.problems, *problems)
    return composed


def check_measuring(
    recipe: Recipe, target: Target, files: Mapping[str, Path], store: Store
) -> tuple[Wanted, list[Problem]]:
    """For these tasks, `eval.examples` has queries and their documents, clips, or pictures."""
    of_gates, of_file = check_limits(recipe.gates, recipe.eval), list[Problem]()
    if recipe.eval.examples:
        with collect(of_file):
            path = Path(recipe.eval.examples)
            if isinstance(get_task(target.spec.task), MediaTask):
                setup = setup_of(target, recipe.eval)
                return check_examples(setup, path, files, store), of_gates
            read_pairs(path)
            return Wanted(store.file(path)), of_gates
    return Wanted(), [*of_gates, *(replace(problem, key="eval.examples") for problem in of_file)]
