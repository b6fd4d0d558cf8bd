"""`quant.budget_mb`: which 4-bit matrices become 8-bit, within a size. It imports no torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import Problem
from edgemake.graph.layout import Format, Layout
from edgemake.graph.patterns import groups
from edgemake.graph.spec import ModelSpec
from edgemake.quant.calibrated import sensitivity_step
from edgemake.quant.calibration_params import WIDE
from edgemake.quant.schemes import SCHEMES, pinned
from edgemake.recipe.schema.quant import Quant

_KEY = "quant.budget_mb"


@dataclass(frozen=True)
class BudgetParams:
    layout: Layout
    costs: Mapping[str, int]  # the bytes that widening each matrix adds; those absent are pinned
    room: int
    together: tuple[tuple[str, ...], ...] = ()  # these run as one product if they have one width


def choose(
    gains: Mapping[str, float],
    costs: Mapping[str, int],
    room: int,
    together: Sequence[Sequence[str]] = (),
) -> list[str]:
    """The matrices to widen for the most gain that fits: a knapsack, solved exactly by keeping
    every partial sum that no other beats. A cost may be negative, and then so may `room`."""
    joined = {name: tuple(names) for names in together for name in names}
    items = list(
        dict.fromkeys(joined.get(name, (name,)) for name in sorted(costs, key=costs.__getitem__))
    )
    spent, gained, steps = np.zeros(1), np.zeros(1), []
    for names in items:
        cost, gain = (sum(of[name] for name in names) for of in (costs, gains))
        spent = np.add.outer(spent, [0, cost]).ravel()
        gained = np.add.outer(gained, [0, gain]).ravel()
        order = np.lexsort((-gained, spent))
        record = np.maximum.accumulate(gained[order])
        kept = order[(np.diff(record, prepend=-np.inf) > 0) & (spent[order] <= room)]
        spent, gained = spent[kept], gained[kept]
        steps.append(kept)
    chosen, at = list[str](), len(gained) - 1
    for names, kept in zip(reversed(items), reversed(steps), strict=True):
        at, taken = divmod(int(kept[at]), 2)
        chosen += names * taken
    return sorted(chosen)


def allocate(job: Job[BudgetParams]) -> dict[str, Any]:
    params, gains = job.params, job.results["sensitivity"]["gains"]
    widened = choose(gains, params.costs, params.room, params.together)
    layout = {**params.layout, **dict.fromkeys(widened, WIDE)}
    return {"layout": {name: asdict(form) for name, form in layout.items()}, "gains": gains}


_ALLOCATE = Stage("allocate", "edgemake.quant.budget:allocate", ("numpy",), light=True)
FileSize = Callable[[Layout], int]  # an upper bound on the artifact's bytes


def _spending(spec: ModelSpec, layout: Layout, quant: Quant, file_size: FileSize) -> BudgetParams:
    shapes, start = spec.shapes(), file_size(layout)
    free = {p.prefix + matrix.name for p in spec.blocks for matrix in p.graph.matrices}
    free = {*free, "classifier"} - {*pinned(spec, quant)}
    costs = {
        name: WIDE.size(*shapes[name]) - form.size(*shapes[name])
        for name, form in layout.items()
        if form.bits == 4 and name in free
    }
    if "classifier" in costs:  # negative where it can then share the embedding's bytes
        costs["classifier"] = file_size({**layout, "classifier": WIDE}) - start
    # Gate and up have much the same gain.
    pairs = ([p.prefix + n for n in g.ordered] for p in spec.blocks for g in groups(p.graph))
    together = tuple(tuple(name for name in names if name in costs) for names in pairs)
    return BudgetParams(layout, costs, round((quant.budget_mb or 0) * 1e6) - start, together)


def _mb(size: int) -> str:
    return f"{math.ceil(size / 1e4) / 100:g}"


def check_budget(
    spec: ModelSpec,
    layout: Layout,
    quant: Quant,
    file_size: FileSize,
    objections: Callable[[Layout], list[Problem]],
) -> list[Problem]:
    """A budget that cannot be met or has nothing to buy is an error. So is one that may choose
    a layout to which the backend has `objections`."""
    if quant.budget_mb is None:
        return []
    instead = f"remove {_KEY}; to limit the size, use gates.max_size_mb"
    if SCHEMES[quant.scheme].affine:
        message = f"{_KEY} has no effect: quant={quant.scheme} has only 4-bit matrices"
        return [Problem(message, instead, key=_KEY)]
    spending, start = _spending(spec, layout, quant, file_size), file_size(layout)
    if not spending.costs:
        message = f"{_KEY} has no effect: it widens 4-bit matrices, and none is free to change"
        detail = "A matrix keeps a width that a rule or its own section states."
        return [Problem(message, f"choose quant=best or quant=8da4w, or {instead}", detail, _KEY)]
    widest = {**layout, **dict.fromkeys(spending.costs, WIDE)}
    if refused := [problem for problem in objections(widest) if problem.severity == "error"]:
        message = f"{_KEY} widens matrices to 8 bits, which this backend cannot build"
        return [Problem(message, instead, f"Then {refused[0].message}.", _KEY)]
    freed, stated = min(0, spending.costs.get("classifier", 0)), f"{_KEY} is {quant.budget_mb:g}"
    if spending.room < freed:
        least = _mb(start + freed)
        fix = f"set it to {least} or more, or shrink the start: larger groups, 4-bit tables"
        message = f"{stated}, but this recipe needs {least} MB before anything is widened"
        return [Problem(message, fix, key=_KEY)]
    if spending.room > (most := sum(spending.costs.values())):
        message = f"{stated}, but {_mb(start + most)} MB holds every matrix at its widest"
        return [Problem(message, key=_KEY, severity="note")]
    return []


def allocate_step(
    spec: ModelSpec, layout: Layout, quant: Quant, weights: Input, tokens: Step, file_size: FileSize
) -> Step:
    """For a budget that `check_budget` passed. Its result has the layout and each matrix's gain."""
    inputs = {"sensitivity": sensitivity_step(spec, quant, weights, tokens)}
    return Step(
        _ALLOCATE, _spending(spec, layout, quant, file_size), inputs, f"{quant.budget_mb:g} MB"
    )


def layout_of(result: Mapping[str, Any]) -> Layout:
    return {name: Format(**form) for name, form in sorted(result["layout"].items())}
