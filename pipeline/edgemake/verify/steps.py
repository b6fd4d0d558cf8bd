"""The steps that prove an artifact. Planning them imports no torch.

The reference stage computes what the quantized weights should give, and how far rounding the
activations moves that. The logits stage holds the real runtime to it, and the verify stage checks
the metadata and the text runner. They are apart so that a change of metadata repeats the last.
Two more stages, which serve every backend, hold the quantized weights and the shipped tokenizer to
the checkpoint's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.engine.step import Input, Stage, Step
from edgemake.graph.layout import Int8Inputs, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.graph.state import states
from edgemake.linker.contract import most_tokens
from edgemake.linker.target import Target, Upstream

ON_DEVICE = "verify-device"  # the input whose result "settles" how one of `not_checked` begins
RUNTIME = "edgemake.runtime.loaded"
DECODED = 64  # positions fed one at a time, after the prefill
_PREFILLED = 32
_SHORT_PROMPTS = (1, 2, 3)
# Multiplications that may go into one long prompt: in PyTorch and any runtime, and in XNNPACK.
_CHEAP, _AFFORDABLE = 1e9, 1.5e12
_RUNTIME = 600 << 20  # what torch and the runtime take before a file is loaded
_TOKENIZERS = ("tokenizers", "sentencepiece", "tiktoken", "jinja2")
_REFERENCE = Stage(
    "reference",
    "edgemake.verify.expected_logits:compute",
    ("torch", "numpy", *_TOKENIZERS),
    wide=True,
    loads="torch",
)
_VERIFY = Stage(
    "verify", "edgemake.verify.logits:verify", ("executorch", "torch", "numpy", *_TOKENIZERS)
)
_FILE = replace(_VERIFY, run="edgemake.verify.logits:prove_file", loads=RUNTIME)
_LOGITS = replace(_FILE, name="verify-logits", run="edgemake.verify.logits:prove_logits")
_FINGERPRINT = Stage(
    "fingerprint", "edgemake.verify.fingerprint:fingerprint", ("executorch",), light=True
)
_IDS = Stage("verify-ids", "edgemake.verify.ids:verify", ("pytorch-tokenizers", *_TOKENIZERS))
_ROUNDED = Stage("verify-weights", "edgemake.verify.rounding:verify", ("numpy",))
_CALIBRATED = Stage(
    "verify-weights", "edgemake.verify.calibrated:verify", _REFERENCE.libraries, loads="torch"
)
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
    rounded: Int8Inputs
    cache_bits: int | None
    prompts: tuple[int, ...]  # lengths, after each of which the logits are wanted too


@dataclass(frozen=True)
class Quantization:
    spec: ModelSpec
    layout: Layout
    rounded: Int8Inputs = ()


@dataclass(frozen=True)
class Verification:
    precision: float
    metadata: dict[str, Any]  # constant method -> its outputs
    dtype: str
    in_pieces: bool = False
    long_prompt: int = 0  # tokens, if a prompt of a full chunk or the whole context is affordable
    file: str = "model.pte"  # or an adapter's


def multiplications(spec: ModelSpec, tokens: int) -> int:
    layers = sum(math.prod(s) for name, s in spec.shapes().items() if name.startswith("layers."))
    return tokens * (layers + spec.n_layers * spec.dim * tokens)


def _layer_memory(spec: ModelSpec) -> int:
    return 6 * max(math.prod(s) for name, s in spec.shapes().items() if name.startswith("layers."))


def reference_step(target: Target, tensors: Input, tokenizer: Step | None) -> Step:
    """Gives tokens.npy, logits.npy for the last DECODED + 1 of them, and prompts.npy for prompts
    that repeat them. Its "noise" is the typical relative error from int8 activations."""
    spec, context = target.spec, target.export.context_length
    window = min((w for w in spec.windows_used if w < context), default=0)
    positions = min(context, max(_PREFILLED, window) + DECODED)  # decoding passes the window
    prompts = {min(length, context) for length in _SHORT_PROMPTS}
    prompts |= {context} if multiplications(spec, context) <= _CHEAP else set()
    params = Expectation(
        spec, context, positions, target.int8_inputs, target.cache_bits, tuple(sorted(prompts))
    )
    inputs = {"tensors": tensors} | ({"tokenizer": tokenizer} if tokenizer else {})
    return Step(_REFERENCE, params, inputs, memory=_RUNTIME + _layer_memory(spec))


def verify_step(
    target: Target, upstream: Upstream, link: Step, *, memory: int = 0, divisible: bool = False
) -> Step:
    """Verification of a model.pte that this machine's runtime can run, in `memory` bytes. If that
    is more than `target.memory`, a `divisible` file is run part by part."""
    metadata = {
        "get_bos_id": [] if target.bos_id is None else [target.bos_id],
        "get_eos_ids": list(target.eos_ids),
        "get_max_context_len": [target.export.context_length],
    }
    in_pieces = divisible and target.memory is not None and _RUNTIME + memory > target.memory
    export, chunk = target.export, most_tokens(target.export)
    quick = target.options.name == "xnnpack" and chunk > 1 and not in_pieces
    lengths = (export.context_length, chunk) if quick else ()
    # A file that cannot go back reads the prompt a second time to decode its last token.
    passes = (
        1 if all(s.rewinds for s in states(target.spec.parts, export.context_length, chunk)) else 2
    )
    long = next((n for n in lengths if passes * multiplications(target.spec, n) <= _AFFORDABLE), 0)
    params = Verification(_PRECISION[export.dtype], metadata, export.dtype, in_pieces, long)
    if in_pieces:
        memory = 4 * memory // (target.spec.n_layers + 2)
    inputs = {"model": link, "reference": upstream.reference}
    if upstream.tokenizer:
        inputs["tokenizer"] = upstream.tokenizer
    return Step(_VERIFY, params, inputs, memory=_RUNTIME + memory)


def past_metadata(step: Step, target: Target) -> Step:
    """`step`, which only runs its "model", keyed by all of that file but its metadata."""
    left_out = ("get_bos_id", "get_eos_ids", *target.extra)
    computes = Step(_FINGERPRINT, left_out, {"model": step.inputs["model"]})
    return replace(step, inputs={**step.inputs, "computes": computes}, unkeyed=("model",))


def split_by_inputs(verify: Step, target: Target) -> Step:
    """A `verify_step` as two steps, of which only the quick one reads metadata or a tokenizer."""
    if verify.stage != _VERIFY:  # a backend's own
        return verify
    context = {"get_max_context_len": [target.export.context_length]}
    inputs = {name: verify.inputs[name] for name in ("model", "reference")}
    params = replace(verify.params, metadata=context)
    logits = past_metadata(replace(verify, stage=_LOGITS, params=params, inputs=inputs), target)
    return replace(verify, stage=_FILE, inputs={**verify.inputs, "logits": logits})


def weight_checks(target: Target, upstream: Upstream, *, calibrated: bool) -> dict[str, Step]:
    """The step, if any, that holds the quantized weights to the checkpoint's."""
    spec, inputs = target.spec, {"weights": upstream.weights, "tensors": upstream.tensors}
    if calibrated:
        params = Quantization(spec, target.layout, target.int8_inputs)
        inputs |= {"tokenizer": upstream.tokenizer} if upstream.tokenizer else {}
        memory = _RUNTIME + 3 * _layer_memory(spec)
        return {_CALIBRATED.name: Step(_CALIBRATED, params, inputs, memory=memory)}
    step = Step(_ROUNDED, Quantization(spec, target.layout), inputs, memory=100 << 20)
    return {_ROUNDED.name: step} if target.layout else {}


