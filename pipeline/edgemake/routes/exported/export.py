"""The export stage: the float model becomes one graph, which is held to the model at its bounds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch import Tensor
from torch.export import ExportedProgram

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.arrays import TensorSpec
from edgemake.formats.faults import some
from edgemake.routes.exported import program as programs
from edgemake.routes.exported.network import Wrapper, example, explained, load_and_call
from edgemake.routes.exported.params import Network

aten = torch.ops.aten
_FIXED = "remove its range from export.shapes, or set export.dynamic_shape=false for a text"
_NARROW = "narrow export.shapes, or for a text lower export.context_length"
_TRACEABLE = "rewrite that line so that no branch or shape depends on a tensor's values"
# Unrolled, so that their matrices can be quantized as any other.
_RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _as_linear(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """GPT-2's layers, whose matrices lie the other way."""
    if (beta, alpha, bias.dim()) != (1, 1, 1):
        return NotImplemented
    return torch.nn.functional.linear(x, weight.t().contiguous(), bias)


def _simplified(program: ExportedProgram) -> ExportedProgram:
    """Without writes in place, and with whatever needs no input computed now."""
    known = torch.export.default_decompositions()
    table = {op: known[op] for op in _RECURRENT}
    table[aten.dropout.default] = lambda x, share, training: NotImplemented if training else x
    with torch.backends.mkldnn.flags(enabled=False):
        program = program.run_decompositions(table | {aten.addmm.default: _as_linear})
    if state := sorted(program.graph_signature.buffers_to_mutate.values()):
        names = some([name.removeprefix("model.") for name in state])
        fix = "take the state as an argument of forward, and return the new state"
        raise refuse(f"the model changes {names} in every call", fix)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the order of a sum, and so the file's bytes, depends on the count
    try:
        return constant_prop_pass(program)
    finally:
        torch.set_num_threads(threads)


def _shapes(inputs: tuple[TensorSpec, ...]) -> Iterator[tuple[tuple[int, ...], ...]]:
    """The bounds, and a length beside the traced one, since padding often goes by the remainder."""
    beside = tuple(tuple(map(min, (n + 1 for n in x.shape), x.most)) for x in inputs)
    yield from dict.fromkeys(
        [tuple(x.least for x in inputs), beside, tuple(x.most for x in inputs)]
    )


def _hold_to(model: Wrapper, program: ExportedProgram) -> None:
    inputs, traced = model.network.inputs, program.module(check_guards=False)
    unpadded = Wrapper(model.model, replace(model.network, padded=False), model.dense)
    for shapes in _shapes(inputs):
        tensors = [example(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
        at = ", ".join(f"{x.name} {list(shape)}" for x, shape in zip(inputs, shapes, strict=True))
        with explained(f"the model fails on {at}", _NARROW, model):
            expected = unpadded(*tensors)
        with explained(f"the model's graph does not hold for {at}", _FIXED):
            found = traced(*tensors)
        for ours, theirs in zip(found, expected, strict=True):
            slack = 1e-3 * float(theirs.double().nan_to_num(0, 0, 0).abs().max())
            if ours.shape != theirs.shape or not ours.double().allclose(
                theirs.double(), 0, slack, equal_nan=True
            ):
                message = f"the model's graph computes something else than the model, for {at}"
                fix = f"make forward free of chance; if its steps depend on a length, {_FIXED}"
                raise InputError(Problem(message, fix))


def run(job: Job[Network]) -> dict[str, Any]:
    """Holds the whole model in memory."""
    notes: list[str] = []
    model, inputs = load_and_call(job.params, job.files["weights"], notes), job.params.inputs
    varies = any(x.least != x.most for x in inputs)
    with torch.no_grad():
        fix = f"{_TRACEABLE}; if it fixes a length, {_FIXED}" if varies else _TRACEABLE
        with explained("torch.export cannot trace the model", fix, model):
            program = _simplified(programs.trace(model, inputs))
        _hold_to(model, program)
    programs.save(program, job.out)
    return {"notes": notes, "output_names": model.output_names}
