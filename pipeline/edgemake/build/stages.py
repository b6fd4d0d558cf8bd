"""The one place that wires the stages into a build: compose, fetch, check, plan, run, publish."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from edgemake.backends.protocol import Steps
from edgemake.build import targets, usage
from edgemake.build.adapters import AdapterPlan, judge_adapters, plan_adapters
from edgemake.build.checking import Checked, Model, check_recipe, file_size, load_model, located
from edgemake.build.publish import check_destination, publish, with_targets
from edgemake.build.targets import Contents
from edgemake.engine.graph import in_order
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Failure, Input, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import Problem, VerificationError
from edgemake.evaluate.gates import check_gates, size_mb
from edgemake.evaluate.own_task import OwnTask, cut_short, plan_own_task
from edgemake.evaluate.steps import score_step, wants_score
from edgemake.formats import manifest
from edgemake.graph.layout import Layout
from edgemake.graph.spec import TEXT_TASK
from edgemake.linker.target import Upstream
from edgemake.quant import budget, calibrated, passthrough
from edgemake.quant.stage import METHODS, rounding_step
from edgemake.recipe.compose import compose
from edgemake.recipe.composed import Composed
from edgemake.recipe.targets import each_target
from edgemake.tasks.common import planning
from edgemake.tasks.media import planning as media
from edgemake.tokenizer.load import ship_step
from edgemake.verify.app_runtime import min_release, with_app_checks, with_oldest
from edgemake.verify.steps import proof, reference_step, with_source_checks

__all__ = ["Checked", "Model", "check_recipe", "load_model"]

Outputs = Mapping[Step, Output | Failure]
T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """`tasks` are what a build must run. `earlier` ran during planning, to settle the layout."""

    checked: Checked
    upstream: Upstream
    steps: Steps
    evaluation: Step | None
    requantizing: Step | None
    earlier: Outputs
    own_task: OwnTask = OwnTask()
    adapters: Mapping[str, AdapterPlan] = field(default_factory=dict)

    @property
    def verify(self) -> Step | None:
        return self.steps.verify if self.checked.composed.recipe.verify.enabled else None

    @property
    def tasks(self) -> tuple[Step, ...]:
        wanted = (self.steps.link, self.upstream.tokenizer, self.verify, self.evaluation)
        adapted = (t for each in self.adapters.values() for t in (each.verify, each.evaluation))
        return tuple(filter(None, (*wanted, self.requantizing, *self.own_task, *adapted)))


@dataclass(frozen=True)
class StageReport:
    """`status` is "cached" or "ran"; in a dry run "cached", "run" or "waits", with reasons."""

    stage: str
    label: str
    status: str
    seconds: float = 0.0
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """A dry run has no manifest and no metrics.

    With `targets`, the metrics are by target, `stages` are those of all, and `model` is the first.
    """

    name: str
    out: Path
    model: Path
    manifest: Mapping[str, Any] | None
    metrics: Mapping[str, Any] | None
    stages: tuple[StageReport, ...]
    problems: tuple[Problem, ...]
    targets: Mapping[str, "Built"] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckReport:
    """With `targets`, the other fields are the first one's, and `problems` those of all."""

    name: str
    family: str
    model: Mapping[str, Any]
    recipe: Mapping[str, Any]
    bos_id: int | None
    eos_ids: tuple[int, ...]
    file_bytes: int
    runtime_memory_bytes: int
    problems: tuple[Problem, ...]
    targets: Mapping[str, "CheckReport"] = field(default_factory=dict)
    why_scheme: str | None = None  # where `quant: auto` chose it


