"""The one place that wires the stages into a build: compose, fetch, check, plan, run, publish."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from edgemake.build import plan as planning
from edgemake.build import targets
from edgemake.build.checking import located
from edgemake.build.plan import Plan, plan
from edgemake.build.publish import check_destination, publish, with_targets
from edgemake.build.targets import Contents
from edgemake.build.team import TeamBuild
from edgemake.engine.graph import in_order
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import Problem, VerificationError
from edgemake.formats import manifest
from edgemake.recipe.compose import RecipeLike, compose
from edgemake.recipe.composed import Composed
from edgemake.recipe.targets import each_target
from edgemake.routes.protocol import Checked, Outputs, output_of
from edgemake.tasks import get_task, usage_text

T = TypeVar("T")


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
    """The result of `build`. After a dry run, `manifest` and `metrics` are None.

    If the recipe has targets, `metrics` has an entry for each target, `stages` covers all the
    targets, and `model` is the first target's file.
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
    """The result of `check`.

    If the recipe has targets, `problems` covers all of them, and the other fields describe the
    first target.
    """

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
    task: str = ""
    summary: str = ""


def finish_plan(plan: Plan, outputs: Outputs, out: Path) -> tuple[Built, Contents]:
    """Hold the finished plan to its gates, and say what goes into its folder."""
    checked, outputs = plan.checked, {**plan.program.earlier, **outputs}
    described, metrics = planning.describe(plan, outputs), planning.measure(plan, outputs)
    gates = planning.failed_gates(plan, outputs, metrics) + planning.adapter_problems(plan, outputs)
    if (limit := checked.composed.recipe.quant.budget_mb) and metrics["size_mb"] > limit:
        message = f"the model has {metrics['size_mb']:g} MB, more than quant.budget_mb={limit:g}"
        fix = "lower the budget by the difference, and report this as a fault in edgemake"
        gates.append(Problem(message, fix, key="quant.budget_mb"))
    problems = (*map(checked.composed.locate, gates), *planning.warnings(plan, outputs, metrics))
    if any(problem.severity == "error" for problem in gates):
        raise VerificationError(*problems)
    texts = {manifest.FILE_NAME: manifest.dump(described)}
    described = manifest.parse(texts[manifest.FILE_NAME])
    texts[manifest.METRICS_NAME] = manifest.dump(metrics)
    texts[manifest.USAGE_NAME] = usage_text(described)
    if case := planning.expected_case(plan, outputs):
        texts[manifest.EXPECTED_NAME] = manifest.dump(case)
    reports = {
        output.key: StageReport(
            step.stage.name, step.label, "cached" if output.cached else "ran", output.seconds
        )
        for step in in_order([*plan.program.earlier, *plan.wanted])[::-1]
        for output in [output_of(outputs, step)]
    }
    stages, problems = tuple(reports.values())[::-1], (*checked.problems, *problems)
    model = out / checked.file_name
    built = Built(checked.composed.name, out, model, described, metrics, stages, problems)
    return built, {**texts, **planning.shipped_files(plan, outputs)}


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
    found = engine.explain(checked.before_planning())
    rest = (
        StageReport("link", "and all that it needs", "waits", 0, ("the budget is not spent yet",)),
    )
    settled = all(each.status == "cached" for each in found)
    if settled:
        planned = plan(checked, engine)
        found = engine.explain([*planned.program.earlier, *planned.wanted])
    reports = tuple(StageReport(e.stage, e.label, e.status, 0, e.reasons) for e in found)
    return reports if settled else reports + rest


def _dry_run(checked: Checked, engine: Engine, out: Path) -> Built:
    model, stages = out / checked.file_name, _explain(checked, engine)
    return Built(checked.composed.name, out, model, None, None, stages, checked.problems)


def check_out(checked: Checked, out: Path) -> None:
    texts = (manifest.FILE_NAME, manifest.METRICS_NAME, manifest.USAGE_NAME, manifest.EXPECTED_NAME)
    names = (*texts, checked.file_name)
    check_destination(out, names, checked.model.fetched.files.values(), with_targets(()))


def check(
    recipe: RecipeLike = None,
    overrides: Sequence[str] = (),
    *,
    root: Path | None = None,
    store: Store | None = None,
) -> CheckReport:
    """Find every mistake that can be found without building, and raise them as one InputError."""
    composed = compose(recipe, overrides, root=root)
    each = targets.check_targets(composed, store or Store(shared=composed.recipe.store.shared))
    reports = _for_each(each, lambda name: _report(each[name]))
    if not composed.targets:
        return reports[""]
    problems = targets.gathered({name: report.problems for name, report in reports.items()})
    return replace(next(iter(reports.values())), problems=problems, targets=reports)


