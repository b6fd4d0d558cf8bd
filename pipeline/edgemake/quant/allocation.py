"""The allocate stage: which 4-bit matrices become 8-bit, within a number of bytes.

Blocks that differ in any width are compiled apart, so all blocks choose from a few patterns.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.engine.task import Job
from edgemake.graph.layout import Layout
from edgemake.graph.spec import LINEARS
from edgemake.quant.calibration_params import WIDE

PATTERNS = 4
_PRICES = 48
_Table = NDArray[np.float64]  # [blocks, patterns]


@dataclass(frozen=True)
class BudgetParams:
    layout: Layout
    costs: Mapping[str, int]  # the bytes that widening each matrix adds; those absent are pinned
    room: int


def _best_patterns(worth: _Table) -> tuple[int, ...]:
    """The few columns whose row-wise maxima sum highest, by swapping one at a time."""
    chosen = [0] * PATTERNS
    for turn in range(4 * PATTERNS):
        others = worth[:, np.delete(chosen, turn % PATTERNS)].max(1, keepdims=True)
        chosen[turn % PATTERNS] = int(np.maximum(worth, others).sum(0).argmax())
    return tuple(sorted(set(chosen)))


def _knapsack(gains: _Table, costs: _Table, room: int) -> tuple[float, list[int]]:
    """A column for each row, with the most gain that fits. Keeps every undominated partial sum."""
    spent, gained, steps = np.zeros(1), np.zeros(1), []
    for gain, cost in zip(gains, costs, strict=True):
        spent, gained = np.add.outer(spent, cost).ravel(), np.add.outer(gained, gain).ravel()
        order = np.lexsort((-gained, spent))
        record = np.maximum.accumulate(gained[order])
        kept = order[(np.diff(record, prepend=-np.inf) > 0) & (spent[order] <= room)]
        if not len(kept):
            return -np.inf, []
        spent, gained = spent[kept], gained[kept]
        steps.append(kept)
    picks, at = [], len(gained) - 1
    for kept in reversed(steps):
        at, pick = divmod(int(kept[at]), gains.shape[1])
        picks.append(pick)
    return float(gained[-1]), picks[::-1]


def _in_blocks(
    gains: Mapping[str, float], costs: Mapping[str, int], room: int
) -> tuple[float, list[str]]:
    layers = sorted({name.rpartition(".")[0] for name in costs})
    if not layers:
        return 0.0, []
    names = [[f"{layer}.{matrix}" for matrix in LINEARS] for layer in layers]
    members = (np.arange(2 ** len(LINEARS)) >> np.arange(len(LINEARS))[:, None]) & 1
    # Gate and up have much the same gain, and run as one product if they have one width.
    members = members[:, members[LINEARS.index("gate")] == members[LINEARS.index("up")]]
    gain = np.array([[gains[n] if n in costs else 0.0 for n in row] for row in names]) @ members
    cost = np.array([[costs.get(n, 0) for n in row] for row in names], np.float64) @ members
    # At each price of a byte, some patterns are the best to offer. The knapsack judges each offer.
    prices = np.quantile([gains[n] / max(1, costs[n]) for n in costs], np.linspace(0, 1, _PRICES))
    offers = {_best_patterns(gain - price * cost) for price in prices}
    offers |= {(0, *offer[: PATTERNS - 1]) for offer in offers} | {(0, members.shape[1] - 1)}
    unlimited = Counter(_knapsack(gain, cost, room)[1])
    offers.add(tuple(pattern for pattern, _ in unlimited.most_common(PATTERNS)))

    def judged(offer: tuple[int, ...]) -> tuple[float, list[int], tuple[int, ...]]:
        return *_knapsack(gain[:, offer], cost[:, offer], room), offer

    total, picks, offer = max(map(judged, offers))
    for _ in range(2 * PATTERNS):  # then each pattern in turn may give way to any other
        kept = offer[1 - PATTERNS :]
        total, picks, offer = max(judged((*kept, new)) for new in range(members.shape[1]))
    return total, [
        name
        for row, pick in zip(names, picks, strict=True)
        for name, member in zip(row, members[:, offer[pick]], strict=True)
        if member and name in costs
    ]


def choose(gains: Mapping[str, float], costs: Mapping[str, int], room: int) -> list[str]:
    """The matrices to widen. `room` may be negative if widening the classifier frees as much."""
    blocks = {name: cost for name, cost in costs.items() if name != "classifier"}
    options = [_in_blocks(gains, blocks, room)] if room >= 0 else []
    if "classifier" in costs and costs["classifier"] <= room:
        total, names = _in_blocks(gains, blocks, room - costs["classifier"])
        options.append((total + gains["classifier"], [*names, "classifier"]))
    return max(options, key=lambda option: option[0])[1]


def allocate(job: Job[BudgetParams]) -> dict[str, Any]:
    params, gains = job.params, job.results["sensitivity"]["gains"]
    widened = choose(gains, params.costs, params.room)
    layout = {**params.layout, **dict.fromkeys(widened, WIDE)}
    return {"layout": {name: asdict(form) for name, form in layout.items()}, "gains": gains}
