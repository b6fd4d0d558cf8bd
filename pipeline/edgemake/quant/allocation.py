"""The allocate stage: which 4-bit matrices become 8-bit, within a number of bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.graph.layout import Layout
from edgemake.quant.calibration_params import WIDE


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
        spent, gained = (
            np.add.outer(spent, [0, cost]).ravel(),
            np.add.outer(gained, [0, gain]).ravel(),
        )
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
