"""An Android phone's GPU. Its weights are named data, so parts compile once and are linked."""

import math

from edgemake.backends.cpu import COMPILE, linking
from edgemake.backends.cpu.params import PartCompile, Settings
from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.support import Support
from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem
from edgemake.linker.contract import constant_methods, most_tokens
from edgemake.linker.target import Target, Upstream

OPERATIONS = (
    *("linear", "norm", "mean", "rope", "cache", "attention", "full_attention", "reshape"),
    *("add", "subtract", "multiply", "scale", "bias", "sigmoid", "tanh", "gelu", "exact_gelu"),
)
# Each block keeps GPU memory for a whole chunk's activations.
SUPPORT = Support("vulkan", ("4w", "none"), ("fp32",), (4, None), 128, OPERATIONS)
_COMPILER = ("executorch", "torch", "torchao", "numpy")
_COMPILE = Stage("compile", "edgemake.backends.vulkan.compile_stage:run", _COMPILER)
_LINK = Stage("link", "edgemake.backends.vulkan.read_back:link", ("executorch",), light=True)
_VERIFY = Stage("verify", "edgemake.backends.vulkan.read_back:verify", ("executorch",), light=True)
_ROW_MULTIPLE = 4  # the compiler pads any other, and a padded tensor cannot be linked


class VulkanBackend:
    file_name = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        problems, shapes = SUPPORT.check(target), target.spec.shapes("matrix")
        context = target.export.context_length
        if (window := min(target.spec.windows_used, default=context)) < context:
            message = f"this model attends to {window} tokens, and Vulkan's attention has no window"
            fix = f"use export.context_length={window} or less, or backend=xnnpack"
            problems.append(Problem(message, fix, key="export.context_length"))
        uneven = [n for n in shapes if n in target.layout and shapes[n][0] % _ROW_MULTIPLE]
        if uneven:
            name = uneven[0]
            message = (
                f"{name} has {shapes[name][0]} rows, and the vulkan backend needs a multiple of "
                f"{_ROW_MULTIPLE} in a 4-bit matrix"
            )
            key = "quant.classifier.bits" if name == "classifier" else "quant.rules"
            problems.append(
                Problem(message, f"keep it in float: give it 32 bits with {key}", key=key)
            )
        return problems

    def estimate(self, target: Target) -> Estimate:
        return SUPPORT.estimate(target, cache_width=4, scale_width=4)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        target, size = SUPPORT.resolve(target), self.estimate(target).file_bytes
        spec, export = target.spec, target.export

        def step(params: PartCompile, label: str) -> Step:
            if not params.graph.matrices:  # lookups and pooling stay on the CPU
                return Step(COMPILE, params, label=label)
            weights = sum(math.prod(weight.shape) for weight in params.graph.weights)
            return Step(_COMPILE, params, label=label, memory=(900 << 20) + 12 * weights)

        # The portable kernels, so that the app needs no other delegate.
        settings = Settings(False, export.dtype, export.context_length, most_tokens(export))
        constants = constant_methods(target, fused_attention=True, rings=True)
        params, inputs = linking(target, settings, step, constants)
        tensors = {"tensors": upstream.tensors}
        link = Step(_LINK, params, inputs | tensors, memory=100 << 20, disk=size)
        verify = Step(_VERIFY, spec, {"model": link, **tensors}, memory=100 << 20)
        return Steps(link, verify, runs_here=False)


BACKEND = VulkanBackend()
