"""Checks a recipe against a family's checkpoint, and chooses the format of each matrix."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from edgemake.backends import get_backend
from edgemake.backends.protocol import Estimate
from edgemake.checkpoint.ids import resolve_ids
from edgemake.checkpoint.load import Checkpoint, read_model
from edgemake.engine.machine import total_memory
from edgemake.engine.step import File, Input, Step
from edgemake.engine.store import Store
from edgemake.errors import Problem
from edgemake.evaluate.gates import limits
from edgemake.graph.layout import Layout
from edgemake.graph.spec import ModelSpec
from edgemake.linker.one_call import SCHEMA, TASK
from edgemake.linker.target import Target, Uncut
from edgemake.quant import budget, calibrated, passthrough
from edgemake.quant.auto import NARROW, WIDE, choose_scheme
from edgemake.quant.defaults import Limits, with_default_widths
from edgemake.quant.schemes import plan_layout
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema import Recipe, Vocabulary
from edgemake.recipe.schema.quant import Quant
from edgemake.routes.family.adapter_checks import Adapter, check_adapters, read_adapters
from edgemake.routes.family.half_cache import with_half_cache
from edgemake.routes.family.plan import FamilyChecked, file_size, in_pytorch
from edgemake.routes.family.vocabulary import Cut, cut_vocabulary
from edgemake.routes.protocol import Model, Reference
from edgemake.sources import Fetched
from edgemake.tokenizer import load, whole
from edgemake.verify.app_runtime import check_min_runtime
from edgemake.verify.judge_steps import judge_step

_WHOLE_FILE_GB = 5
_ROOM = 256  # tokens that a default context leaves beside the shortest


@dataclass(frozen=True, kw_only=True)
class FamilyModel(Model):
    checkpoint: Checkpoint
    adapters: Mapping[str, Adapter] = field(default_factory=dict)

    @property
    def weights(self) -> dict[str, File]:
        return {name: self.fetched.files[name] for name in self.checkpoint.weight_files}

    def float_reference(self, context: int) -> Reference:
        return in_pytorch(self.checkpoint.spec, context, self.weights)

    def tokenizer_step(self, context: int, *, paired_merges: bool = False) -> Step | None:
        if not (info := self.checkpoint.tokenizer):
            return None
        files, reading = self.fetched.files, self.checkpoint.reading
        if reading:
            return whole.ship_step(info, files, context, reading.lower_case, reading.prompts)
        return load.ship_step(info, files, paired_merges=paired_merges)

    def uncut(self, context: int, kept: File) -> Uncut:
        """This model, for scoring a file that has only the `kept` of its tokens."""
        tokenizer = self.tokenizer_step(context)
        assert tokenizer, "a vocabulary is cut by its tokenizer"
        return Uncut(self.checkpoint.spec, self.weights, tokenizer, kept)

    def judge(self, recipe: Recipe, run: str, subject: Any, inputs: Mapping[str, Input]) -> Step:
        files, memory = self.fetched.files, _memory_for_a_run(recipe)
        return judge_step(run, subject, self.checkpoint, files, recipe.params, inputs, memory)

    def fits(self, settings: Mapping[str, Any], context: int) -> bool:
        spec = self.checkpoint.spec
        sizes = settings.get("dim"), settings.get("vocab_size")
        return (spec.dim, spec.vocab_size) == sizes and spec.longest >= context

    def refusals(self, recipe: Recipe) -> Iterator[Problem]:
        yield from _own_methods(recipe, self.checkpoint.spec)
        stated = {"source.inputs": recipe.source.inputs, "export.shapes": recipe.export.shapes}
        for key in filter(stated.get, stated):
            message = f"{key} has no effect, as the {self.family} family builds this model"
            yield Problem(message, "remove it, or set export.route=exported", key=key)

    def check(self, composed: Composed) -> FamilyChecked:
        composed = _with_defaults(composed, self.checkpoint)
        cut = cut_vocabulary(composed.recipe, self)
        checkpoint = (cut.model if cut else self).checkpoint
        over_gate = partial(_over_size_gate, composed.recipe, checkpoint)
        composed, why_scheme = choose_scheme(composed, checkpoint, over_gate)
        return replace(_check(composed, self, cut), why_scheme=why_scheme)


def read_family(recipe: Recipe, fetched: Fetched, store: Store) -> FamilyModel:
    paths = {name: file.path for name, file in fetched.files.items()}
    checkpoint = read_model(paths, recipe.params, carry_on=True, task=recipe.task)
    adapters, problems = dict[str, Adapter](), list[Problem]()
    if checkpoint.spec.continues_text:
        adapters, problems = read_adapters(recipe, fetched.files, checkpoint)
    return FamilyModel(
        fetched=fetched,
        store=store,
        task=checkpoint.spec.task,
        family=checkpoint.family,
        problems=(*checkpoint.problems, *problems),
        checkpoint=checkpoint,
        adapters=adapters,
    )


def _with_defaults(composed: Composed, checkpoint: Checkpoint) -> Composed:
    quant, export, groups = composed.recipe.quant, composed.recipe.export, composed.groups
    # An older project's conf/config.yaml names 4 bits, and means them for language models only.
    is_inherited = quant.scheme == NARROW and not composed.stated("quant.scheme")
    if is_inherited and not checkpoint.spec.continues_text:
        eight_bits: dict[str, Any] = {"scheme": WIDE, "group_size": None, "method": "rtn"}
        unstated = {k: v for k, v in eight_bits.items() if not composed.stated(f"quant.{k}")}
        quant, groups = replace(quant, **unstated), {**groups, "quant": WIDE}
    if not composed.stated("export.context_length"):
        usual = max(export.context_length, 1 << (checkpoint.spec.shortest + _ROOM).bit_length())
        usual = export.context_length if checkpoint.spec.continues_text else usual
        export = replace(export, context_length=min(checkpoint.max_context or usual, usual))
    recipe = replace(composed.recipe, quant=quant, export=export)
    return replace(composed, recipe=recipe, groups=groups)


def _own_methods(recipe: Recipe, spec: ModelSpec) -> Iterator[Problem]:
    if spec.continues_text:
        return
    for name in sorted(recipe.metadata.extra.keys() & {TASK, SCHEMA, *spec.methods} - {"forward"}):
        key = f"metadata.extra.{name}"
        yield Problem(f"{key} is a method that edgemake writes itself", "remove it", key=key)


def _check_export(composed: Composed, checkpoint: Checkpoint) -> Iterator[Problem]:
    export, key = composed.recipe.export, "export.context_length"
    context, chunk = export.context_length, export.prefill_chunk
    trained, spec = checkpoint.max_context, checkpoint.spec
    nodes = [node for part in spec.for_context(context).parts for node in part.graph.nodes]
    if rope := next((node.rope for node in nodes if node.rope and node.rope.long), None):
        yield Problem(
            f"export.context_length is {context}, so RoPE's long factors apply at every position",
            f"set it to {rope.original_context} or less to match transformers on short texts",
            key=key,
            severity="warning",
        )
    if context < spec.shortest and not spec.continues_text:
        message = f"{key} leaves no room for a text"
        yield Problem(message, f"set it to {spec.shortest} or more", key=key)
    if context > spec.longest:
        message = f"export.context_length is {context}, but the model has {spec.longest} positions"
        yield Problem(message, f"set it to {spec.longest} or less", key=key)
    elif trained and context > trained:
        yield Problem(
            f"export.context_length is {context}, but the model was trained on {trained} positions",
            f"set it to {trained} or less; past that, expect gibberish",
            key=key,
            severity="warning",
        )
    elif checkpoint.reading and context < (trained or 0) and not composed.stated(key):
        message = f"texts are cut at {context} tokens, though the model reads {trained}"
        yield Problem(message, f"set {key}={trained}", key=key, severity="warning")
    if chunk and chunk > context:
        message = f"export.prefill_chunk is {chunk}, more than the context of {context}"
        yield Problem(message, f"set it to {context} or less", key="export.prefill_chunk")
    if chunk and chunk > 1 and not export.dynamic_shape:
        message = "export.prefill_chunk has no effect, as export.dynamic_shape is false"
        yield Problem(message, "remove one of the two", key="export.prefill_chunk")


def _memory_for_a_run(recipe: Recipe) -> int:
    """Never the machine's own figure, since it decides what verify does, and so the manifest."""
    return int((recipe.launcher.memory_gb or _WHOLE_FILE_GB) * 1e9)


