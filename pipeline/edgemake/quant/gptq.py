"""GPTQ: round a matrix piece by piece, and let what is not yet rounded make up for each error.

The loss is trace(G E H E.T) for the error E. H holds the inputs' second moments. G, which is
optional, holds those of the gradients at the outputs, and lets later rows make up for earlier ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgemake.formats.quantized import Quantized
from edgemake.graph.layout import Format
from edgemake.quant.device import linear

_SMALLEST = {"fp32": 2.0**-100, "bf16": 2.0**-100, "fp16": 2.0**-14}  # kernels want normal scales
_SCALE_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FACTORS = torch.linspace(0.8, 1.16, 16)  # multiples of the smallest scale that clips nothing
_ROW_FACTORS = torch.linspace(0.45, 1, 12)  # for one 4-bit scale a row, which must clip more
_RUN = 32  # columns rounded between two updates of the others, where there are no groups
_ROW_BLOCKS = 8
_MOST_ROWS = 4096


def _upper_root(moments: Tensor, order: Tensor) -> Tensor:
    """The upper triangular R with R R.T = moments, taken in that order."""
    backwards = order.flip(0)
    lower: Tensor = torch.linalg.cholesky(moments[backwards][:, backwards])
    return lower.flip(0, 1)


@dataclass(frozen=True)
class Columns:
    """The order in which columns are rounded, and how each takes up the errors of those before."""

    order: Tensor
    feedback: Tensor  # [later, earlier], with ones on the diagonal
    cost: Tensor  # of a unit of squared error that is left in each column

    @classmethod
    def of(cls, inputs: Tensor, form: Format) -> "Columns":
        """The most active first. A group of consecutive columns stays together. The outlier
        columns come last, since their fine grid can take up almost any error."""
        activity = inputs.diagonal()[form.outliers :]
        if form.group_size and not form.affine:
            groups = activity.view(-1, form.group_size)
            within = groups.argsort(dim=1, descending=True, stable=True)
            ranked = groups.mean(1).argsort(descending=True, stable=True)
            order = (ranked[:, None] * form.group_size + within[ranked]).flatten()
        else:
            order = activity.argsort(descending=True, stable=True)
        order = torch.cat([order + form.outliers, torch.arange(form.outliers, device=order.device)])
        root = _upper_root(inputs, order)
        return cls(order, (root / root.diagonal()).T.contiguous(), root.diagonal().square())


def _storable(scale: Tensor, form: Format) -> Tensor:
    return scale.clamp(min=_SMALLEST[form.scale_dtype]).to(_SCALE_TYPES[form.scale_dtype]).float()


def _grid(weights: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """The smallest scale that clips nothing, and its zero point, by row of [columns, rows]."""
    low, high = form.limits
    top, bottom = weights.amax(0).clamp(min=0), weights.amin(0).clamp(max=0)
    if not form.affine:
        return torch.maximum(top / high, bottom / low), torch.zeros_like(top)
    scale = _storable((top - bottom) / high, form)
    return scale, (-bottom / scale).round().clamp(low, high)


def _round_run(
    aim: Tensor,
    owed: Tensor,
    scales: Tensor,
    zero: Tensor,
    form: Format,
    run: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """Round [columns, rows] with each of [candidates, rows] scales, and keep each row's best.

    `owed` is the part of `aim` that makes up for earlier runs. Judging a scale by the loss that
    rounding with it really leaves finds the grids on which the weights happen to fall well.
    """
    (feedback, cost), (low, high) = run, form.limits
    wanted = (aim[:, None] / scales + zero).flatten(1)
    exact = wanted - (owed[:, None] / scales).flatten(1)
    q, errors = torch.empty_like(wanted), torch.zeros_like(wanted)
    by_row = errors.T
    for want, weight, integer, error, share in zip(wanted, exact, q, errors, feedback, strict=True):
        torch.round(want.addmv_(by_row, share), out=integer).clamp_(low, high)
        torch.sub(weight, integer, out=error)
    losses = (cost @ wanted.sub_(q).square_()).view_as(scales) * (scales / scales[0]).square()
    best, rows = losses.argmin(0), torch.arange(aim.shape[1], device=aim.device)
    return q.view(len(aim), *scales.shape)[:, best, rows], scales[best, rows]


def _row_scale(weights: Tensor, form: Format, cost: Tensor) -> Tensor:
    """For a whole row of [columns, rows]: the scale with which plain rounding would lose least."""
    scale, _ = _grid(weights, form)
    if form.bits == 8:
        return _storable(scale, form)
    scales = _storable(scale * _ROW_FACTORS.to(scale.device)[:, None], form)
    errors = ((weights / s).round_().clamp_(*form.limits).mul_(s).sub_(weights) for s in scales)
    best = torch.stack([cost @ error.square_() for error in errors]).argmin(0)
    return scales.gather(0, best[None])[0]


def _round_rows(weights: Tensor, form: Format, columns: Columns) -> tuple[Tensor, ...]:
    """Integers, scales, zero points and the values they stand for, with the columns in order.
    The last scale is the outlier columns', if there are any."""
    weights, count = weights.T.contiguous(), weights.shape[1] - form.outliers
    q, errors = torch.empty_like(weights), torch.empty_like(weights)
    step, scales, zeros = form.group_size or _RUN, [], []
    factors = _FACTORS if form.bits == 4 else _FACTORS[_FACTORS > 0.97][:4]
    zero = weights.new_zeros(weights.shape[1])
    if not form.group_size:
        candidates = _row_scale(weights[:count], form, columns.cost[:count])[None]
    for first in range(0, count, step):
        run = slice(first, min(first + step, count))
        owed = columns.feedback[run, :first] @ errors[:first]
        aim = weights[run] + owed
        if form.group_size:
            scale, zero = _grid(aim, form)
            candidates = _storable(scale * factors.to(scale.device)[:, None], form)
        within = columns.feedback[run, run], columns.cost[run]
        q[run], scale = _round_run(aim, owed, candidates, zero, form, within)
        errors[run] = weights[run] - (q[run] - zero) * scale
        if form.group_size or not first:
            scales.append(scale)
            zeros.append(zero)
    if form.outliers:
        own, owed = (
            columns.feedback[count:, count:],
            columns.feedback[count:, :count] @ errors[:count],
        )
        aim = weights[count:] + torch.linalg.solve_triangular(own, owed, upper=False)
        scales.append(scale := _row_scale(aim, Format(8), columns.cost[count:]))
        q[count:] = (aim / scale).round_()
        errors[count:] = weights[count:] - q[count:] * scale
    return q.T, torch.stack(scales, 1), torch.stack(zeros, 1), (weights - errors).T


