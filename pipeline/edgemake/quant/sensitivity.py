"""The sensitivity stage: one backward pass tells what rounding each matrix would cost.

Its result's "losses" are the KL divergence that each matrix would cause, by a second-order
estimate: rows of a count of outlier columns, the loss in the matrix's own format, and the loss at
8 bits. For the guided method it also writes a guide for each layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgemake.engine.step import Job
from edgemake.graph.channels import free_channels
from edgemake.graph.layout import Format, Layout
from edgemake.graph.ops import Part
from edgemake.graph.patterns import Group, groups
from edgemake.graph.spec import Weights
from edgemake.quant.calibration_params import FILE_NAME, WIDE, SensitivityParams, outlier_counts
from edgemake.quant.device import best_device, table_pieces
from edgemake.quant.folding import Fold, Reader, column_scales, value_basis
from edgemake.quant.gptq import Columns, row_costs
from edgemake.quant.gradients import Trace, pooled_gradient, tail_gradient, trace_layers
from edgemake.quant.moments import INPUT_DAMPING, OUTPUT_DAMPING, damped, moments_of
from edgemake.quant.orders import open_ordered

_FOLDS = ("scales", "bases")


@dataclass(frozen=True)
class Guide:
    """`outputs` has the damped G of those folded matrices whose rows make up for each other."""

    fold: Fold
    outputs: dict[str, Tensor]

    def save(self, path: Path) -> None:
        tensors = {f"{kind} {n}": t for kind in _FOLDS for n, t in getattr(self.fold, kind).items()}
        tensors |= {f"outputs {name}": g.bfloat16() for name, g in self.outputs.items()}
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)

    @classmethod
    def load(cls, path: Path, sharing: list[Group], device: torch.device) -> "Guide":
        kinds: dict[str, dict[str, Tensor]] = {kind: {} for kind in (*_FOLDS, "outputs")}
        for key, tensor in load_file(path).items():
            kind, name = key.split()
            kinds[kind][name] = tensor.to(device)
        outputs = {name: g.float() for name, g in kinds.pop("outputs").items()}
        return cls(Fold(sharing, **kinds), outputs)


def guide_name(part: Part) -> str:
    return f"{part.prefix}safetensors"


def _heed(gradient: Tensor) -> Tensor:
    """Each token's share of the squared gradient, with a mean of 1."""
    squares = gradient.float().square().sum(1, keepdim=True)
    return squares / (squares.mean() + 1e-30) + 1e-3


@dataclass(frozen=True)
class _Input:
    """What a group of matrices reads, with each token weighted by how much its errors matter."""

    x: Tensor
    moments: Tensor

    @classmethod
    def of(cls, trace: Trace, names: tuple[str, ...]) -> "_Input":
        heed = torch.stack([_heed(trace.gradients[name]) for name in names]).mean(0)
        return cls(x := trace.inputs[names[0]] * heed.sqrt(), moments_of(x))

    def folded(self, fold: Fold, name: str) -> "_Input":
        half = fold.inputs(name, self.moments)
        return _Input(fold.inputs(name, self.x), fold.inputs(name, half.T.contiguous()))


def _choose_fold(trace: Trace, inputs: dict[Group, _Input], forms: Layout, rounded: bool) -> Fold:
    layer, scales, bases = trace.layer, {}, {}
    importance = {name: g.float().square().mean(0) for name, g in trace.gradients.items()}
    for group, source in inputs.items():
        first = group.names[0]
        if group.values:
            written = layer[group.values[0]]
            bases[first] = value_basis(group.value_heads, written, layer[first], importance[first])
        if group.scaled:
            readers = [Reader(layer[n], importance[n], forms[n]) for n in group.names if n in forms]
            moments = damped(source.moments, INPUT_DAMPING)
            # Between the cost of a column that is rounded first, and that of one rounded last.
            last = 1 / torch.cholesky_inverse(torch.linalg.cholesky(moments)).diagonal()
            costs = (moments.diagonal() * last).sqrt()
            scales[first] = column_scales(readers, source.x, costs, rounded)
    return Fold(list(inputs), scales, bases)


def _loss(weights: Tensor, form: Format, rows: Tensor, columns: Tensor) -> Tensor:
    """Half of trace(G E H E.T), if each error is uniform over a step of its grid."""
    groups = weights.view(len(weights), form.groups(len(columns)), -1)
    steps = groups.abs().amax(2) / (form.limits[1] + 0.5)
    return rows @ steps.square() @ columns.view(groups.shape[1], -1).sum(1) / 24


def _noise(x: Tensor, counts: list[int]) -> Iterator[Tensor]:
    """For each count of outlier columns, half the square error that int8 gives each column."""
    pieces = x.tensor_split(counts[1:], 1)
    ends = torch.stack([torch.stack([piece.amax(1), -piece.amin(1)]) for piece in pieces])
    for at, count in enumerate(counts):
        yield torch.cat(
            [
                (own.amax(0).clamp(min=0).sum(0) / 255).square().mean().expand(width) / 24
                for own, width in ((ends[:at], count), (ends[at:], x.shape[1] - count))
                if width
            ]
        )


