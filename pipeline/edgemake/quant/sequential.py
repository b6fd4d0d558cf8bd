"""The quantize stage for the calibrated methods. It holds one layer, and the text's hidden states.

The text goes through the float model and the quantized one side by side. Each matrix is first
moved so that, from the inputs that it will really get, it gives more nearly what the float model
does. Then GPTQ rounds it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.engine.step import Job
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import QuantizedWriter
from edgemake.graph.layout import Format, Layout, forms_of
from edgemake.graph.ops import Node, Part
from edgemake.graph.patterns import Group, groups
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter.operations import Interpreter, table_rows
from edgemake.interpreter.reference import Frame, Values, inputs_of, still_needed
from edgemake.quant.calibration_params import FILE_NAME, GptqParams
from edgemake.quant.device import Layer, best_device, chunk_size, linear, narrow, table_pieces
from edgemake.quant.gptq import Columns, gptq
from edgemake.quant.methods import LeastSquaredError
from edgemake.quant.moments import INPUT_DAMPING, Moments, damped, evening
from edgemake.quant.orders import open_ordered
from edgemake.quant.sensitivity import Guide, guide_name

# How much of an error from upstream a matrix tries to undo. All of it would fit the text's noise.
_UNDO_INPUT, _UNDO_RESIDUAL = 0.7, 0.4
_RIDGE = 0.3
_MSE = LeastSquaredError()  # for the tables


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


@dataclass
class _Rounded(Interpreter):
    """Looks up rows as the quantized tables have them."""

    forms: Any = None

    def lookup(self, node: Node, tokens: Tensor) -> Tensor:
        x = super().lookup(node, tokens)
        if not (form := self.forms.get(node.weights[0].name)):
            return x
        rows = _MSE.rounded(x.flatten(0, 1).cpu().numpy(), form).dequantize()
        return torch.from_numpy(rows).to(x.device).view_as(x)


class _Pass:
    """Takes both models' chunks of the text through one part, and quantizes its matrices."""

    def __init__(
        self, part: Part, layer: Layer, forms: Layout, streams: Sequence[list[Values]]
    ) -> None:
        self.results: dict[str, Quantized] = {}
        self._part, self._layer, self._forms = part, layer, forms
        self._so_far = Layer(dict(layer.tensors), layer.weights, layer.device)
        self._exact = layer.interpreter()
        self._frames = [
            [Frame(part.graph, [values[name] for name in part.inputs]) for values in pair]
            for pair in zip(*streams, strict=True)
        ]

    def _rounded(self) -> Interpreter:
        return _Rounded(**vars(self._so_far.interpreter()), forms=self._forms)

    def fit_readers(self, group: Group) -> tuple[Tensor, Tensor]:
        """W @ the first result is what to add to a matrix W of the group. The second is H."""
        (width,), so_far = self._part.graph.nodes[group.source].shape, self._rounded()
        fit = _Fit(width, width, self._layer.device)
        for exact, rounded in self._frames:
            h = rounded.get(group.source, so_far).clone()
            error = exact.get(group.source, self._exact) - h
            if group.attends:  # all tokens attend to the first, so it counts for them all
                error[:, 0] *= h.shape[1] ** 0.5
                h[:, 0] *= h.shape[1] ** 0.5
            fit.add(error, h)
        found, inputs = fit.solve()
        return _UNDO_INPUT * found, inputs

    def _fit_writer(self, group: Group) -> tuple[Tensor, Tensor]:
        """What to add to the group's one matrix, and H. Its wide input is kept only in bfloat16."""
        (index,), graph, so_far = group.linears, self._part.graph, self._rounded()
        node = graph.nodes[index]
        fit = _Fit(node.shape[0], node.weights[0].shape[1], self._layer.device)
        for exact, rounded in self._frames:
            real, written = rounded.get(group.source, so_far), exact.get(index, self._exact)
            if graph.users[group.source] == [index]:
                rounded.values[group.source] = narrow(real)
            error = _UNDO_INPUT * (written - self._exact.linear(node, narrow(real)))
            if group.residual:
                at, factor = group.residual
                before = exact.get(at, self._exact)
                error += _UNDO_RESIDUAL / factor * (before - rounded.get(at, so_far))
                share = evening(before, before + factor * written)
            else:
                share = evening(written)
            fit.add(share * error, share * real)
        return fit.solve()

    def quantize(self, group: Group, outputs: Mapping[str, Tensor]) -> None:
        tensors = self._layer.tensors
        if not (names := [name for name in group.names if name in self._forms]):
            return
        rows, columns = tensors[names[0]].shape
        if len(group.names) == 1 and (group.residual or rows <= columns):
            undo, inputs = self._fit_writer(group)
            aims = {names[0]: tensors[names[0]] + undo}
        else:
            undo, inputs = self.fit_readers(group)
            aims = {name: tensors[name] + linear(tensors[name], undo.T) for name in names}
        orders = {form: Columns.of(inputs, form) for form in {self._forms[n] for n in names}}
        for name, aim in aims.items():
            form = self._forms[name]
            guide = outputs.get(name) if form.bits == 4 else None
            self.results[name] = gptq(aim, form, orders[form], guide)
            rounded = torch.from_numpy(self.results[name].dequantize())
            self._so_far.tensors[name] = rounded.to(aim.device)

    def finish(self, streams: Sequence[list[Values]], later: Sequence[Part]) -> None:
        """Moves both streams past the part."""
        part, interpreters = self._part, (self._exact, self._rounded())
        for at, frames in enumerate(self._frames):
            for stream, frame, interpreter in zip(streams, frames, interpreters, strict=True):
                results = (frame.get(index, interpreter) for index in part.graph.outputs)
                outputs = dict(zip(part.outputs, results, strict=True))
                stream[at] = still_needed(stream[at] | outputs, later)


