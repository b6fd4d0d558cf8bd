"""Qualcomm's Hexagon NPU, through QNN. Its x86 emulator runs what the phone will run."""

from dataclasses import dataclass, replace

from edgemake.backends.baked import OPERATIONS, Delegate, link_steps
from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.qnn.chips import HEXAGON, find_chip
from edgemake.backends.support import Support
from edgemake.engine.step import Input, Stage, Step
from edgemake.errors import Problem
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.accelerators import QnnOptions
from edgemake.runtime import vendor_libraries
from edgemake.verify.steps import reference_step, verify_step

# Every call computes a whole chunk, so this weighs a prompt's speed against decoding's.
SUPPORT = Support("qnn", ("16a8w", "16a4w", "none"), ("fp16", "fp32"), (4, 8), 32, OPERATIONS)

_SDK = ("executorch", "onnxruntime-qnn")
_SNAP = Stage("snap", "edgemake.backends.qnn.encodings:run", ("numpy",), light=True)
_RANGES = Stage("ranges", "edgemake.backends.qnn.ranges:run", ("torch", "numpy"))
_COMPILE = Stage("compile", "edgemake.backends.qnn.compile_stage:run", (*_SDK, "numpy"))
_VERIFY = Stage("verify", "edgemake.backends.qnn.verify_stage:run", (*_SDK, "torch", "tokenizers"))
# Relative error of the logits that arithmetic on the NPU may cause, by the KV cache's bits.
_PRECISION = {16: 0.15, 8: 0.25}
OUT_OF_RANGE = "use quant=16a8w, with quant.calibration.text like the app's own"


@dataclass(frozen=True)
class Settings:
    chip: str
    quantized: bool

    @property
    def cache_bits(self) -> int:
        """Before v73, the NPU cannot multiply two matrices of 16-bit integers."""
        return 8 if self.quantized and HEXAGON[self.chip] < 73 else 16


def _options(target: Target) -> QnnOptions:
    assert isinstance(target.options, QnnOptions)
    return target.options


def _has_groups(target: Target) -> bool:
    return any(form.bits == 4 for name, form in target.layout.items() if name != "embedding")


class QnnBackend:
    file_name = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        problems = SUPPORT.check(target) + vendor_libraries.missing_extra("qnn")
        if target.scheme == "none" and target.export.dtype == "fp32":
            message = "export.dtype is fp32, but the NPU computes floats in fp16"
            problems.append(Problem(message, "use export.dtype=fp16", key="export.dtype"))
        chip = find_chip(_options(target).soc)
        if isinstance(chip, Problem):
            return [*problems, chip]
        if HEXAGON[chip] < 69 and (target.scheme == "none" or _has_groups(target)):
            lacks = "fp16" if target.scheme == "none" else "4-bit groups"
            message = f"{chip} has Hexagon v{HEXAGON[chip]}, which has no {lacks}"
            problems.append(Problem(message, "use quant=16a8w", key="backend.soc"))
        return problems

    def estimate(self, target: Target) -> Estimate:
        return SUPPORT.estimate(target, cache_width=2, scale_width=1)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        target, options = SUPPORT.resolve(target), _options(target)
        chip, spec, tensors = find_chip(options.soc), target.spec, upstream.tensors
        assert isinstance(chip, str)
        settings, size = Settings(chip, target.scheme != "none"), self.estimate(target)
        if _has_groups(target):
            tensors = Step(_SNAP, spec, {"tensors": tensors}, disk=size.file_bytes)
            reference = reference_step(target, tensors, upstream.tokenizer)
            upstream = replace(upstream, reference=reference)
        inputs: dict[str, Input] = {"tensors": tensors}
        if settings.quantized:
            inputs["ranges"] = Step(
                _RANGES,
                (spec, target.export.context_length),
                {"tensors": tensors, "calibration": upstream.calibration},
                memory=(600 << 20) + 4 * spec.vocab_size * (spec.dim + 512),
            )
        cache = {8: "BYTE", 16: "SHORT"}[settings.cache_bits] if settings.quantized else "HALF"
        delegate = Delegate("QnnBackend", cache)
        link, twin = link_steps(target, options.shard_mb, _COMPILE, settings, delegate, inputs)
        verify = verify_step(target, upstream, link, memory=2 * size.runtime_memory_bytes)
        params = replace(verify.params, precision=_PRECISION[settings.cache_bits], dtype="fp16")
        verify = replace(verify, stage=_VERIFY, params=params)
        return Steps(link, verify, True, twin, params.precision, OUT_OF_RANGE, tensors)


BACKEND = QnnBackend()