class _Costs:
    """Of errors in the matrices that read one input, for each count of outlier columns."""

    def __init__(self, params: SensitivityParams, name: str, source: _Input, gptq: bool) -> None:
        form, width = params.layout[name], len(source.moments)
        free = params.rounded and any(name in c.readers for c in free_channels(params.spec))
        self._counts = sorted(
            {form.outliers, *(outlier_counts(name, form, width) if free else [0])}
        )
        self._noise = [each * params.rounded for each in _noise(source.x, self._counts)]
        self._columns = [source.moments.diagonal()] * len(self._counts)
        if gptq:
            moments = damped(source.moments, INPUT_DAMPING)
            each = (Columns.of(moments, replace(form, outliers=n)) for n in self._counts)
            self._columns = [columns.cost[columns.order.argsort()] for columns in each]

    def losses(self, weights: Tensor, form: Format, importance: Tensor, rows: Tensor) -> Tensor:
        """[counts, 2]. `rows` are what is left of `importance` when rows help each other."""
        reach, found = importance @ weights.square(), []
        for count, columns, noise in zip(self._counts, self._columns, self._noise, strict=True):
            both = reach @ noise
            if count:
                both = both + _loss(weights[:, :count], WIDE, rows, columns[:count])
            rest = weights[:, count:]
            found += [both + _loss(rest, each, rows, columns[count:]) for each in (form, WIDE)]
        return torch.stack(found).view(-1, 2)

    def table(self, losses: Tensor) -> list[list[float]]:
        rows = zip(self._counts, losses.tolist(), strict=True)
        return [[count, *(float(f"{loss:.4g}") for loss in pair)] for count, pair in rows]


def _sense_layer(params: SensitivityParams, trace: Trace, out: Path) -> dict[str, Any]:
    prefix, layer, fold, sharing = trace.part.prefix, trace.layer, None, groups(trace.part.graph)
    forms = {n: params.layout[prefix + n] for n in trace.gradients if prefix + n in params.layout}
    # The gradients of gate and up are hardly correlated, and G takes more tokens than it has rows.
    one_sided = {name for group in sharing for name in group.ordered}
    one_sided |= {n for n, f in forms.items() if f.bits == 8 or len(layer[n]) > params.tokens}
    inputs = {group: _Input.of(trace, group.names) for group in sharing}
    if params.guided:
        fold = _choose_fold(trace, inputs, forms, params.rounded)
        layer = fold.apply(layer)
    losses, outputs = {}, {}
    for group, read in inputs.items():
        if not (names := [name for name in group.names if name in forms]):
            continue
        coarsest = prefix + max(names, key=lambda name: forms[name].group_size or 0)
        read = read.folded(fold, names[0]) if fold else read
        source = _Costs(params, coarsest, read, params.compensated)
        for name in names:
            gradient = trace.gradients[name].float()
            gradient = fold.gradients(name, gradient) if fold else gradient
            rows = importance = gradient.square().mean(0)
            if fold and name not in one_sided:
                # A few tokens have most of the gradient. Evening them out gives a steadier G.
                g = moments_of(gradient * _heed(gradient) ** -0.25)
                outputs[name] = damped(g * (rows.sum() / (g.trace() + 1e-30)), OUTPUT_DAMPING)
                rows = row_costs(layer[name], outputs[name]) / (1 + OUTPUT_DAMPING)
            found = source.losses(layer[name], forms[name], importance, rows)
            losses[prefix + name] = source.table(found)
    if fold:
        Guide(fold, outputs).save(out / guide_name(trace.part))
    return losses


def _sense_classifier(params: SensitivityParams, weights: Weights, x: Tensor, rows: Tensor) -> Any:
    form = params.layout["classifier"]
    source = _Costs(
        params, "classifier", _Input(x, moments_of(x)), params.compensated and form.bits == 4
    )
    pieces = table_pieces(params.spec, weights, x.device)
    found = [source.losses(piece, form, rows[part], rows[part]) for part, piece in pieces]
    return source.table(torch.stack(found).sum(0))


@torch.no_grad()
def measure(job: Job[SensitivityParams]) -> dict[str, Any]:
    params, spec = job.params, job.params.spec
    weights, losses = open_ordered(job, spec), {}
    tokens = torch.from_numpy(np.load(job.files["tokens"][FILE_NAME]))
    tokens = tokens[: max(1, params.tokens // tokens.shape[1])]

    def tail(last: Tensor) -> Tensor:
        if not spec.continues_text:
            return pooled_gradient(spec, weights, last)
        gradient, inputs, rows = tail_gradient(spec, weights, last)
        if "classifier" in params.layout:
            losses["classifier"] = _sense_classifier(params, weights, inputs, rows)
        return gradient

    done = 0  # enumerate would keep the last trace
    for trace in trace_layers(spec, weights, tokens, best_device(), tail, job.out):
        losses |= _sense_layer(params, trace, job.out)
        job.progress(done := done + 1, spec.n_layers)
        del trace
    return {"losses": dict(sorted(losses.items()))}
