"""`quant: auto`: the scheme for a model, where the recipe leaves the choice to edgemake."""

import math
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.checkpoint.load import Checkpoint
from edgemake.recipe.compose import compose
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema.quant import Quant, Rule, Table

AUTO, WIDE, NARROW, STATIC = "auto", "8da8w", "8da4w", "8a8w"
_MANY_WEIGHTS = 10**9


def _backend_default(composed: Composed) -> str | None:
    if (name := composed.recipe.backend.name) == "xnnpack":
        return None
    option = compose(composed.bare(), [f"backend={name}"], root=composed.root).groups["quant"]
    return None if option == AUTO else option


def _group(composed: Composed, option: str) -> Composed:
    return compose(composed.bare(), [f"quant={option}"], root=composed.root)


def with_group(composed: Composed, option: str) -> Composed:
    """The recipe's own quant keys, on top of that file of conf/quant."""

    def merged(own: Any, group: Any, key: str) -> Any:
        values = {}
        for name, usual in vars(type(own)()).items():
            value, inner = getattr(own, name), f"{key}.{name}"
            if is_dataclass(value):
                values[name] = merged(value, getattr(group, name), inner)
            elif inner != "quant.scheme" and (value != usual or composed.stated(inner)):
                values[name] = value
        return replace(group, **values)

    quant = merged(composed.recipe.quant, _group(composed, option).recipe.quant, "quant")
    recipe = replace(composed.recipe, quant=quant)
    return replace(composed, recipe=recipe, groups={**composed.groups, "quant": option})


def _choice(
    composed: Composed, checkpoint: Checkpoint, over_size_gate: Callable[[Quant], bool]
) -> tuple[str, str]:
    quant, spec = composed.recipe.quant, checkpoint.spec
    if option := _backend_default(composed):
        return option, f"it is the default of the {composed.recipe.backend.name} backend"
    if packing := checkpoint.packing:
        return (NARROW if packing.bits <= 4 else WIDE), f"the checkpoint is {packing}"
    sections: list[Table | Rule] = [quant.classifier, *quant.rules]
    for_four_bits = {
        "group_size": quant.group_size or any(s.group_size and not s.bits for s in sections),
        "budget_mb": quant.budget_mb is not None,
        "budget_share": bool(quant.budget_share),
        "method": quant.method != Quant.method or composed.stated("quant.method"),
    }
    if stated := next((key for key, is_stated in for_four_bits.items() if is_stated), None):
        return NARROW, f"the recipe states a {stated}"
    if over_size_gate(with_group(composed, WIDE).recipe.quant):
        return NARROW, "a file with 8-bit weights would fail the size gate"
    shapes = spec.shapes()
    weights = sum(math.prod(shapes[n]) for n in shapes if not (spec.tied and n == "classifier"))
    if spec.continues_text and weights >= _MANY_WEIGHTS:
        return NARROW, f"the model has {weights / 1e9:.1f} billion weights"
    return WIDE, "it loses far less than 4 bits, and nothing asks for a smaller file"


def choose_scheme(
    composed: Composed, checkpoint: Checkpoint, over_size_gate: Callable[[Quant], bool]
) -> tuple[Composed, str | None]:
    """The recipe with a real scheme, and why that one. The reason is None if the recipe had one."""
    if composed.recipe.quant.scheme != AUTO:
        return composed, None
    option, reason = _choice(composed, checkpoint, over_size_gate)
    return with_group(composed, option), reason


def files_read(composed: Composed) -> list[Path]:
    """The YAML files that a build depends on: the recipe's, and those that `auto` may choose."""
    files = list(composed.files)
    for each in composed.by_target.values():
        if each.recipe.quant.scheme == AUTO:
            own = _backend_default(each)
            for option in (
                [own] if own else [WIDE, NARROW, *[STATIC] * bool(each.recipe.source.inputs)]
            ):
                files += [f for f in _group(each, option).files if f.parent.name == "quant"]
    return list(dict.fromkeys(files))