def _copy_table(
    name: str, spec: ModelSpec, weights: Weights, form: Format | None, writer: QuantizedWriter
) -> None:
    for rows in table_rows(*spec.weights[name].shape):
        values = weights.read(name, rows)
        writer.write(name, _MSE.rounded(values, form) if form else values, rows.start)


def _classifier(params: GptqParams, weights: Weights, tail: _Pass, writer: QuantizedWriter) -> None:
    spec, form = params.spec, params.layout.get("classifier")
    # An 8-bit classifier that keeps its tied embedding's bytes is stored once.
    if form is None or (spec.tied and form.bits == 8 and form == params.layout.get("embedding")):
        _copy_table("classifier", spec, weights, form, writer)
        return
    undo, inputs = tail.fit_readers(groups(spec.parts[-1].graph)[-1])
    columns = Columns.of(inputs, form)
    for rows, piece in table_pieces(spec, weights, undo.device):
        writer.write("classifier", gptq(piece + linear(piece, undo.T), form, columns), rows.start)


@torch.inference_mode()
def quantize(job: Job[GptqParams]) -> dict[str, Any]:
    spec, layout, device = job.params.spec, job.params.layout, best_device()
    weights = open_ordered(job, spec)
    tokens = torch.from_numpy(np.load(job.files["tokens"][FILE_NAME]))
    chunks = tokens.split(chunk_size(tokens.shape[1], device))
    streams = [[inputs_of(spec, chunk, device) for chunk in chunks] for _ in ("float", "quantized")]
    with QuantizedWriter(job.out, spec, layout) as writer:
        for name in spec.shapes("table"):
            _copy_table(name, spec, weights, layout.get(name), writer)
        for done, part in enumerate(spec.parts, 1):
            layer, outputs = Layer.load(weights, part, device), {}
            if path := job.files.get("guides", {}).get(guide_name(part)):
                guide = Guide.load(path, groups(part.graph), device)
                layer.tensors, outputs = guide.fold.apply(layer.tensors), guide.outputs
            both = _Pass(part, layer, forms_of(part, layout), streams)
            for group in groups(part.graph):
                if group.names == ("classifier",):
                    _classifier(job.params, weights, both, writer)
                else:
                    both.quantize(group, outputs)
            if done < len(spec.parts):
                both.finish(streams, spec.parts[done:])
            for name, tensor in layer.tensors.items():
                writer.write(part.prefix + name, both.results.get(name) or tensor.cpu().numpy())
            del layer, both
            job.progress(done, len(spec.parts))
    return {}