def ids_check(shipped: Step) -> dict[str, Step]:
    """The step that holds the shipped tokenizer, in ExecuTorch's C++, to the checkpoint's."""
    inputs = {"source": shipped.inputs["tokenizer"], "shipped": shipped}
    return {_IDS.name: Step(_IDS, shipped.params, inputs, memory=300 << 20)}


def proof(verify: Step, result: Callable[[Step], Mapping[str, Any]]) -> dict[str, Any]:
    """The manifest's `verified`. It has no figures, which may differ between CPUs."""
    found = {key: value for key, value in result(verify).items() if key != "figures"}
    link = verify.inputs.get("model")
    if isinstance(link, Step) and (said := result(link).get("verified")):
        found["ran_on"] = found["ran_on"] and said["ran_on"]
        found["checks"] = [*said["checks"], *found["checks"]]
        found["not_checked"] = [*found["not_checked"], *said["not_checked"]]
    for name, step in verify.inputs.items():
        for key in ("checks", "not_checked", "warnings"):
            if name.startswith("verify-") and isinstance(step, Step):
                found[key] = [*found[key], *result(step).get(key, ())]
    if isinstance(device := verify.inputs.get(ON_DEVICE), Step):
        found["ran_on"], done = (
            found["ran_on"] or result(device)["ran_on"],
            result(device)["settles"],
        )
        found["not_checked"] = [each for each in found["not_checked"] if not each.startswith(done)]
    return found
