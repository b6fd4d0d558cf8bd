"""The compile stage without the linker: ExecuTorch lowers the whole real model."""

from typing import Any

from edgemake.backends.traced.compile import example_inputs, lower_to
from edgemake.backends.traced.modules import DTYPES, Decoder, Supply, make_module
from edgemake.backends.traced.params import WholeCompile
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.task import Job
from edgemake.linker.contract import requirements
from edgemake.linker.decode_path import branch_attention
from edgemake.linker.editor import Editor
from edgemake.linker.weights import ModelTensors


def compile_whole(job: Job[WholeCompile]) -> dict[str, Any]:
    """Holds the whole model in memory. No code of the linker's shapes this file."""
    params, lowering = job.params, job.params.lowering
    tensors = ModelTensors(
        params.spec, open_tensors(job.files["tensors"], params.spec), params.context
    )

    def supply(prefix: str) -> Supply:
        return Supply(
            lambda name, _, form: tensors.whole(prefix + name, form),
            DTYPES[lowering.dtype],
            lowering.xnnpack,
        )

    decoder = Decoder(params.uses, [make_module(supply(u.prefix), u.part) for u in params.uses])
    program = lower_to(
        job, decoder, example_inputs(params.uses[0].part, lowering), params.constants
    )
    if lowering.decode_path:
        editor = Editor(program)
        branch_attention(editor)
        program = editor.save()
    return {"runtime": requirements(program.method())}
