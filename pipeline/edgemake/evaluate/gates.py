"""The limits that a recipe sets on its artifact."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgemake.errors import Problem
from edgemake.inspection.gate import run_gate
from edgemake.recipe.schema.evaluation import Gates

_MORE_BITS = "give the model more bits, or a calibrated method such as quant=best"
_LIMITS = (
    ("max_size_mb", "size_mb", "the model's size", " MB", "quantize more of the model"),
    ("max_kl", "kl", "KL from the float model", "", _MORE_BITS),
    ("max_perplexity", "perplexity", "perplexity", "", _MORE_BITS),
)


def size_mb(model_path: Path) -> float:
    """With the weights in a .ptd beside it, if there is one."""
    files = (model_path, model_path.with_suffix(".ptd"))
    return sum(file.stat().st_size for file in files if file.exists()) / 1e6


def foresee_size(gates: Gates, estimate: int) -> list[Problem]:
    """A warning, where a file of about `estimate` bytes is over the limit by a clear margin."""
    limit, key = gates.max_size_mb, "gates.max_size_mb"
    if limit is None or estimate <= limit * 1.1e6 + 200_000:
        return []
    message = f"the file will have about {estimate / 1e6:.1f} MB, over {key} of {limit:g}"
    fix = "quantize more of the model; or raise the limit"
    return [Problem(message, fix, key=key, severity="warning")]


def check_gates(gates: Gates, model_path: Path, metrics: Mapping[str, Any]) -> list[Problem]:
    """Every gate that the model fails. A gate whose figure was not measured fails too."""
    figures = {**metrics, "size_mb": size_mb(model_path)}
    problems = []
    for gate, name, subject, unit, fix in _LIMITS:
        limit, value, key = getattr(gates, gate), figures.get(name), f"gates.{gate}"
        if limit is None or (value is not None and value <= limit):
            continue
        if value is None:
            problems.append(Problem(f"{key} is set, but {subject} was not measured", key=key))
            continue
        message = f"{subject} is {value:.9g}{unit}, over {key} of {limit:g}"
        detail = None
        if f"{name}_error" in metrics:
            detail = (
                f"Standard error {metrics[f'{name}_error']:g}, over {metrics['scored_tokens']} "
                f"tokens; scored on {metrics.get('scored_on', 'the artifact')}."
            )
        problems.append(Problem(message, f"{fix}; or raise the limit", detail, key))
    return problems + run_gate(gates.runtime, model_path)
