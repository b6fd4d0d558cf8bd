"""A checked recipe's steps, and what their outputs say of the artifact."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from edgemake.build.plugins import record_plugins
from edgemake.engine.graph import in_order
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Stage, Step, after
from edgemake.errors import Problem
from edgemake.evaluate.gates import check_gates, large_loss, size_mb
from edgemake.evaluate.own_task import warnings_of
from edgemake.formats import manifest
from edgemake.routes.family.adapter_checks import about
from edgemake.routes.protocol import AdapterPlan, Checked, Done, Outputs, Program, output_of
from edgemake.runtime.releases import CURRENT, newer_than
from edgemake.tasks import get_task
from edgemake.tasks.common.planning import TaskSteps
from edgemake.tasks.common.prompting import prompt_step
from edgemake.tasks.common.task import Task
from edgemake.verify.app_runtime import min_release, with_oldest
from edgemake.verify.steps import proof

_APP_FILES = Stage("app-files", "edgemake.build.app_files:write", light=True)
_UNVERIFIED = "verify.enabled is false, so this artifact has never been run"


@dataclass(frozen=True)
class Plan:
    """The route's `program` makes the file, and the task's `steps` verify and score it."""

    checked: Checked
    task: Task
    program: Program
    steps: TaskSteps
    app_files: Step | None
    prompt: Step | None  # its result joins the manifest's `prompt`

    @property
    def verify(self) -> Step | None:
        return self.steps.verify if self.checked.composed.recipe.verify.enabled else None

    @property
    def expected(self) -> Step | None:
        return self.steps.expected if self.verify else None

    @cached_property
    def evaluation(self) -> Step | None:
        """The full one if the recipe or a gate asks for it, or else the loss probe."""
        if self.steps.evaluation or not (self.verify and self.steps.probe):
            return self.steps.evaluation
        return after(self.verify, self.steps.probe)

    @property
    def shipped(self) -> list[Step]:
        """The steps whose files are published."""
        return [
            step for step in (self.app_files, self.program.tokenizer, self.program.link) if step
        ]

    @property
    def measured(self) -> tuple[Step, ...]:
        """The steps that make, verify and score the file, which is all that a sweep needs."""
        measures = (self.verify, self.evaluation, self.program.costs, *self.steps.own_task)
        adapted = (s for a in self.program.adapters.values() for s in (a.verify, a.evaluation))
        return tuple(filter(None, (*self.shipped[::-1], *measures, *adapted)))

    @property
    def wanted(self) -> tuple[Step, ...]:
        """What a build must run."""
        return (*self.measured, *filter(None, (self.prompt, self.expected)))


def plan(checked: Checked, engine: Engine | None) -> Plan:
    """The engine runs only what is needed to plan, such as the spending of a size budget."""
    task, program = get_task(checked.model.task), checked.plan(engine)
    files = Step(_APP_FILES, texts) if (texts := task.app_files(checked)) else None
    prompt, rewinds = None, program.constants.get("can_rewind", True)
    if (gated := task.gated(checked)) and program.tokenizer:
        prompt = prompt_step(gated, checked.eos_ids, rewinds, program.tokenizer)
    return Plan(checked, task, program, task.plan(checked, program), files, prompt)


def expected_case(plan: Plan, outputs: Outputs) -> Any:
    """What goes into expected.json, if anything does."""
    return output_of(outputs, plan.expected).result["expected"] if plan.expected else None


def _verified(verify: Step | None, done: Done) -> dict[str, Any] | None:
    return proof(verify, lambda step: done(step).result) if verify else None


def shipped_files(plan: Plan, outputs: Outputs) -> dict[str, File]:
    return {name: f for step in plan.shipped for name, f in output_of(outputs, step).files.items()}


def describe(plan: Plan, outputs: Outputs) -> dict[str, Any]:
    """The manifest."""
    checked, program, done = plan.checked, plan.program, partial(output_of, outputs)
    recipe, files = checked.composed.recipe, shipped_files(plan, outputs)
    # Only the stages that decide the bytes: the others' figures may differ between CPUs.
    makers = in_order([*program.earlier, *plan.shipped[::-1]])
    stages = {
        o.key: {"stage": step.stage.name, "label": step.label, "key": o.key, "digest": o.digest}
        for step in makers
        for o in [done(step)]
    }
    libraries = {name for step in (*makers, plan.steps.verify) for name in step.stage.libraries}
    tokenizer, linked = (
        done(program.tokenizer).result if program.tokenizer else {},
        done(program.link),
    )
    # An app on an older release can call the file's methods itself.
    later = newer_than(min_release(recipe) or CURRENT, plan.task.NEEDS)
    needs = dict(plan.task.NEEDS.items() - later.items()) | tokenizer.get("needs", {})
    prompt = tokenizer.get("prompt")

    def runtime(result: Mapping[str, Any], file: str) -> dict[str, Any]:
        return with_oldest(result["runtime"], files[file].path, needs, recipe)

    def listed(named: Mapping[str, File]) -> dict[str, Any]:
        return {n: {"sha256": f.digest, "bytes": f.size} for n, f in sorted(named.items())}

    adapters = {
        name: {
            "model_file": each.file,
            "runtime": runtime(linked.result["adapters"][each.file], each.file),
            "verified": _verified(each.verify, done),
        }
        for name, each in program.adapters.items()
    }
    ids = {"bos_id": checked.bos_id, "eos_ids": checked.eos_ids}
    return {
        "format": manifest.FORMAT,
        "recipe": checked.resolved_recipe(),
        "task": plan.task.NAME,
        "model": checked.settings,
        "metadata": ids | {"extra": recipe.metadata.extra},
        "inputs": listed({**checked.model.fetched.files, **checked.texts}),
        "outputs": listed(files),
        "model_file": checked.file_name,
        "tokenizer_file": tokenizer.get("file"),
        "prompt": {**(prompt or {}), **done(plan.prompt).result} if plan.prompt else prompt,
        "usage_file": manifest.USAGE_NAME,
        **({"expected_file": manifest.EXPECTED_NAME} if expected_case(plan, outputs) else {}),
        "memory_bytes": checked.memory_bytes(
            files[checked.file_name].size, linked.result["runtime"]
        ),
        "stages": list(stages.values()),
        "toolchain": manifest.toolchain(libraries),
        "runtime": runtime(linked.result, checked.file_name),
        "verified": _verified(plan.verify, done),
        **({"adapters": adapters} if adapters else {}),
        **record_plugins(checked, plan.task),
    }


def _adapter_metrics(plan: AdapterPlan, done: Done) -> dict[str, Any]:
    scores = done(plan.evaluation).result if plan.evaluation else {}
    return {"size_mb": size_mb(done(plan.link).files[plan.file].path), **scores}


def measure(plan: Plan, outputs: Outputs) -> dict[str, Any]:
    """What goes into metrics.json."""
    program, own, done = plan.program, plan.steps.own_task, partial(output_of, outputs)
    model = done(program.link).files[plan.checked.file_name]
    found: dict[str, Any] = {"size_mb": size_mb(model.path)}
    for step in filter(None, (plan.evaluation, program.costs)):
        found |= done(step).result
    if program.adapters:
        found["adapters"] = {n: _adapter_metrics(a, done) for n, a in program.adapters.items()}
    return found | own.metrics({step: done(step) for step in own})


def failed_gates(plan: Plan, outputs: Outputs, metrics: Mapping[str, Any]) -> list[Problem]:
    model = output_of(outputs, plan.program.link).files[plan.checked.file_name]
    return check_gates(plan.checked.composed.recipe.gates, model.path, metrics)


def _large_loss(plan: Plan, metrics: Mapping[str, Any]) -> list[Problem]:
    names, composed = (metric.name for metric in plan.task.METRICS), plan.checked.composed
    return list(map(composed.locate, large_loss(metrics, names, composed.recipe)))


def warnings(plan: Plan, outputs: Outputs, metrics: Mapping[str, Any]) -> list[Problem]:
    """What verifying and scoring the model warned of."""
    verified = _verified(plan.verify, partial(output_of, outputs))
    said = verified["warnings"] if verified else [_UNVERIFIED]
    return [
        *warnings_of(metrics),
        *_large_loss(plan, metrics),
        *(Problem(text, severity="warning") for text in said),
    ]


def adapter_problems(plan: Plan, outputs: Outputs) -> list[Problem]:
    """The gates that an adapter's file fails, and what verifying it warned of."""
    found, done = [], partial(output_of, outputs)
    for name, each in plan.program.adapters.items():
        path, verified = done(each.link).files[each.file].path, _verified(each.verify, done)
        metrics = _adapter_metrics(each, done)
        own = check_gates(plan.checked.composed.recipe.gates, path, metrics)
        own += _large_loss(plan, metrics)
        own += [Problem(text, severity="warning") for text in (verified or {}).get("warnings", ())]
        found += [about(name, problem) for problem in own]
    return found
