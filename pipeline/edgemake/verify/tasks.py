"""The tasks that prove an artifact. Planning them imports no torch.

The reference stage computes what the quantized weights should give, and how far rounding the
activations moves that. The verify stage holds the real runtime to it. They are apart so that a
change of metadata repeats only the second.
"""

import math
from dataclasses import dataclass
from typing import Any

from edgemake.engine.task import Input, Stage, Task
from edgemake.graph.spec import ModelSpec
from edgemake.linker.target import Target, Upstream
from edgemake.quant.schemes import SCHEMES

DECODED = 64  # positions fed one at a time, after the prefill
_PREFILLED = 32
_RUNTIME = 600 << 20  # what torch and the runtime take before a file is loaded
_REFERENCE = Stage(
    "reference",
    "edgemake.verify.reference:compute",
    ("torch", "numpy", "tokenizers"),
)
_VERIFY = Stage("verify", "edgemake.verify.run:verify", ("executorch", "torch", "tokenizers"))
# Relative error of the logits that arithmetic in each type may cause.
_PRECISION = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1}

PLAIN_ENGLISH = (
    "The old bridge over the river was closed for most of the winter, so the children had to "
    "walk the long way to school. Every morning they passed the bakery, where the smell of fresh "
    "bread made them hungry, and every afternoon they stopped to watch the men at work. By the "
    "end of March the last stone was back in its place. The whole town came out to see the first "
    "car drive across, and the mayor gave a short speech about how much they had all missed it. "
    "After that, life went on as it had before."
)


@dataclass(frozen=True)
class Expectation:
    spec: ModelSpec
    context: int
    positions: int
    rounded: tuple[str, ...]  # layers whose input the runtime quantizes
    int8_cache: bool


@dataclass(frozen=True)
class Verification:
    precision: float
    metadata: dict[str, Any]  # constant method -> its outputs
    dtype: str
    in_pieces: bool = False


def reference_task(target: Target, tensors: Input, tokenizer: Task | None) -> Task:
    """Gives tokens.npy, and logits.npy for the last DECODED + 1 of them. Its "noise" is the
    typical relative error from int8 activations."""
    spec, context = target.spec, target.export.context_length
    window = min((w for w in spec.windows if w and w < context), default=0)
    positions = min(context, max(_PREFILLED, window) + DECODED)  # decoding passes the window
    dynamic = SCHEMES[target.scheme].activations == "dynamic int8"
    params = Expectation(
        spec, context, positions, tuple(target.layout) if dynamic else (), target.int8_cache
    )
    inputs = {"tensors": tensors} | ({"tokenizer": tokenizer} if tokenizer else {})
    matrix = 6 * max(map(math.prod, spec.linear_shapes().values()))
    return Task(_REFERENCE, params, inputs, memory=_RUNTIME + matrix)


def verify_task(
    target: Target, upstream: Upstream, link: Task, *, memory: int = 0, divisible: bool = False
) -> Task:
    """Verification of a model.pte that this machine's runtime can run, in `memory` bytes. If that
    is more than the machine has, a `divisible` file is run part by part."""
    metadata = {
        "get_bos_id": [] if target.bos_id is None else [target.bos_id],
        "get_eos_ids": list(target.eos_ids),
        "get_max_context_len": [target.export.context_length],
    }
    in_pieces = divisible and target.memory is not None and _RUNTIME + memory > target.memory
    params = Verification(_PRECISION[target.export.dtype], metadata, target.export.dtype, in_pieces)
    if in_pieces:
        memory = 4 * memory // (target.spec.n_layers + 2)
    inputs = {"model": link, "reference": upstream.reference}
    if upstream.tokenizer:
        inputs["tokenizer"] = upstream.tokenizer
    return Task(_VERIFY, params, inputs, memory=_RUNTIME + memory)
