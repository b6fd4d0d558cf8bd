"""The quantize stage for the calibrated methods. It holds one layer, and the text's hidden states.

The text goes through the float model and the quantized one side by side. Each matrix is first
moved so that, from the inputs that it will really get, it gives more nearly what the float model
does. Then GPTQ rounds it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.task import Job
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import LINEARS, ModelSpec, Weights
from edgemake.interpreter.reference import embed, rms_norm
from edgemake.quant.calibration_params import FILE_NAME, GptqParams
from edgemake.quant.device import best_device, linear, load, narrow, table_pieces, table_rows
from edgemake.quant.gptq import Columns, gptq
from edgemake.quant.moments import INPUT_DAMPING, Moments, damped
from edgemake.quant.rounding import round_rows
from edgemake.quant.sensitivity import Guide, guide_name
from edgemake.quant.sublayers import ATTENTION, SUBLAYERS, Block, Sublayer, chunk_size, projector

# How much of an error from upstream a matrix tries to undo. All of it would fit the text's noise.
_UNDO_INPUT, _UNDO_RESIDUAL = 0.7, 0.4
_RIDGE = 0.3


class _Fit:
    """Least squares of errors on a matrix's inputs."""

    def __init__(self, errors: int, inputs: int, device: torch.device) -> None:
        self._inputs = Moments(inputs, device)
        self._cross, self._tokens = torch.zeros(errors, inputs, device=device), 0

    def add(self, error: Tensor, x: Tensor) -> None:
        error, x = error.flatten(0, 1), x.flatten(0, 1)
        self._inputs.add(x)
        self._cross += linear(narrow(error).T, narrow(x).T)
        self._tokens += len(x)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The matrix that best predicts the errors from the inputs, and the inputs' damped H."""
        inputs = self._inputs.mean()
        # With few tokens a channel, more of what seems predictable is chance.
        root = torch.linalg.cholesky(damped(inputs, _RIDGE * len(inputs) / self._tokens + 0.01))
        found = torch.cholesky_solve(self._cross.T / self._tokens, root).T
        return found, damped(inputs, INPUT_DAMPING)


@dataclass(frozen=True)
class _Streams:
    """The text's hidden states, [windows, length, dim], in the float and the quantized model."""

    exact: Tensor
    rounded: Tensor

    def chunks(self) -> list[tuple[Tensor, Tensor]]:
        step = chunk_size(self.exact)
        return list(zip(self.exact.split(step), self.rounded.split(step), strict=True))

    def fit_readers(self, norm: Tensor, eps: float, sink: bool = False) -> tuple[Tensor, Tensor]:
        """W @ the first result is what to add to a matrix W behind this norm. The second is H."""
        fit = _Fit(len(norm), len(norm), norm.device)
        for exact, rounded in self.chunks():
            wanted, h = rms_norm(exact, norm, eps), rms_norm(rounded, norm, eps)
            if sink:  # all tokens attend to the first, so its keys and values count for them all
                wanted[:, 0] *= h.shape[1] ** 0.5
                h[:, 0] *= h.shape[1] ** 0.5
            fit.add(wanted.sub_(h), h)
        found, inputs = fit.solve()
        return _UNDO_INPUT * found, inputs