def _sources(checked: Checked) -> tuple[Input, Step | None, Step]:
    """The weights, the tokenizer and the calibration tokens."""
    checkpoint, files = checked.model.checkpoint, checked.model.fetched.files
    weights = {name: files[name] for name in checkpoint.weight_files}
    info, paired = checkpoint.tokenizer, min_release(checked.composed.recipe) == "1.0"
    tokenizer = ship_step(info, files, paired_merges=paired) if info else None
    if checkpoint.reading:
        tokenizer = planning.ship_step(checkpoint, files, checked.target.export.context_length)
    settings = checked.composed.recipe.quant.calibration
    text = checked.texts.get("quant.calibration.text")
    # The checkpoint's own bos id, so that a change of metadata does not calibrate again.
    tokens = calibrated.calibration_step(
        checked.target.spec, weights, tokenizer, checkpoint.bos_id, settings, text
    )
    return weights, tokenizer, tokens


def _allocation(checked: Checked) -> Step | None:
    """The task that turns `quant.budget_mb` into a layout."""
    target = checked.target
    if checked.quant.budget_mb is None:
        return None
    weights, _, tokens = _sources(checked)
    size = file_size(checked.backend, target)
    return budget.allocate_step(target.spec, target.layout, checked.quant, weights, tokens, size)


def _quantized(checked: Checked, layout: Layout, weights: Input, tokens: Step) -> Input:
    spec, quant = checked.target.spec, checked.quant
    if checked.route == "pass":
        return passthrough.pass_step(spec, layout, quant, weights)
    if not layout:
        return weights
    if quant.method in METHODS:
        return rounding_step(spec, layout, quant.method, weights)
    return calibrated.quantize_step(spec, layout, quant, weights, tokens)


def _done(outputs: Outputs, task: Step) -> Output:
    output = outputs[task]
    if isinstance(output, Failure):
        raise output.error
    return output


def _plan_task(checked: Checked, upstream: Upstream) -> Plan:
    """Only the link is the backend's, for a model that does not generate text."""
    target, recipe, evaluation = checked.target, checked.composed.recipe, None
    steps = planning.steps_of(recipe, target, upstream, checked.backend.plan(target, upstream).link)
    if upstream.tokenizer and (wants_score(recipe) or recipe.eval.examples):
        encoding = replace(planning.encoding_of(target, upstream), tokens=recipe.eval.tokens)
        texts = checked.texts.get("eval.text"), checked.wanted.examples
        samples = planning.samples_step(encoding, upstream.tokenizer, *texts)
        evaluation = planning.score_step(steps.link, samples, (target.spec, upstream.weights))
    return Plan(checked, upstream, steps, evaluation, None, {})


def _plan_media(checked: Checked, upstream: Upstream) -> Plan:
    target, recipe, evaluation = checked.target, checked.composed.recipe, None
    steps = media.steps_of(recipe, target, upstream, checked.backend.plan(target, upstream).link)
    if upstream.tokenizer and (wants_score(recipe) or recipe.eval.examples):
        setup, exact = media.setup_of(target, recipe.eval), (target.spec, upstream.weights)
        evaluation = media.score_step(setup, steps.link, upstream.tokenizer, checked.wanted, exact)
    return Plan(checked, upstream, steps, evaluation, None, {})


def plan(checked: Checked, engine: Engine) -> Plan:
    """The graph of a build. The engine runs nothing, unless a size budget must be spent first."""
    earlier: Outputs = {}
    if allocation := _allocation(checked):
        earlier = engine.run([allocation])
        layout = budget.layout_of(_done(earlier, allocation).result)
        checked = replace(checked, target=replace(checked.target, layout=layout))
    target, recipe = checked.target, checked.composed.recipe
    weights, tokenizer, tokens = _sources(checked)
    tensors = _quantized(checked, target.layout, weights, tokens)
    upstream = Upstream(
        weights, tensors, tokenizer, reference_step(target, tensors, tokenizer), tokens
    )
    if target.spec.task != TEXT_TASK:
        return (_plan_task if checked.model.checkpoint.reading else _plan_media)(checked, upstream)
    steps, adapters = plan_adapters(checked, upstream, checked.backend.plan(target, upstream))
    tuned = (
        isinstance(tensors, Step)
        and checked.route != "pass"
        and checked.quant.method not in METHODS
    )
    pte = checked.backend.file_name.endswith(".pte")
    verify = with_source_checks(steps.verify, target, upstream, calibrated=tuned, pte=pte)
    steps = replace(steps, verify=with_app_checks(verify, recipe))
    evaluation = cost = None
    # Requantizing is costed by comparing weights, or by scoring if the method folds them.
    again = checked.route == "requantize"
    by_weight = again and passthrough.compares_weights(checked.quant)
    if wants_score(recipe) or (again and not by_weight and tokenizer):
        evaluation = score_step(
            target, upstream, steps, recipe.eval, checked.texts.get("eval.text")
        )
    if by_weight and (packing := checked.model.checkpoint.packing):
        cost = passthrough.cost_step(target.spec, target.layout, packing, weights, tensors)
    own = OwnTask()
    if recipe.eval.examples or recipe.eval.tasks:
        like = score_step(target, upstream, replace(steps, twin=None), recipe.eval, None)
        context = target.export.context_length
        own = plan_own_task(like, recipe.eval, checked.wanted, context, target.eos_ids)
    return Plan(checked, upstream, steps, evaluation, cost, earlier, own, adapters)