def _row_order(weights: Tensor, outputs: Tensor) -> Tensor:
    return (outputs.diagonal() * weights.square().sum(1)).argsort(descending=True, stable=True)


def row_costs(weights: Tensor, outputs: Tensor) -> Tensor:
    """What a unit of squared error in each row costs, once later rows have made up for it."""
    order = _row_order(weights, outputs)
    root, blocks = _upper_root(outputs, order), torch.arange(len(order), device=order.device)
    blocks //= -(-len(order) // _ROW_BLOCKS)
    return (root.square() * (blocks[:, None] == blocks)).sum(1)[order.argsort()]


def gptq(
    weights: Tensor, form: Format, columns: Columns, outputs: Tensor | None = None
) -> Quantized:
    """Quantize [rows, columns]. `columns` comes from the damped H; `outputs` is the damped G."""
    weights, count = weights[:, columns.order], len(weights)
    rows, root, step = torch.arange(count, device=weights.device), None, _MOST_ROWS
    if outputs is not None:
        rows = _row_order(weights, outputs)
        weights, root, step = weights[rows], _upper_root(outputs, rows).T, -(-count // _ROW_BLOCKS)
    errors, pieces = torch.empty_like(weights), []
    for first in range(0, count, step):
        block = slice(first, first + step)
        aim = weights[block]
        if root is not None and first:
            shares = torch.linalg.solve_triangular(
                root[block, block], root[block, :first], upper=False
            )
            aim = aim + linear(shares, errors[:first].T)
        q, scale, zero, values = _round_rows(aim, form, columns)
        errors[block] = weights[block] - values
        pieces.append((q.to(torch.int8), scale, zero.to(torch.uint8)))
    q, scale, zero = (torch.cat(part)[rows.argsort()].cpu() for part in zip(*pieces, strict=True))
    place = columns.order.argsort().cpu()
    first, place = q[:, place[: form.outliers]], place[form.outliers :]
    q, group = q[:, place], place // (form.group_size or len(place))
    if form.affine:
        return Quantized(q.numpy(), scale.numpy(), zero.numpy(), group.int().numpy())
    outliers = Quantized(first.numpy(), scale[:, -1:].numpy()) if form.outliers else None
    scale = scale[:, group[:: form.group_size or len(place)]]
    return Quantized(q.numpy(), scale.numpy(), outliers=outliers)
