"""The warning that a file is far from its float model, with what to try next."""

from collections.abc import Iterable, Mapping
from typing import Any

from edgemake.errors import Problem
from edgemake.evaluate.metrics import Constraint, metric_named
from edgemake.recipe.schema import Recipe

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
_WIDER = {"8da4w": "8da8w", "8a8w": "8da8w", "4w": "8w", "16a4w": "16a8w"}


def _next_to_try(recipe: Recipe) -> tuple[str, str]:
    """The key at fault, and the fix."""
    scheme, backend = recipe.quant.scheme, recipe.backend
    if getattr(backend, "kv_cache_bits", None) == 8:
        return "backend.kv_cache_bits", "try backend.kv_cache_bits=16"
    if scheme != "none":
        wider = "none" if backend.name == "vulkan" else _WIDER.get(scheme, "none")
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
    if (vocabulary.scripts or vocabulary.text) and "dropped_mass" not in metrics:
        key, fix = "export.vocabulary", f"{more}, or else {fix}"
    figure = metric_named(name).text(metrics)
    message = f"the file's loss from the float model is large: {name} is {figure}"
    return [*found, Problem(message, fix, key=key, severity="warning")]
