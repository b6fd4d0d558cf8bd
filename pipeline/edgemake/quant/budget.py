"""A size budget: which columns and matrices get 8 bits, within it. It imports no torch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.errors import Problem
from edgemake.graph.channels import stream_readers
from edgemake.graph.layout import Format, Layout
from edgemake.graph.patterns import groups
from edgemake.graph.spec import ModelSpec
from edgemake.quant.calibrated import sensitivity_step
from edgemake.quant.calibration_params import WIDE, outlier_counts
from edgemake.quant.schemes import OUTLIER_STEP, SCHEMES, pinned, with_outliers
from edgemake.recipe.schema.quant import Quant

_SIZES = 1 << 12  # that the knapsack tells apart
# A further product takes time in every call, so it must save this share of the loss that is left.
_PRICE_OF_A_PRODUCT = 0.002
FileSize = Callable[[Layout], int]  # an upper bound on the artifact's bytes
Losses = Mapping[str, Sequence[Sequence[float]]]  # the sensitivity stage's


@dataclass(frozen=True)
class Option:
    """Formats for some matrices that share an input, and the bytes that they add to the file."""

    forms: Layout
    cost: int


@dataclass(frozen=True)
class BudgetParams:
    spec: ModelSpec
    layout: Layout
    free: tuple[str, ...]  # the 4-bit matrices whose width the recipe does not state
    tables: tuple[Option, ...]  # for the classifier, which may share the embedding's bytes
    split_bytes: int | None  # of code for a matrix with outlier columns; None leaves them as is
    room: int


def _unbeaten(spent: NDArray[Any], lost: NDArray[Any], room: int) -> NDArray[np.intp]:
    """The places that fit and that no other beats, cheapest first. Of nearly equal costs, one."""
    fitting = np.flatnonzero(spent <= room)
    order = fitting[np.lexsort((lost[fitting], np.ceil(spent[fitting] / max(1, room / _SIZES))))]
    return order[np.diff(np.minimum.accumulate(lost[order]), prepend=np.inf) < 0]


def choose(items: Sequence[Sequence[tuple[int, float]]], room: int) -> list[int]:
    """The place of one (cost, loss) of each item, for the least loss that fits: a knapsack.
    A cost may be negative, and then so may `room`."""
    spent, lost, steps = np.zeros(1), np.zeros(1), []
    room -= sum(min(cost for cost, _ in options) for options in items)
    for options in items:
        costs, losses = np.array(options).T
        good = _unbeaten(costs := costs - costs.min(), losses, room)
        spent = np.add.outer(spent, costs[good]).ravel()
        lost = np.add.outer(lost, losses[good]).ravel()
        kept = _unbeaten(spent, lost, room)
        spent, lost = spent[kept], lost[kept]
        steps.append((kept, good))
    chosen, at = list[int](), len(lost) - 1
    for kept, good in reversed(steps):
        at, taken = divmod(int(kept[at]), len(good))
        chosen.insert(0, int(good[taken]))
    return chosen


def _block_options(params: BudgetParams, names: list[str], counts: list[int]) -> Iterator[Option]:
    """Matrices of one input have the same outlier columns, and any may be 8-bit as a whole."""
    layout = params.layout

    def size(name: str, form: Format) -> int:
        return form.size(*params.spec.weights[name].shape) + bool(form.outliers) * (
            params.split_bytes or 0
        )

    def forms(name: str, count: int) -> set[Format]:
        own, free = layout[name], name in params.free
        if params.split_bytes is None or (own.bits == 4 and not free):
            return {own, replace(WIDE, outliers=own.outliers)} if free else {own}
        split = [] if count % (own.group_size or 1) else [replace(own, outliers=count)]
        return {*split, *[WIDE, replace(WIDE, outliers=count)] * (free or own.bits == 8)}

    for count in counts:
        for each in product(*(sorted(forms(name, count), key=repr) for name in names)):
            new = dict(zip(names, each, strict=True))
            yield Option(new, sum(size(name, new[name]) - size(name, layout[name]) for name in new))


def _loss(option: Option, layout: Layout, losses: Losses) -> float:
    rows = ((name, form, losses[name]) for name, form in option.forms.items() if name in losses)
    return sum(
        next(row for row in table if row[0] == form.outliers)[1 + (form.bits != layout[name].bits)]
        for name, form, table in rows
    )


def _products(option: Option) -> int:
    """Neighbours of one format run as one."""
    forms = (form for name, form in option.forms.items() if name != "embedding")
    return sum(1 + bool(form.outliers) for form, _ in groupby(forms))


def allocate(job: Job[BudgetParams]) -> dict[str, Any]:
    params, losses = job.params, job.results["sensitivity"]["losses"]
    items = [list(params.tables)] if params.tables else []
    for block in params.spec.blocks:
        for group in groups(block.graph):
            if names := [block.prefix + n for n in group.names if block.prefix + n in losses]:
                counts = [row[0] for row in losses[names[0]]]
                items.append(list(_block_options(params, names, counts)))
    rated = [[(o.cost, _loss(o, params.layout, losses), _products(o)) for o in x] for x in items]

    def best_at(price: float) -> tuple[list[int], float]:
        """The choice where each product costs so much loss, and the loss that it really leaves."""
        priced = [[(cost, lost + price * count) for cost, lost, count in x] for x in rated]
        chosen = choose(priced, params.room)
        return chosen, sum(options[at][1] for options, at in zip(rated, chosen, strict=True))

    _, least = best_at(0)
    chosen, loss = best_at(_PRICE_OF_A_PRODUCT * least)
    layout = dict(params.layout)
    for options, at in zip(items, chosen, strict=True):
        layout |= options[at].forms
    return {"layout": {name: asdict(form) for name, form in layout.items()}, "loss": loss}


_ALLOCATE = Stage("allocate", "edgemake.quant.budget:allocate", ("numpy",), light=True)


def _free(spec: ModelSpec, layout: Layout, quant: Quant) -> list[str]:
    matrices = [p.prefix + matrix.name for p in spec.blocks for matrix in p.graph.matrices]
    stated = pinned(spec, quant)
    narrow = (name for name in (*matrices, "classifier") if name in layout)
    return [name for name in narrow if layout[name].bits == 4 and name not in stated]


def _widened(layout: Layout, names: Sequence[str]) -> dict[str, Format]:
    return {name: replace(WIDE, outliers=layout[name].outliers) for name in names}


def _spending(spec: ModelSpec, layout: Layout, quant: Quant, file_size: FileSize) -> BudgetParams:
    shapes, start, free = spec.shapes(), file_size(layout), _free(spec, layout, quant)
    splits = SCHEMES[quant.scheme].activations == "dynamic int8" and quant.outlier_columns is None
    tables, split_bytes = list[Layout](), None
    if form := layout.get("classifier"):
        tables = [{"classifier": form}]
        if "classifier" in free:  # cheaper where it can then share the embedding's bytes
            whole = {**layout, "classifier": WIDE}
            tables.append(with_outliers(spec, whole, "classifier", form.outliers))
        if splits and tables[-1]["classifier"].bits == 8 and "classifier" in stream_readers(spec):
            counts = outlier_counts("classifier", form, shapes["classifier"][1])[1:]
            wide = {**layout, **tables[-1]}
            tables += [with_outliers(spec, wide, "classifier", count) for count in counts]
    if splits and (name := next((name for name in free if name != "classifier"), None)):
        split = replace(layout[name], outliers=layout[name].group_size or OUTLIER_STEP)
        weights = split.size(*shapes[name]) - layout[name].size(*shapes[name])
        split_bytes = file_size({**layout, name: split}) - start - weights
    options = tuple(Option(forms, file_size({**layout, **forms}) - start) for forms in tables)
    room = round((quant.budget_mb or 0) * 1e6) - start
    return BudgetParams(spec, layout, tuple(free), options, split_bytes, room)


def with_share(
    spec: ModelSpec, layout: Layout, quant: Quant, file_size: FileSize, gate: float
) -> Quant:
    """`quant` with the budget that `quant.budget_share` means, if there is something to buy. It
    stays within the `gate` on the file's bytes."""
    if not (quant.budget_share and (free := _free(spec, layout, quant))):
        return quant
    start, widest = file_size(layout), file_size({**layout, **_widened(layout, free)})
    size = max(start, min(start * (1 + quant.budget_share), widest, gate))
    return replace(quant, budget_mb=int(size) / 1e6)