def _manifest(plan: Plan, outputs: Outputs, files: Mapping[str, Any]) -> dict[str, Any]:
    checked, target, tokenizer = plan.checked, plan.checked.target, plan.upstream.tokenizer
    # Only the stages that decide the bytes: the others' figures may differ between CPUs.
    makers = in_order([*plan.earlier, plan.steps.link, *filter(None, [tokenizer])])
    stages = {
        output.key: {
            "stage": t.stage.name,
            "label": t.label,
            "key": output.key,
            "digest": output.digest,
        }
        for t in makers
        for output in [_done(outputs, t)]
    }
    inputs = {**checked.model.fetched.files, **checked.texts}
    verified = plan.verify and proof(plan.verify, lambda task: _done(outputs, task).result)
    libraries = {name for task in (*makers, plan.steps.verify) for name in task.stage.libraries}

    of_tokenizer = _done(outputs, tokenizer).result["needs"] if tokenizer else {}
    model = files[checked.backend.file_name].path
    runtime = _done(outputs, plan.steps.link).result["runtime"]
    adapters = {n: each.described(partial(_done, outputs)) for n, each in plan.adapters.items()}
    for each in adapters.values():
        path = files[each["model_file"]].path
        each["runtime"] = with_oldest(each["runtime"], path, of_tokenizer, checked.composed.recipe)

    def listed(named: Mapping[str, Any]) -> dict[str, Any]:
        return {n: {"sha256": f.digest, "bytes": f.size} for n, f in sorted(named.items())}

    return {
        "format": manifest.FORMAT,
        "recipe": checked.resolved_recipe(),
        **({"task": target.spec.task} if target.spec.task != TEXT_TASK else {}),
        "model": asdict(target.spec),
        "metadata": {"bos_id": target.bos_id, "eos_ids": target.eos_ids, "extra": target.extra},
        "inputs": listed(inputs),
        "outputs": listed(files),
        "model_file": checked.backend.file_name,
        "tokenizer_file": _done(outputs, tokenizer).result["file"] if tokenizer else None,
        "prompt": _done(outputs, tokenizer).result["prompt"] if tokenizer else None,
        "usage_file": usage.FILE_NAME,
        "memory_bytes": checked.estimate.runtime_memory_bytes,
        "stages": list(stages.values()),
        "toolchain": manifest.toolchain(libraries),
        "runtime": with_oldest(runtime, model, of_tokenizer, checked.composed.recipe),
        "verified": verified,
        **({"adapters": adapters} if adapters else {}),
    }


def measure_plan(plan: Plan, outputs: Outputs) -> dict[str, Any]:
    """What goes into metrics.json."""
    model = _done(outputs, plan.steps.link).files[plan.checked.backend.file_name]
    metrics: dict[str, Any] = {"size_mb": size_mb(model.path)}
    for task in filter(None, (plan.evaluation, plan.requantizing)):
        metrics |= _done(outputs, task).result
    if plan.adapters:
        done = partial(_done, outputs)
        metrics["adapters"] = {name: each.metrics(done) for name, each in plan.adapters.items()}
    return metrics | plan.own_task.metrics({t: _done(outputs, t) for t in plan.own_task})