def _check_memory(recipe: Recipe, estimate: Estimate) -> Iterator[Problem]:
    needed, has = estimate.runtime_memory_bytes, total_memory()
    if recipe.verify.enabled and has * 2 // 3 < needed <= _memory_for_a_run(recipe):
        yield Problem(
            f"verify takes {needed / 1e9:.1f} GB of this machine's {has / 1e9:.1f}",
            f"set launcher.memory_gb={has / 2e9:.1f} to run it part by part",
            key="launcher.memory_gb",
            severity="warning",
        )


def _size_gate(recipe: Recipe) -> float:
    """The most bytes that the gates allow."""
    gates = (limit for _, limit in limits(recipe.gates))
    ceilings = (g.limit for g in gates if g.metric == "size_mb" and g.relation.startswith("<"))
    return min(ceilings, default=math.inf) * 1e6


def _over_size_gate(recipe: Recipe, checkpoint: Checkpoint, quant: Quant) -> bool:
    if (ceiling := _size_gate(recipe)) == math.inf:
        return False
    spec = checkpoint.spec.for_context(recipe.export.context_length)
    layout, problems = plan_layout(spec, quant)
    target = Target(spec, quant.scheme, layout, recipe.export, recipe.backend, None, (), {}, None)
    backend = get_backend(recipe.backend.name)
    if any(problem.severity == "error" for problem in (*problems, *backend.check(target))):
        return False
    return backend.estimate(target).file_bytes > ceiling


