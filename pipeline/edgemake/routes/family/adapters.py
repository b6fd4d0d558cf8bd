"""Plans a NAME.pte for each of `source.adapters`. Each is verified and scored as model.pte is."""

from dataclasses import replace
from typing import TYPE_CHECKING

from edgemake.backends.protocol import Steps
from edgemake.engine.step import Stage, Step, after
from edgemake.evaluate.loss_probe import probe_step
from edgemake.evaluate.steps import score_step, wants_score
from edgemake.linker.adapters import link_together
from edgemake.linker.target import Upstream
from edgemake.routes.protocol import AdapterPlan
from edgemake.verify.app_runtime import with_app_checks
from edgemake.verify.judge_steps import JUDGE, text_judge_step
from edgemake.verify.on_device import OF_TEXT, device_check
from edgemake.verify.steps import reference_step, split_by_inputs

if TYPE_CHECKING:
    from edgemake.routes.family.plan import FamilyChecked

_UPDATES = Stage("adapter", "edgemake.checkpoint.unmerged:write_updates", ("numpy",), light=True)


def _given(step: Step, **inputs: Step) -> Step:
    return replace(step, inputs={**step.inputs, **inputs})


def _on(step: Step, file: str) -> Step:
    return replace(step, params=replace(step.params, file=file), label=file)


def plan_adapters(
    checked: "FamilyChecked", upstream: Upstream, base: Steps
) -> tuple[Steps, dict[str, AdapterPlan]]:
    """The base model's steps, whose link now writes every file, and each adapter's."""
    adapters, backend, recipe = checked.model.adapters, checked.backend, checked.composed.recipe
    if not adapters:
        return base, {}
    links, twins, proofs, extra = {}, dict[str, Step](), {}, 0
    for name, adapter in adapters.items():
        file, target = f"{name}.pte", replace(checked.target, spec=adapter.spec)
        updates = Step(_UPDATES, adapter.spec.base, {"weights": adapter.weights}, name)
        reference = reference_step(target, upstream.tensors, upstream.tokenizer)
        reference = replace(_given(reference, adapter=updates), label=file)
        own = backend.plan(target, replace(upstream, reference=reference))
        links[file], proofs[name] = _given(own.link, adapter=updates), own.verify
        twins |= {file: _given(own.twin, adapter=updates)} if own.twin else {}
        extra += own.link.disk - base.link.disk
    link = link_together(base.link, links, extra)
    twin = base.twin and link_together(base.twin, twins, extra)
    steps = replace(base, link=link, verify=_given(base.verify, model=link), twin=twin)
    plans = {}
    for (name, adapter), file in zip(adapters.items(), links, strict=True):
        verify = evaluation = None
        if recipe.verify.enabled:
            target = replace(checked.target, spec=adapter.spec)
            files = {**checked.model.fetched.files, **adapter.weights}
            judge = text_judge_step(
                adapter.merged, files, recipe.params, upstream.tokenizer, target.memory
            )
            verify = with_app_checks(_on(_given(proofs[name], model=link), file), recipe)
            there = device_check(verify, checked.composed, OF_TEXT)
            verify = split_by_inputs(_given(verify, **{JUDGE: judge}, **there), target)
            weights = {"tensors": upstream.tensors, "adapter": links[file].inputs["adapter"]}
            memory = checked.estimate.runtime_memory_bytes
            evaluation = after(verify, probe_step(target, steps, weights, judge, memory, file))
        if wants_score(recipe):
            merged, text = (
                replace(upstream, weights=adapter.weights),
                checked.texts.get("eval.text"),
            )
            evaluation = _on(score_step(checked.target, merged, steps, recipe.eval, text), file)
        plans[name] = AdapterPlan(file, link, verify, evaluation)
    return steps, plans