def _mb(size: int) -> str:
    return f"{math.ceil(size / 1e4) / 100:g}"


def check_budget(
    spec: ModelSpec,
    layout: Layout,
    quant: Quant,
    file_size: FileSize,
    objections: Callable[[Layout], list[Problem]],
    key: str,
) -> list[Problem]:
    """A budget that cannot be met or has nothing to buy is an error. So is one that may choose
    a layout to which the backend has `objections`. `key` is where the recipe gave the budget."""
    if quant.budget_mb is None:
        return []
    instead = f"remove {key}; to limit the size, use gates.max_size_mb"
    if SCHEMES[quant.scheme].affine:
        message = f"{key} has no effect: quant={quant.scheme} has only 4-bit matrices"
        return [Problem(message, instead, key=key)]
    spending, start = _spending(spec, layout, quant, file_size), file_size(layout)
    if not spending.free:
        message = f"{key} has no effect: it widens 4-bit matrices, and none is free to change"
        detail = "A matrix keeps a width that a rule or its own section states."
        return [Problem(message, f"choose quant=best or quant=8da4w, or {instead}", detail, key)]
    widest = {**layout, **_widened(layout, spending.free)}
    if refused := [problem for problem in objections(widest) if problem.severity == "error"]:
        message = f"{key} widens matrices to 8 bits, which this backend cannot build"
        return [Problem(message, instead, f"Then {refused[0].message}.", key)]
    freed, stated = min([0, *(o.cost for o in spending.tables)]), f"{key} is {quant.budget_mb:g}"
    if spending.room < freed:
        least = _mb(start + freed)
        fix = f"set it to {least} or more, or shrink the start: larger groups, 4-bit tables"
        message = f"{stated}, but this recipe needs {least} MB before anything is widened"
        return [Problem(message, fix, key=key)]
    if spending.room > (most := file_size(widest) - start):
        message = f"{stated}, but {_mb(start + most)} MB holds every matrix at its widest"
        return [Problem(message, key=key, severity="note")]
    return []


def allocate_step(
    spec: ModelSpec, layout: Layout, quant: Quant, weights: Input, tokens: Step, file_size: FileSize
) -> Step:
    """For a budget that `check_budget` passed. Its result has the layout and its estimated loss."""
    inputs = {"sensitivity": sensitivity_step(spec, quant, weights, tokens)}
    return Step(
        _ALLOCATE, _spending(spec, layout, quant, file_size), inputs, f"{quant.budget_mb:g} MB"
    )


def layout_of(result: Mapping[str, Any]) -> Layout:
    return {name: Format(**form) for name, form in sorted(result["layout"].items())}