class _Layer:
    """Quantizes a block, and moves both streams past it."""

    def __init__(
        self, block: Block, exact: dict[str, Tensor], forms: Layout, outputs: Mapping[str, Tensor]
    ) -> None:
        self._block, self._exact, self._forms, self._outputs = block, exact, forms, outputs
        self._rounded = dict(exact)
        self.results: dict[str, Quantized] = {}

    def _round(self, aims: Mapping[str, Tensor], inputs: Tensor) -> None:
        columns = {form: Columns.of(inputs, form) for form in {self._forms[n] for n in aims}}
        for name, aim in aims.items():
            form = self._forms[name]
            outputs = self._outputs.get(name) if form.bits == 4 else None
            self.results[name] = gptq(aim, form, columns[form], outputs)
            self._rounded[name] = torch.from_numpy(self.results[name].dequantize()).to(aim.device)

    def run(self, sublayer: Sublayer, streams: _Streams) -> None:
        block, exact, writer = self._block, self._exact, sublayer.writer
        if readers := [name for name in sublayer.readers if name in self._forms]:
            norm, eps = exact[sublayer.norm], block.spec.norm_eps
            undo, inputs = streams.fit_readers(norm, eps, sink=sublayer is ATTENTION)
            self._round({n: exact[n] + linear(exact[n], undo.T) for n in readers}, inputs)

        names, vector = (*sublayer.readers, writer), exact.__getitem__
        float_model, so_far = projector(exact, names), projector(self._rounded, names)
        fit, waiting = _Fit(block.spec.dim, exact[writer].shape[1], streams.exact.device), []
        for x, y in streams.chunks():
            mixed = block.mix(sublayer, float_model, vector, block.normed(sublayer, vector, x))
            real = block.mix(sublayer, so_far, vector, block.normed(sublayer, vector, y))
            written = float_model(writer, mixed)
            waiting.append(narrow(real))
            if writer in self._forms:
                missing = written - float_model(writer, waiting[-1])
                fit.add(_UNDO_INPUT * missing + _UNDO_RESIDUAL * (x - y), real)
            x += written
        if writer in self._forms:
            undo, inputs = fit.solve()
            self._round({writer: exact[writer] + undo}, inputs)
        finished = projector(self._rounded, (writer,))
        for (_, y), real in zip(streams.chunks(), waiting, strict=True):
            y += finished(writer, real)


def _copy_table(
    name: str, spec: ModelSpec, weights: Weights, form: Format | None, writer: QuantizedWriter
) -> None:
    for rows in table_rows(spec):
        values = weights.read(name, rows)
        writer.write(name, round_rows(values, form, "mse") if form else values, rows.start)


def _finish(
    params: GptqParams, weights: Weights, streams: _Streams, writer: QuantizedWriter
) -> None:
    spec, form, norm = params.spec, params.layout.get("classifier"), weights.read("norm")
    writer.write("norm", norm)
    # An 8-bit classifier that keeps its tied embedding's bytes is stored once.
    if form is None or (spec.tied and form.bits == 8 and form == params.layout.get("embedding")):
        _copy_table("classifier", spec, weights, form, writer)
        return
    device = streams.exact.device
    undo, inputs = streams.fit_readers(torch.from_numpy(norm).to(device), spec.norm_eps)
    columns = Columns.of(inputs, form)
    for rows, piece in table_pieces(spec, weights, device):
        writer.write("classifier", gptq(piece + linear(piece, undo.T), form, columns), rows.start)


@torch.inference_mode()
def quantize(job: Job[GptqParams]) -> dict[str, Any]:
    spec, layout, device = job.params.spec, job.params.layout, best_device()
    weights = open_weights(job.files["weights"], spec)
    tokens = torch.from_numpy(np.load(job.files["tokens"][FILE_NAME]))
    exact = embed(weights, tokens)
    rounded = exact.clone()
    if table := layout.get("embedding"):
        for window in rounded.numpy():
            window[:] = round_rows(window, table, "mse").dequantize()
    streams = _Streams(exact.to(device), rounded.to(device))
    with QuantizedWriter(job.out, spec, layout) as writer:
        _copy_table("embedding", spec, weights, table, writer)
        for i, block in enumerate(Block.all_of(spec, tokens.shape[1], device)):
            tensors, outputs, prefix = load(weights, spec, i, device), {}, f"layers.{i}."
            if "guides" in job.files:
                guide = Guide.load(job.files["guides"][guide_name(i)], device)
                tensors, outputs = guide.fold.apply(tensors), guide.outputs
            forms = {n: layout[prefix + n] for n in LINEARS if prefix + n in layout}
            layer = _Layer(block, tensors, forms, outputs)
            for sublayer in SUBLAYERS:
                layer.run(sublayer, streams)
            for name, tensor in tensors.items():
                writer.write(prefix + name, layer.results.get(name) or tensor.cpu().numpy())
            del layer
            job.progress(i + 1, spec.n_layers)
        _finish(job.params, weights, streams, writer)
    return {}
