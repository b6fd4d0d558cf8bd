"""A model's methods in PyTorch, and the stages that call them. They keep a GiB of its weights."""

from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.interpreter.operations import Interpreter, Linear, Memory, Read, plain_linear
from edgemake.interpreter.reference import Reader, Values, int8_linear, run_part
from edgemake.tasks.common.protocol import Call, Setup
from edgemake.tasks.media import examples
from edgemake.tasks.media.script import Answered, write_script
from edgemake.tokenizer.load import load_tokenizer

_KEPT_BYTES = 1 << 30


def graph_methods(spec: ModelSpec, read: Read, context: int, linear: Linear = plain_linear) -> Call:
    """As in the file, only a call's last token gets logits."""
    memories, kept = [Memory(context) for _ in spec.parts], dict[int, Values]()

    def call(method: str, *inputs: NDArray[Any]) -> Floats:
        values = dict(zip(spec.methods[method].inputs, map(torch.from_numpy, inputs), strict=True))
        start = int(values.get("input_pos", 0))
        for at, part in ((at, p) for at, p in enumerate(spec.parts) if p.method == method):
            if is_last := part.outputs == ("logits",):
                start, values["x"] = start + values["x"].shape[1] - 1, values["x"][:, -1:]
            if start and at in kept:
                values |= kept[at]
                continue
            interpreter = Interpreter(read, product=linear, start=start, memory=memories[at])
            values |= (outputs := run_part(part, interpreter, values))
            kept.update({at: outputs} if part.graph.of("keep") else {})
        (output,) = outputs.values()
        result: Floats = (output[:, 0] if is_last else output).contiguous().numpy()
        return result

    return call


@torch.inference_mode()
def record(job: Job[tuple[ModelSpec, Setup, tuple[str, ...]]]) -> dict[str, Any]:
    """The last of the params are the layers whose activations the runtime rounds."""
    spec, setup, rounded = job.params
    read, calls = Reader(open_tensors(job.files["tensors"], spec), _KEPT_BYTES), list[Answered]()
    exact = graph_methods(spec, read, setup.context)

    def recording(method: str, *inputs: NDArray[Any]) -> Floats:
        output = exact(method, *inputs)
        calls.append(Answered(method, inputs, output, output))
        return output

    setup.task.exercise(recording, setup, load_tokenizer(job.files["tokenizer"]))
    if rounded:
        again = graph_methods(spec, read, setup.context, int8_linear(rounded))
        calls = [replace(each, rounded=again(each.method, *each.inputs)) for each in calls]
    write_script(job.out, calls)
    return {}


@torch.inference_mode()
def attempts(job: Job[tuple[ModelSpec, Setup]]) -> dict[str, Any]:
    spec, setup = job.params
    read = Reader(open_tensors(job.files["tensors"], spec), _KEPT_BYTES)
    found = examples.attempts(job, setup, graph_methods(spec, read, setup.context))
    examples.save_attempts(job.out, (attempt for _, attempt in found))
    return {}
