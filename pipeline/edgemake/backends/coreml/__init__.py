"""Apple's Core ML. It builds anywhere, and runs only on Apple's systems."""

import importlib.util
import sys
from dataclasses import dataclass, replace

from edgemake.backends.baked import OPERATIONS, Delegate, link_steps
from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.support import Support
from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.accelerators import CoremlOptions
from edgemake.verify.steps import verify_step

SPECIFICATIONS = {"ios17": 8, "ios18": 9, "ios26": 10}  # the versions of Core ML's file format
ROOT = "lowered_module"  # the folder that a blob holds
METADATA = "metadata.json"
PACKAGE = "model.mlpackage"
MODEL = "Data/com.apple.CoreML/model.mlmodel"  # inside the package


SUPPORT = Support("coreml", ("8w", "4w", "none"), ("fp16", "fp32"), (4, 8, None), 32, OPERATIONS)

_TOOLS = ("executorch", "coremltools", "numpy")
_COMPILE = Stage("compile", "edgemake.backends.coreml.compile_stage:run", _TOOLS)
_READ_BACK = Stage("verify", "edgemake.backends.coreml.verify_stage:read_back", _TOOLS)
_RUN = Stage("verify", "edgemake.backends.coreml.mac_stage:run", (*_TOOLS, "torch", "tokenizers"))


@dataclass(frozen=True)
class Settings:
    minimum_os: str
    dtype: str

    @property
    def stateful(self) -> bool:
        return self.minimum_os != "ios17"


def _options(target: Target) -> CoremlOptions:
    assert isinstance(target.options, CoremlOptions)
    return target.options


class CoremlBackend:
    file_name = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        problems = SUPPORT.check(target)
        if importlib.util.find_spec("coremltools") is None:
            message = "the coreml backend needs coremltools, which is not installed"
            fix = "use Python 3.13 or older on macOS or x86-64 Linux, where ExecuTorch brings it"
            problems.append(Problem(message, fix, key="backend.name"))
        grouped = any(f.bits == 4 for name, f in target.layout.items() if name != "embedding")
        if grouped and _options(target).minimum_os == "ios17":
            message = "backend.minimum_os is ios17, but 4-bit weights need ios18"
            fix = "use backend.minimum_os=ios18, or quant=8w"
            problems.append(Problem(message, fix, key="backend.minimum_os"))
        if target.export.dtype == "fp32" and _options(target).compute_units == "cpu_and_ne":
            message = "export.dtype is fp32, which the Neural Engine does not compute in"
            fix = "use export.dtype=fp16, or other backend.compute_units"
            problems.append(Problem(message, fix, key="export.dtype"))
        return problems

    def estimate(self, target: Target) -> Estimate:
        return SUPPORT.estimate(target, cache_width=2, scale_width=2)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        target, options = SUPPORT.resolve(target), _options(target)
        settings = Settings(options.minimum_os, target.export.dtype)
        cache = None if settings.stateful else "HALF"
        delegate = Delegate("CoreMLBackend", cache, True, {"compute_units": options.compute_units})
        inputs = {"tensors": upstream.tensors}
        link, twin = link_steps(target, options.shard_mb, _COMPILE, settings, delegate, inputs)
        memory = (700 << 20) + 2 * self.estimate(target).runtime_memory_bytes
        if sys.platform != "darwin":
            verify = Step(_READ_BACK, target.spec, {"model": link, **inputs}, memory=memory)
            return Steps(link, verify, runs_here=False)
        # The KV cache is fp16 whatever the rest computes in.
        half = replace(target, export=replace(target.export, dtype="fp16"))
        verify = replace(verify_step(half, upstream, link, memory=memory), stage=_RUN)
        return Steps(link, verify, twin=twin, precision=verify.params.precision)


BACKEND = CoremlBackend()
