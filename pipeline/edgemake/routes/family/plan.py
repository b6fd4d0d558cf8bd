"""The steps from a family's checkpoint to its file."""

import math
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from edgemake.backends.protocol import Backend, Estimate, Steps
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Input, Step
from edgemake.graph.layout import Int8Inputs, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.linker.contract import constant_methods
from edgemake.linker.target import Target, Upstream
from edgemake.quant import budget, calibrated, passthrough
from edgemake.quant.orders import guess_step
from edgemake.quant.stage import METHODS, rounding_step
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.recipe.schema.quant import Quant
from edgemake.routes.family.adapters import plan_adapters
from edgemake.routes.family.reference import KEPT_BYTES, GraphOpener
from edgemake.routes.family.vocabulary import Cut
from edgemake.routes.protocol import Checked, Outputs, Program, Reference, output_of
from edgemake.verify.app_runtime import min_release
from edgemake.verify.steps import reference_step, weight_checks

if TYPE_CHECKING:
    from edgemake.routes.family.model import FamilyModel

_TORCH = 700 << 20
_PRECISION = {"fp32": 0.0, "fp16": 2e-2, "bf16": 1e-1}


def file_size(backend: Backend, target: Target) -> budget.FileSize:
    return lambda layout: backend.estimate(replace(target, layout=layout)).file_bytes


def in_pytorch(
    spec: ModelSpec, context: int, tensors: Input, rounded: Int8Inputs = ()
) -> Reference:
    size = 4 * sum(map(math.prod, spec.shapes().values()))
    memory = _TORCH + min(size, KEPT_BYTES) + 6 * spec.block_weights
    exact = GraphOpener(spec, context)
    return Reference(exact, tensors, memory, replace(exact, rounded=rounded) if rounded else None)


@dataclass(frozen=True, kw_only=True)
class FamilyProgram(Program):
    """`target` has the final layout, on which a size budget has been spent."""

    target: Target
    upstream: Upstream
    steps: Steps


@dataclass(frozen=True, kw_only=True)
class FamilyChecked(Checked):
    """For a checkpoint that is quantized already, `quant` has its group size and `packed` says
    whether its integers "pass" or it is "requantize"d."""

    model: "FamilyModel"
    target: Target
    backend: Backend
    quant: Quant
    packed: str
    cut: Cut | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.target.spec)

    @property
    def estimate(self) -> Estimate:
        found = self.backend.estimate(self.target)
        spent = max(0, int((self.quant.budget_mb or 0) * 1e6) - found.file_bytes)
        return Estimate(found.file_bytes + spent, found.runtime_memory_bytes + spent)

    def resolved_recipe(self) -> dict[str, Any]:
        recipe = super().resolved_recipe()
        for key in ("group_size", "outlier_columns", "budget_mb", "budget_share"):
            recipe["quant"][key] = getattr(self.quant, key)
        recipe["quant"]["classifier"]["bits"] = self.quant.classifier.bits
        recipe["quant"]["rules"] = [asdict(rule) for rule in self.quant.rules]
        if isinstance(options := self.target.options, CpuOptions):
            recipe["backend"]["kv_cache_bits"] = options.kv_cache_bits
        recipe["export"]["external_weights"] = self.target.export.external_weights
        return recipe

    @property
    def built(self) -> "FamilyModel":
        """The model that the file holds."""
        return self.cut.model if self.cut else self.model

    def _tokenizer(self) -> Step | None:
        paired = min_release(self.composed.recipe) == "1.0"
        return self.built.tokenizer_step(self.target.export.context_length, paired_merges=paired)

    def _calibration(self, tokenizer: Step | None) -> Step:
        """With the checkpoint's own bos id, so that a change of metadata does not repeat it."""
        return calibrated.calibration_step(
            self.target.spec,
            self.built.weights,
            tokenizer,
            self.built.checkpoint.bos_id,
            self.composed.recipe.quant.calibration,
            self.texts.get("quant.calibration.text"),
        )

    def before_planning(self) -> list[Step]:
        """The step that turns `quant.budget_mb` into a layout."""
        if self.quant.budget_mb is None:
            return []
        target, tokens = self.target, self._calibration(self._tokenizer())
        weights, size = self.built.weights, file_size(self.backend, target)
        return [budget.allocate_step(target.spec, target.layout, self.quant, weights, tokens, size)]

    def _quantized(self, layout: Layout, tokens: Step) -> Input:
        spec, quant, weights = self.target.spec, self.quant, self.built.weights
        if self.packed == "pass":
            return passthrough.pass_step(spec, layout, quant, weights)
        if not layout:
            return weights
        orders, data_free = None, quant.method in METHODS
        if quant.outlier_columns and data_free and quant.budget_mb is None:
            orders = guess_step(spec, weights)
        elif quant.outlier_columns or quant.budget_mb is not None or quant.method == "guided":
            orders = calibrated.order_step(spec, weights, tokens)
        if data_free:
            return rounding_step(spec, layout, quant.method, weights, orders)
        return calibrated.quantize_step(spec, layout, quant, weights, tokens, orders)

    def plan(self, engine: Engine | None) -> FamilyProgram:
        target, weights, tokenizer = self.target, self.built.weights, self._tokenizer()
        earlier: Outputs = {}
        if engine and (first := self.before_planning()):
            earlier = engine.run(first)
            target = replace(target, layout=budget.layout_of(output_of(earlier, *first).result))
        spec, layout, tokens = target.spec, target.layout, self._calibration(tokenizer)
        tensors = self._quantized(layout, tokens)
        logits = reference_step(target, tensors, tokenizer)
        uncut = self.model.uncut(target.export.context_length, self.cut.file) if self.cut else None
        upstream = Upstream(weights, tensors, tokenizer, logits, tokens, uncut)
        own = self.backend.plan(target, upstream)
        steps, adapters = plan_adapters(replace(self, target=target), upstream, own)
        tuned = bool(layout) and self.packed != "pass" and self.quant.method not in METHODS
        costs, packing = None, self.model.checkpoint.packing
        if packing and self.packed == "requantize" and passthrough.compares_weights(self.quant):
            costs = passthrough.cost_step(spec, layout, packing, weights, tensors)
        export, fused = target.export, target.options.name == "xnnpack"
        rounded = target.int8_inputs
        return FamilyProgram(
            link=steps.link,
            tokenizer=tokenizer,
            reference=in_pytorch(spec, export.context_length, steps.tensors or tensors, rounded),
            constants=constant_methods(target, fused_attention=fused, rings=True),
            kernels=repr((spec, target.scheme, layout, export, target.options)),
            precision=max(_PRECISION[export.dtype], steps.precision),
            precision_fix=steps.precision_fix,
            unrun=None if steps.runs_here else steps.verify,
            checks=weight_checks(target, upstream, calibrated=tuned),
            calibration=tokens,
            costs=costs,
            adapters=adapters,
            uncut_tokenizer=uncut.tokenizer if uncut else None,
            earlier=earlier,
            target=target,
            upstream=upstream,
            steps=steps,
        )