def _report(checked: Checked) -> CheckReport:
    checked.trial()
    estimate, task = checked.estimate, get_task(checked.model.task)
    return CheckReport(
        checked.composed.name,
        checked.model.family,
        checked.settings,
        checked.resolved_recipe(),
        checked.bos_id,
        checked.eos_ids,
        estimate.file_bytes,
        estimate.runtime_memory_bytes,
        checked.problems,
        why_scheme=checked.why_scheme,
        task=task.NAME,
        summary=f"{checked.summary}; {task.summary(checked)}",
    )


def build(
    recipe: RecipeLike = None,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    root: Path | None = None,
    store: Store | None = None,
) -> Built:
    """Build a recipe, given by name or path, into `out`, which defaults to artifacts/NAME.

    A bad recipe or input raises InputError, and a failed verification or gate raises
    VerificationError. In both cases `out` stays as it was. If the recipe has targets, each goes
    into a folder of `out`, and none is written unless all succeed.
    """
    composed = compose(recipe, overrides, root=root)
    store = store or Store(shared=composed.recipe.store.shared)
    folder = Path(out).absolute() if out else composed.root / "artifacts" / composed.name
    with located(composed), engine_for(composed, store) as engine:
        team = None if dry_run else TeamBuild.of(composed, engine)
        if team and (theirs := team.fetch()):
            publish(store, folder, theirs[1], with_targets(composed.targets))
            return _from_json(theirs[0], composed, folder)
        each = targets.check_targets(composed, store)
        check_outs(each, folder)
        if dry_run:
            return dry_run_each(each, engine, folder)
        plans = plan_each(each, engine)
        steps = [step for planned in plans.values() for step in planned.wanted]
        outputs = engine.run(steps, keep_going=len(plans) > 1)
        return publish_each(plans, outputs, folder, team)


def _as_json(built: Built) -> dict[str, Any]:
    """Without what differs from one run to the next. A problem's place may hold a password."""
    return {
        **{name: getattr(built, name) for name in ("name", "manifest", "metrics")},
        "model": built.model.relative_to(built.out).as_posix(),
        "stages": [(each.stage, each.label) for each in built.stages],
        "problems": [asdict(replace(each, where=None)) for each in built.problems],
        "targets": {name: _as_json(each) for name, each in built.targets.items()},
    }


def _from_json(said: Mapping[str, Any], composed: Composed, out: Path) -> Built:
    stages = tuple(StageReport(stage, label, "cached") for stage, label in said["stages"])
    problems = tuple(composed.locate(Problem(**each)) for each in said["problems"])
    inner = {
        n: _from_json(said["targets"][n], each, out / n) for n, each in composed.targets.items()
    }
    model, described = out / said["model"], said["manifest"]
    return Built(said["name"], out, model, described, said["metrics"], stages, problems, inner)


def check_outs(each: Mapping[str, Checked], out: Path) -> None:
    for name, checked in each.items():
        check_out(checked, out / name)
    names = manifest.FILE_NAME, manifest.METRICS_NAME
    check_destination(out, names, owned=with_targets(each))


def dry_run_each(each: Mapping[str, Checked], engine: Engine, out: Path) -> Built:
    return _as_one(_for_each(each, lambda name: _dry_run(each[name], engine, out / name)), out)


def plan_each(each: Mapping[str, Checked], engine: Engine) -> dict[str, Plan]:
    return _for_each(each, lambda name: plan(each[name], engine))


def publish_each(
    plans: Mapping[str, Plan], outputs: Outputs, out: Path, team: TeamBuild | None = None
) -> Built:
    """Write the folder of a recipe's targets, all or none."""
    each = {name: planned.checked for name, planned in plans.items()}
    done = _for_each(each, lambda name: finish_plan(plans[name], outputs, out / name))
    built = _as_one({name: pair[0] for name, pair in done.items()}, out)
    contents = targets.joined({name: pair[1] for name, pair in done.items()}, built.metrics)
    store = next(iter(each.values())).model.store
    publish(store, out, contents, with_targets(each))
    if team:
        team.offer(plans.values(), outputs, _as_json(built), contents)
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
