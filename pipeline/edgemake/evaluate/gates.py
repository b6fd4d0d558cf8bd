"""The limits that a recipe sets on its artifact, and the warning of a large loss."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from edgemake.errors import Problem
from edgemake.evaluate.metrics import (
    ACCURACY,
    ANSWERED,
    COMPARED,
    CONSTRAINT_FORM,
    COSINE,
    DROPPED_MASS,
    METRICS,
    SCORED,
    SIZE,
    TIMED,
    Constraint,
    is_task_metric,
    metric_named,
    of_own_task,
    parse_constraint,
)
from edgemake.formats.pte.data_file import data_beside
from edgemake.inspection.verdict import run_gate
from edgemake.recipe.keys import suggest
from edgemake.recipe.schema import Recipe, Vocabulary
from edgemake.recipe.schema.evaluation import Eval, Gates

_WIDER = "give the model more bits, with quant=8da8w or quant=none"
_MORE_BITS = "give the model more bits, or a calibrated method such as quant=best"
_SUBJECTS = {"size_mb": "the model's size", "kl": "KL from the float model"}
# Each lies between what 8-bit and 4-bit weights cost the small bundled models.
_FINE = (
    Constraint("kl", "<=", 0.1),
    Constraint("answer_kl", "<=", 0.1),
    Constraint("cosine", ">=", 0.98),
    Constraint("score_shift", "<=", 0.1),
    Constraint("wer_to_float", "<=", 0.1),
    Constraint("relative_error", "<=", 0.1),
    Constraint("agreement", ">=", 0.9),
)
_MOST_DROPPED = 0.1
_WIDER_SCHEME = {"8da4w": "8da8w", "qc4w": "8da8w", "8a8w": "8da8w", "4w": "8w", "16a4w": "16a8w"}


def limits(gates: Gates) -> list[tuple[str, Constraint]]:
    """Each with its key. The key max_kl limits the metric kl."""
    found = [
        (f"gates.{key}", Constraint(key[4:], {"max_": "<=", "min_": ">="}[key[:4]], limit))
        for key, limit in vars(gates).items()
        if key.startswith(("max_", "min_")) and limit is not None
    ]
    return found + [("gates.require", c) for c in map(parse_constraint, gates.require) if c]


def why_unmeasured(name: str, settings: Eval) -> tuple[str, str] | None:
    """Why no build with these settings has the metric, and the fix."""
    if is_task_metric(name):
        fix = "name the task in eval.tasks"
        return None if settings.tasks else (f"{name} is a metric of an lm-eval task", fix)
    if name not in METRICS:
        return f"{name} is not a metric", suggest(name, METRICS)
    if METRICS[name].needs_examples and not settings.examples:
        return f"{name} is measured on your examples", "set eval.examples to a JSONL file"
    return None


def why_out_of_range(limit: Constraint) -> tuple[str, str] | None:
    """For a share that is limited as a percentage, which every model would pass, or none."""
    metric = METRICS.get(limit.metric)
    if limit.limit > 1 and metric and (metric.is_share or metric == COSINE):
        message = f"{limit.metric} is a share from 0 to 1, and its limit is {limit.limit:g}"
        return message, f"write {limit.limit:g}% as {limit.limit / 100:g}"
    return None


def check_limits(gates: Gates, settings: Eval) -> list[Problem]:
    """The gates whose metric is never measured, or whose limit is out of range."""
    problems = [
        Problem(f"{text!r} is not a constraint", CONSTRAINT_FORM, key="gates.require")
        for text in gates.require
        if not parse_constraint(text)
    ]
    for key, limit in limits(gates):
        metric = METRICS.get(limit.metric)
        if fault := why_out_of_range(limit) or why_unmeasured(limit.metric, settings):
            problems.append(Problem(*fault, key=key))
        elif metric in TIMED:
            message = f"a build does not measure {limit.metric}, which depends on the machine"
            problems.append(Problem(message, "limit it in a sweep, with --where", key=key))
    return problems


def size_mb(model_path: Path) -> float:
    """With the weights in a .ptd beside it, if there is one."""
    files = (model_path, data_beside(model_path))
    return sum(file.stat().st_size for file in files if file) / 1e6


def size_warning(gates: Gates, estimate: int) -> list[Problem]:
    """A warning, where a file of about `estimate` bytes is over the limit by a clear margin."""
    limit, key = gates.max_size_mb, "gates.max_size_mb"
    if limit is None or estimate <= limit * 1.1e6 + 200_000:
        return []
    message = f"the file will have about {estimate / 1e6:.1f} MB, over {key} of {limit:g}"
    fix = "quantize more of the model; or raise the limit"
    return [Problem(message, fix, key=key, severity="warning")]


def _failure(key: str, limit: Constraint, metrics: Mapping[str, Any]) -> Problem:
    name, subject = limit.metric, _SUBJECTS.get(limit.metric, limit.metric)
    if name not in metrics:
        fix = suggest(name, [each.name for each in of_own_task(metrics)])
        return Problem(f"{key} is set, but {subject} was not measured", fix, key=key)
    metric, is_ceiling = metric_named(name), limit.relation.startswith("<")
    message = (
        f"{subject} is {metrics[name]:.9g}{' MB' * (metric == SIZE)}, "
        f"{'over' if is_ceiling else 'under'} {key} of {limit.limit:g}"
    )
    fix, detail = "quantize more of the model", None
    if metric != SIZE:
        fix, detail = _MORE_BITS, f"{metric.title} is {metric.beside_float(metrics)}"
        if metric in SCORED:
            detail += f", over {metrics['scored_tokens']} tokens; scored on {metrics['scored_on']}"
        elif metric in COMPARED:
            fix = _WIDER
        elif metric in ANSWERED:
            detail += f", over {metrics['examples']} examples"
            fix = fix if "answered_on" in metrics else _WIDER  # of pictures
    if metric == DROPPED_MASS:
        fix = "keep more tokens in export.vocabulary"
    if (exact := metrics.get(metric.of_float.name)) is not None and not limit.holds({name: exact}):
        fix = "the float model misses the limit too, so train the model further"
        if metric == ACCURACY:
            fix += ", after checking that its labels are in the order that it was trained with"
    return Problem(
        message, f"{fix}; or {'raise' if is_ceiling else 'lower'} the limit", detail, key
    )


def check_gates(gates: Gates, model_path: Path, metrics: Mapping[str, Any]) -> list[Problem]:
    """Every gate that the model fails. A gate whose figure was not measured fails too."""
    figures = {**metrics, "size_mb": size_mb(model_path)}
    failed = [
        _failure(key, each, figures) for key, each in limits(gates) if not each.holds(figures)
    ]
    return failed + run_gate(gates.runtime, model_path)


def _next_to_try(recipe: Recipe) -> tuple[str, str]:
    """The key at fault, and the fix."""
    scheme, backend = recipe.quant.scheme, recipe.backend
    if getattr(backend, "kv_cache_bits", None) == 8:
        return "backend.kv_cache_bits", "try backend.kv_cache_bits=16"
    if scheme != "none":
        wider = "none" if backend.name == "vulkan" else _WIDER_SCHEME.get(scheme, "none")
        same_size = scheme == "8da4w" and recipe.quant.method != "guided"
        return "quant", f"try quant={wider}" + ", or for a text model quant=best" * same_size
    if recipe.export.dtype != "fp32":
        return "export.dtype", "try export.dtype=fp32"
    return "export.context_length", "try a shorter export.context_length"


def large_loss(metrics: Mapping[str, Any], names: Iterable[str], recipe: Recipe) -> list[Problem]:
    """`names` are the task's metrics. The first that compares with the float model decides."""
    vocabulary, more = recipe.export.vocabulary, "keep more tokens in export.vocabulary"
    found = []
    if (dropped := metrics.get("dropped_mass", 0)) > _MOST_DROPPED:
        message = f"the float model puts {dropped:.0%} of its probability on dropped tokens"
        fix = f"{more}, or set eval.text to text of your app's kind"
        found.append(Problem(message, fix, key="export.vocabulary", severity="warning"))
    limits = (each for name in names for each in _FINE if each.metric == name and name in metrics)
    if (limit := next(limits, None)) is None or limit.holds(metrics):
        return found
    name = limit.metric
    key, fix = _next_to_try(recipe)
    if vocabulary != Vocabulary() and "dropped_mass" not in metrics:
        key, fix = "export.vocabulary", f"{more}, or else {fix}"
    figure = metric_named(name).text(metrics)
    message = f"the file's loss from the float model is large: {name} is {figure}"
    return [*found, Problem(message, fix, key=key, severity="warning")]