def finish_plan(plan: Plan, outputs: Outputs, out: Path) -> tuple[Built, Contents]:
    """Hold the finished plan to its gates, and say what goes into its folder."""
    checked, outputs = plan.checked, {**plan.earlier, **outputs}
    files = dict(_done(outputs, plan.upstream.tokenizer).files) if plan.upstream.tokenizer else {}
    files |= _done(outputs, plan.steps.link).files
    described, metrics = _manifest(plan, outputs, files), measure_plan(plan, outputs)
    name, composed = checked.backend.file_name, checked.composed
    gates = [*map(composed.locate, check_gates(composed.recipe.gates, files[name].path, metrics))]
    gates += cut_short(metrics) + judge_adapters(checked, plan.adapters, partial(_done, outputs))
    if (limit := checked.quant.budget_mb) and metrics["size_mb"] > limit:
        message = f"the model has {metrics['size_mb']:g} MB, more than quant.budget_mb={limit:g}"
        fix = "lower the budget by the difference, and report this as a fault in edgemake"
        gates.append(composed.locate(Problem(message, fix, key="quant.budget_mb")))
    if any(problem.severity == "error" for problem in gates):
        raise VerificationError(*gates)
    texts = {
        manifest.FILE_NAME: manifest.dump(described),
        manifest.METRICS_NAME: manifest.dump(metrics),
        usage.FILE_NAME: usage.usage(described),
    }
    unverified = {"warnings": ["verify.enabled is false, so this artifact has never been run"]}
    warnings = [
        Problem(text, severity="warning")
        for text in (described["verified"] or unverified)["warnings"]
    ]
    reports = {
        output.key: StageReport(
            t.stage.name, t.label, "cached" if output.cached else "ran", output.seconds
        )
        for t in in_order([*plan.earlier, *plan.tasks])[::-1]
        for output in [_done(outputs, t)]
    }
    stages, problems = tuple(reports.values())[::-1], (*checked.problems, *gates, *warnings)
    built = Built(
        composed.name,
        out,
        out / name,
        manifest.parse(texts[manifest.FILE_NAME]),
        metrics,
        stages,
        problems,
    )
    return built, {**texts, **files}


def publish_plan(plan: Plan, outputs: Outputs, out: Path) -> Built:
    """Finish the plan and write its folder. A failure writes nothing."""
    built, contents = finish_plan(plan, outputs, out)
    publish(plan.checked.model.store, out, contents, with_targets(()))
    return built


def engine_for(composed: Composed, store: Store) -> Engine:
    launcher = composed.recipe.launcher
    return Engine(
        store,
        launcher=launcher.name,
        workers=launcher.workers,
        address=launcher.address,
        memory_gb=launcher.memory_gb,
        subject=f"{composed.root}/{composed.name}",
    )


def _explain(checked: Checked, engine: Engine) -> tuple[StageReport, ...]:
    found = engine.explain([*filter(None, [_allocation(checked)])])
    rest = (
        StageReport("link", "and all that it needs", "waits", 0, ("the budget is not spent yet",)),
    )
    settled = all(each.status == "cached" for each in found)
    if settled:
        planned = plan(checked, engine)
        found = engine.explain([*planned.earlier, *planned.tasks])
    reports = tuple(StageReport(e.stage, e.label, e.status, 0, e.reasons) for e in found)
    return reports if settled else reports + rest


def foresee(checked: Checked, engine: Engine, out: Path) -> Built:
    """A dry run."""
    model, stages = out / checked.backend.file_name, _explain(checked, engine)
    return Built(checked.composed.name, out, model, None, None, stages, checked.problems)


def check_out(checked: Checked, out: Path) -> None:
    names = (manifest.FILE_NAME, manifest.METRICS_NAME, usage.FILE_NAME, checked.backend.file_name)
    check_destination(out, names, checked.model.fetched.files.values(), with_targets(()))