def _check(composed: Composed, model: FamilyModel, cut: Cut | None) -> FamilyChecked:
    recipe, built = composed.recipe, cut.model if cut else model
    checkpoint, export = built.checkpoint, replace(recipe.export, vocabulary=Vocabulary())
    spec, packing = checkpoint.spec.for_context(recipe.export.context_length), checkpoint.packing
    problems = [*cut.problems] if cut else []
    bos_id, eos_ids, of_ids = resolve_ids(
        model.checkpoint, recipe.metadata.bos_id, recipe.metadata.eos_ids
    )
    if cut:
        bos_id, eos_ids = bos_id and cut.renumbered(bos_id), tuple(map(cut.renumbered, eos_ids))
    quant = passthrough.adopt_formats(spec, recipe.quant, packing, composed.stated)
    layout, of_layout = plan_layout(spec, quant)
    packed, of_packed = passthrough.choose_route(
        spec, layout, quant, packing, adapter=bool(recipe.source.adapter)
    )
    problems += (of_adapters := list(check_adapters(recipe, model.adapters, checkpoint)))
    shares = bool(model.adapters) and not of_adapters
    kind = checkpoint.tokenizer.kind if checkpoint.tokenizer else None
    target = Target(
        spec,
        quant.scheme,
        layout,
        replace(export, external_weights=True) if shares else export,
        recipe.backend,
        bos_id,
        eos_ids,
        recipe.metadata.extra,
        kind,
        _memory_for_a_run(recipe),
    )
    backend = get_backend(recipe.backend.name)
    of_backend = backend.check(target)
    fits = not any(problem.severity == "error" for problem in (*of_layout, *of_backend))
    size, problems = file_size(backend, target), [*problems, *of_ids, *of_layout, *of_packed]
    if fits:
        fixed_order = "source.adapters is set" if recipe.source.adapters else None
        fixed_order = "the checkpoint's integers pass through" if packed == "pass" else fixed_order
        bounds = Limits(size, _size_gate(recipe), packing, fixed_order)
        quant, of_defaults = with_default_widths(spec, quant, bounds, composed.stated)
        layout = plan_layout(spec, quant)[0]
        target, problems = replace(target, layout=layout), [*problems, *of_defaults]

    def objections(other: Layout) -> list[Problem]:
        return backend.check(replace(target, layout=other))

    key = "quant.budget_mb" if quant.budget_mb == recipe.quant.budget_mb else "quant.budget_share"
    problems += of_backend
    problems += budget.check_budget(spec, layout, quant, size, objections, key) if fits else []
    problems += calibrated.check_calibration(spec, quant, packed, key)
    problems += _check_export(composed, checkpoint)
    for_runner = None if checkpoint.reading else checkpoint.tokenizer
    problems += check_min_runtime(recipe, spec, for_runner, built.paths)
    if not any(problem.severity == "error" for problem in (*model.problems, *problems)):
        target = with_half_cache(target, built.weights, model.store)
        problems += _check_memory(recipe, backend.estimate(target))
    sizes = f"{spec.n_layers} layers of width {spec.dim}, {spec.vocab_size} tokens"
    return FamilyChecked(
        composed=composed,
        model=model,
        problems=tuple(problems),
        summary=f"{checkpoint.family}, {sizes}",
        has_tokenizer=checkpoint.tokenizer is not None,
        file_name=backend.file_name,
        bos_id=bos_id,
        eos_ids=eos_ids,
        prompts=checkpoint.reading.prompts if checkpoint.reading else {},
        target=target,
        backend=backend,
        quant=quant,
        packed=packed,
        cut=cut,
        texts=cut.texts if cut else {},
    )
