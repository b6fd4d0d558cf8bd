"""An Android phone's GPU. Its weights are named data, so parts compile once and are linked."""

from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.support import Support, matrices
from edgemake.backends.traced.params import Lowering, PartCompile
from edgemake.backends.traced.parts import Head, split
from edgemake.engine.task import Input, Stage, Task
from edgemake.errors import Problem, raise_errors
from edgemake.linker.contract import constant_methods, most_tokens
from edgemake.linker.stage import Linking, Placement
from edgemake.linker.target import Target, Upstream

# Each block keeps GPU memory for a whole chunk's activations.
SUPPORT = Support("vulkan", ("4w", "none"), ("fp32",), (4, None), chunk=128)

_COMPILER = ("executorch", "torch", "torchao", "numpy")
_COMPILE_HEAD = Stage("compile", "edgemake.backends.traced.compile:compile_part", _COMPILER)
_COMPILE = Stage("compile", "edgemake.backends.vulkan.compile_stage:run", _COMPILER)
_LINK = Stage("link", "edgemake.backends.vulkan.link_stage:run", ("executorch",), light=True)
_VERIFY = Stage("verify", "edgemake.backends.vulkan.verify_stage:run", ("executorch",), light=True)
_ROW_MULTIPLE = 4  # the compiler pads any other, and a padded tensor cannot be linked


class VulkanBackend:
    file_name = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        problems, shapes = SUPPORT.check(target), target.spec.shapes()
        context = target.export.context_length
        if (window := min(filter(None, target.spec.windows), default=context)) < context:
            message = f"this model attends to {window} tokens, and Vulkan's attention has no window"
            fix = f"use export.context_length={window} or less, or backend=xnnpack"
            problems.append(Problem(message, fix, key="export.context_length"))
        uneven = [
            n for n in matrices(target) if n in target.layout and shapes[n][0] % _ROW_MULTIPLE
        ]
        if uneven:
            name = uneven[0]
            message = (
                f"{name} has {shapes[name][0]} rows, and the vulkan backend needs a multiple of "
                f"{_ROW_MULTIPLE} in a 4-bit matrix"
            )
            key = "quant.classifier.bits" if name == "classifier" else "quant.rules"
            problems.append(
                Problem(message, f"keep it in float through {key}, as 32 bits", key=key)
            )
        return problems

    def estimate(self, target: Target) -> Estimate:
        return SUPPORT.estimate(target, cache_width=4, scale_width=4)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        raise_errors(self.check(target))  # a size budget may have changed the widths since
        target, size = SUPPORT.resolve(target), self.estimate(target).file_bytes
        spec, export, last_only = target.spec, target.export, target.export.logits == "last"
        uses = split(
            spec, target.layout, export.context_length, last_only=last_only, always_mask=False
        )
        lowering = Lowering(True, export.dtype, most_tokens(export))
        names = {part: f"part{i}" for i, part in enumerate(dict.fromkeys(u.part for u in uses))}
        inputs: dict[str, Input] = {
            name: Task(
                _COMPILE_HEAD if isinstance(part, Head) else _COMPILE,
                PartCompile(part, lowering),
                label=type(part).__name__.lower(),
                memory=(900 << 20) + 12 * spec.vocab_size * spec.dim,
            )
            for part, name in names.items()
        }
        placements = tuple(Placement(names[u.part], u.prefix, u.inputs, u.outputs) for u in uses)
        constants = constant_methods(target, fused_attention=True)
        params = Linking(spec, placements, export.context_length, constants, external=False)
        tensors = {"tensors": upstream.tensors}
        link = Task(_LINK, params, inputs | tensors, memory=100 << 20, disk=size)
        verify = Task(_VERIFY, spec, {"model": link, **tensors}, memory=100 << 20)
        return Steps(link, verify, runs_here=False)


BACKEND = VulkanBackend()