def _checked(
    recipe: str | Path | None, overrides: Sequence[str], root: Path | None, store: Store | None
) -> tuple[Composed, Store, dict[str, Checked]]:
    composed = compose(recipe, overrides, root=root)
    store = store or Store(shared=composed.recipe.store.shared)
    return composed, store, targets.check_targets(composed, store)


def check(
    recipe: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    root: Path | None = None,
    store: Store | None = None,
) -> CheckReport:
    """Find every mistake that can be found without building. Errors raise one InputError."""
    composed, _, each = _checked(recipe, overrides, root, store)
    reports = {name: _report(checked) for name, checked in each.items()}
    if not composed.targets:
        return reports[""]
    problems = targets.gathered({name: report.problems for name, report in reports.items()})
    return replace(next(iter(reports.values())), problems=problems, targets=reports)


def _report(checked: Checked) -> CheckReport:
    target, estimate = checked.target, checked.estimate
    return CheckReport(
        checked.composed.name,
        checked.model.checkpoint.family,
        asdict(target.spec),
        checked.resolved_recipe(),
        target.bos_id,
        target.eos_ids,
        estimate.file_bytes,
        estimate.runtime_memory_bytes,
        checked.problems,
        why_scheme=checked.why_scheme,
    )


def build(
    recipe: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    root: Path | None = None,
    store: Store | None = None,
) -> Built:
    """Build a recipe, given by name or path, into `out` (by default artifacts/NAME).

    Raises InputError for a bad recipe or input, and VerificationError for a failed verification
    or gate. In both cases `out` stays as it was. Targets go into folders of `out`, all or none.
    """
    composed, store, each = _checked(recipe, overrides, root, store)
    folder = Path(out).absolute() if out else composed.root / "artifacts" / composed.name
    check_outs(each, folder)
    with located(composed), engine_for(composed, store) as engine:
        if dry_run:
            return foresee_each(each, engine, folder)
        plans = plan_each(each, engine)
        tasks = [task for planned in plans.values() for task in planned.tasks]
        return publish_each(plans, engine.run(tasks, keep_going=len(plans) > 1), folder)


def check_outs(each: Mapping[str, Checked], out: Path) -> None:
    for name, checked in each.items():
        check_out(checked, out / name)
    names = manifest.FILE_NAME, manifest.METRICS_NAME
    check_destination(out, names, owned=with_targets(each))


def foresee_each(each: Mapping[str, Checked], engine: Engine, out: Path) -> Built:
    return _as_one(_for_each(each, lambda name: foresee(each[name], engine, out / name)), out)


def plan_each(each: Mapping[str, Checked], engine: Engine) -> dict[str, Plan]:
    return _for_each(each, lambda name: plan(each[name], engine))


def publish_each(plans: Mapping[str, Plan], outputs: Outputs, out: Path) -> Built:
    """Write the folder of a recipe's targets, all or none."""
    each = {name: planned.checked for name, planned in plans.items()}
    done = _for_each(each, lambda name: finish_plan(plans[name], outputs, out / name))
    built = _as_one({name: pair[0] for name, pair in done.items()}, out)
    contents = targets.joined({name: pair[1] for name, pair in done.items()}, built.metrics)
    store = next(iter(each.values())).model.store
    publish(store, out, contents, with_targets(each))
    return built


def _for_each(each: Mapping[str, Checked], work: Callable[[str], T]) -> dict[str, T]:
    def located_work(name: str, checked: Checked) -> T:
        with located(checked.composed):
            return work(name)

    return each_target(each, located_work)


def _as_one(each: Mapping[str, Built], out: Path) -> Built:
    first = next(iter(each.values()))
    if "" in each:
        return first
    return replace(
        first,
        out=out,
        manifest=first.manifest and targets.described(each),
        metrics=first.metrics and {name: built.metrics for name, built in each.items()},
        stages=tuple(report for built in each.values() for report in built.stages),
        problems=targets.gathered({name: built.problems for name, built in each.items()}),
        targets=each,
    )
