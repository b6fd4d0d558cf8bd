"""The sensitivity stage: one backward pass tells what rounding each matrix would cost.

Its result's "gains" are the KL divergence that each 4-bit matrix would save at 8 bits, by a
second-order estimate. For the guided method it also writes a guide for each layer.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.step import Job
from edgemake.graph.layout import Format, Layout
from edgemake.graph.ops import Part
from edgemake.graph.patterns import Group, groups
from edgemake.graph.spec import Weights
from edgemake.quant.calibration_params import FILE_NAME, WIDE, SensitivityParams
from edgemake.quant.device import best_device, table_pieces
from edgemake.quant.folding import Fold, Reader, column_scales, value_basis
from edgemake.quant.gptq import Columns, row_costs
from edgemake.quant.gradients import Trace, pooled_gradient, tail_gradient, trace_layers
from edgemake.quant.moments import INPUT_DAMPING, OUTPUT_DAMPING, damped, moments_of

_FOLDS = ("orders", "scales", "bases")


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


def _heeded(trace: Trace, names: tuple[str, ...]) -> Tensor:
    """The input of these matrices, with each token weighted by how much its errors matter."""
    heed = torch.stack([_heed(trace.gradients[name]) for name in names]).mean(0)
    return trace.inputs[names[0]] * heed.sqrt()


def _choose_fold(trace: Trace, sharing: list[Group], forms: Layout, rounded: bool) -> Fold:
    layer = trace.layer
    importance = {name: g.float().square().mean(0) for name, g in trace.gradients.items()}

    def scales(names: tuple[str, ...], x: Tensor, order: Tensor | slice = slice(None)) -> Tensor:
        readers = [Reader(layer[n][:, order], importance[n], forms[n]) for n in names if n in forms]
        inputs = damped(moments_of(x), INPUT_DAMPING)
        # Between the cost of a column that is rounded first, and that of one rounded last.
        last = 1 / torch.cholesky_inverse(torch.linalg.cholesky(inputs)).diagonal()
        return column_scales(readers, x, inputs.diagonal().sqrt() * last.sqrt(), rounded)

    orders, found, bases = {}, {}, {}
    for group in sharing:
        first = group.names[0]
        order: Tensor | slice = slice(None)
        if group.values:
            written = layer[group.values[0]]
            bases[first] = value_basis(group.value_heads, written, layer[first], importance[first])
        if not (group.ordered or group.scaled):
            continue
        x = _heeded(trace, group.names)
        if group.ordered:
            reach = sum(importance[name] @ layer[name].square() for name in group.names)
            order = orders[first] = (x.square().mean(0) * reach).argsort(
                descending=True, stable=True
            )
        if group.scaled:
            found[first] = scales(group.names, x[:, order], order)
    return Fold(sharing, orders, found, bases)


def _loss(weights: Tensor, form: Format, rows: Tensor, columns: Tensor) -> float:
    """Half of trace(G E H E.T), if each error is uniform over a step of its grid."""
    groups = weights.view(len(weights), form.groups(len(columns)), -1)
    steps = groups.abs().amax(2) / (form.limits[1] + 0.5)
    return float(rows @ steps.square() @ columns.view(groups.shape[1], -1).sum(1)) / 24


def _gain(weights: Tensor, form: Format, rows: Tensor, columns: Tensor) -> float:
    return _loss(weights, form, rows, columns) - _loss(weights, WIDE, rows, columns)


def _column_costs(params: SensitivityParams, x: Tensor, form: Format) -> Tensor:
    if not params.compensated:
        return x.square().mean(0)
    columns = Columns.of(damped(moments_of(x), INPUT_DAMPING), form)
    return columns.cost[columns.order.argsort()]


def _sense_layer(params: SensitivityParams, trace: Trace, out: Path) -> dict[str, float]:
    prefix, layer, fold, sharing = trace.part.prefix, trace.layer, None, groups(trace.part.graph)
    forms = {n: params.layout[prefix + n] for n in trace.gradients if prefix + n in params.layout}
    # The gradients of gate and up are hardly correlated, and G takes more tokens than it has rows.
    one_sided = {name for group in sharing for name in group.ordered}
    one_sided |= {name for name in forms if len(layer[name]) > params.tokens}
    if params.guided:
        fold = _choose_fold(trace, sharing, forms, params.rounded)
        layer = fold.apply(layer)
    gains, outputs = {}, {}
    for names in (group.names for group in sharing):
        narrow = [name for name in names if name in forms and forms[name].bits == 4]
        if not narrow:
            continue
        x = _heeded(trace, names)
        columns = _column_costs(params, fold.inputs(names[0], x) if fold else x, forms[narrow[0]])
        for name in narrow:
            gradient = trace.gradients[name].float()
            gradient = fold.gradients(name, gradient) if fold else gradient
            rows = gradient.square().mean(0)
            if fold and name not in one_sided:
                # A few tokens have most of the gradient. Evening them out gives a steadier G.
                g = moments_of(gradient * _heed(gradient) ** -0.25)
                outputs[name] = damped(g * (rows.sum() / (g.trace() + 1e-30)), OUTPUT_DAMPING)
                rows = row_costs(layer[name], outputs[name]) / (1 + OUTPUT_DAMPING)
            gains[prefix + name] = _gain(layer[name], forms[name], rows, columns)
    if fold:
        Guide(fold, outputs).save(out / guide_name(trace.part))
    return gains


def _classifier_gain(params: SensitivityParams, weights: Weights, x: Tensor, rows: Tensor) -> float:
    form = params.layout["classifier"]
    columns = _column_costs(params, x, form)
    pieces = table_pieces(params.spec, weights, x.device)
    return sum(_gain(piece, form, rows[part], columns) for part, piece in pieces)


@torch.no_grad()
def measure(job: Job[SensitivityParams]) -> dict[str, Any]:
    params, spec = job.params, job.params.spec
    weights, gains = open_weights(job.files["weights"], spec), {}
    tokens = torch.from_numpy(np.load(job.files["tokens"][FILE_NAME]))
    tokens = tokens[: max(1, params.tokens // tokens.shape[1])]

    def tail(last: Tensor) -> Tensor:
        if not spec.continues_text:
            return pooled_gradient(spec, weights, last)
        gradient, inputs, rows = tail_gradient(spec, weights, last)
        if (form := params.layout.get("classifier")) and form.bits == 4:
            gains["classifier"] = _classifier_gain(params, weights, inputs, rows)
        return gradient

    done = 0  # enumerate would keep the last trace
    for trace in trace_layers(spec, weights, tokens, best_device(), tail, job.out):
        gains |= _sense_layer(params, trace, job.out)
        job.progress(done := done + 1, spec.n_layers)
        del trace
    return {"gains": {name: float(f"{gain:.4g}") for name, gain in sorted(gains.items())}}
