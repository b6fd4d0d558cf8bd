"""The compile stage without the linker: ExecuTorch lowers the whole real model."""

from typing import Any

from edgemake.engine.task import Job
from edgemake.model.decoder import DTYPES, Decoder, Supply, make_module
from edgemake.pte.compile import example_inputs, lower_to
from edgemake.pte.compile_params import WholeCompile
from edgemake.pte.contract import requirements
from edgemake.pte.draft import Draft
from edgemake.pte.draft_decode import branch_attention
from edgemake.pte.link_weights import ModelTensors
from edgemake.quant.tensors import open_tensors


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
        draft = Draft(program)
        branch_attention(draft)
        program = draft.save()
    return {"runtime": requirements(program.method())}
