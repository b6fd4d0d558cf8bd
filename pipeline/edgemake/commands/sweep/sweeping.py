"""A sweep from end to end: check every point, run them as one graph, compare, choose and write."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from edgemake.build import stages
from edgemake.build.checking import located
from edgemake.build.plan import Plan, plan
from edgemake.commands.sweep.compare import compare, probing_order
from edgemake.commands.sweep.goal import for_task, read_goal
from edgemake.commands.sweep.graph import Forecast, Graph
from edgemake.commands.sweep.grid import read_grid
from edgemake.commands.sweep.measure import Measuring
from edgemake.commands.sweep.output import (
    check_folder,
    keep_out_of_git,
    recipe_files,
    recipe_text,
    write_results,
)
from edgemake.commands.sweep.points import Candidate, check_points
from edgemake.commands.sweep.report import plotly_file
from edgemake.commands.sweep.results import Choice, Point, Swept, named
from edgemake.commands.sweep.saving import chosen_recipe
from edgemake.commands.sweep.skipping import skip_too_large
from edgemake.commands.sweep.timing import busy_warning
from edgemake.devices.address import Device, parse_device
from edgemake.devices.timing import ready
from edgemake.engine.disk import format_size
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem, VerificationError
from edgemake.recipe.compose import Composed, Composer, RecipeLike, split_arguments
from edgemake.routes.protocol import Checked
from edgemake.sources.records import write_text
from edgemake.tasks import get_task
from edgemake.tasks.common.device_speed import check_timing

_DEVICE_RUNS = 3  # a small device's speed changes as it warms


def _say(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


def _gathered(points: Iterable[Point]) -> tuple[Problem, ...]:
    """Each problem once, with the points that have it. An invalid point only warns."""
    having: defaultdict[tuple[str, Problem], list[int]] = defaultdict(list)
    for point in points:
        for problem in dict.fromkeys(point.problems):
            if problem.severity == "error":
                having[f" {point.status}", problem].append(point.number)
            elif point.status != "invalid":
                having["", problem].append(point.number)
    return tuple(
        replace(
            problem,
            message=f"{named(numbers)}{status}: {problem.message}",
            severity="warning" if status == " invalid" else problem.severity,
        )
        for (status, problem), numbers in having.items()
    )


def _plan(checked: Checked, engine: Engine, dry_run: bool) -> Plan:
    with located(checked.composed):  # spending a budget is work, which a dry run leaves out
        return plan(checked, None if dry_run else engine)


def _announce(candidates: Sequence[Candidate], forecast: Forecast) -> None:
    count = sum(each.point.status != "invalid" for each in candidates)
    if skipped := [each.point.number for each in candidates if each.point.status == "skipped"]:
        _say(f"skipping {named(skipped)}, sure to miss the limit on size; --all builds every point")
    work = f"up to {sum(forecast.stages.values())} stages to build, verify and score"
    disk = f"about {format_size(forecast.disk_bytes)} of disk"
    rest = f"{work}, {disk}" if forecast.stages else "every build is cached"
    _say(f"{count} of {len(candidates)} points are valid; {rest}")


def _device(
    given: str | None, base: Composed, candidates: Sequence[Candidate], dry_run: bool
) -> Device | None:
    """It is reached before anything is built, so that a wrong address costs no time."""
    address = base.recipe.sweep.device if given is None else given
    if address is None:
        return None
    device = parse_device(address, base.root, "sweep.device" if given is None else None)
    if not base.recipe.sweep.speed_runs:
        message = f"the sweep times nothing on {device}, as sweep.speed_runs is 0"
        raise InputError(Problem(message, "remove one of the two", key="sweep.speed_runs"))
    for checked in filter(None, (each.checked for each in candidates)):
        check_timing(device, checked.file_name, get_task(checked.model.task).CONVERSES)
    return device if dry_run else ready(device)


def _exit_status(errors: Sequence[EdgemakeError], choice: Choice) -> int:
    if not all(isinstance(error, VerificationError) for error in errors):
        return EdgemakeError.exit_status
    return VerificationError.exit_status if errors or choice.point is None else 0


def sweep(
    recipe: RecipeLike = None,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    where: Sequence[str] = (),
    best: str | None = None,
    save: str | None = None,
    device: str | None = None,
    build_all: bool = False,
    dry_run: bool = False,
    root: Path | None = None,
    store: Store | None = None,
) -> Swept:
    """Build and compare every combination of the swept values.

    The results go into `out`, which defaults to sweeps/NAME. Among the points that meet the limits
    in `where`, the one with the best value of the metric `best` is chosen. Its recipe is written as
    best.yaml in `out`, and also into recipes/ under the name `save`. A point that is sure to be too
    large for `where` is skipped, unless you set `build_all`. A `device`, ssh://HOST or
    adb://SERIAL, times the points in place of this machine. A dry run writes nothing.

    A sweep that cannot start raises InputError before any work. A point that fails raises nothing,
    so read the result's `exit_status`.
    """
    recipe, overrides = split_arguments(recipe, overrides)
    composer = Composer(recipe, root=root)
    grid = read_grid(composer, overrides)
    base, settings = grid.base, grid.base.recipe.sweep
    goal = read_goal(base, [where] if isinstance(where, str) else where, best)
    folder = Path(out).absolute() if out else base.root / "sweeps" / base.name
    check_folder(folder)
    recipes = recipe_files(folder, base.root, save, base.file)
    plotly_file()
    store = store or Store(shared=base.recipe.store.shared)
    axes = tuple(axis.name for axis in grid.axes)

    with located(base), stages.engine_for(base, store) as engine:
        candidates = check_points(composer, grid, store)
        goal = for_task(goal, candidates, is_stated=bool(best) or base.stated("sweep.best"))
        candidates = candidates if build_all else skip_too_large(candidates, goal)
        for problem in _gathered(each.point for each in candidates):
            _say(problem)
        there = _device(device, base, candidates, dry_run)
        graph = Graph(engine)
        work = Measuring(graph, [each.point for each in candidates])
        for each in candidates:
            try:
                if each.checked:
                    work.add(each.point.number, _plan(each.checked, engine, dry_run))
            except EdgemakeError as error:
                work.fail(each.point.number, error)
        forecast = graph.forecast()
        _announce(candidates, forecast)
        swept = Swept(
            base.name,
            axes,
            tuple(work.points.values()),
            goal.choice(),
            stages=forecast.stages,
            disk_bytes=forecast.disk_bytes,
        )
        if dry_run:
            status = EdgemakeError.exit_status if work.errors else 0
            return replace(swept, problems=_gathered(swept.points), exit_status=status)
        work.build()
        goal = goal.settled(work.lower_is_better)
        is_stated = base.stated("sweep.speed_runs")
        work.time(_DEVICE_RUNS if there and not is_stated else settings.speed_runs, there)
        points, _ = compare(list(work.points.values()), goal)
        work.probe(probing_order(points, goal), settings.sensitivity)

    points, choice = compare(list(work.points.values()), goal)
    of_sweep = (*goal.unmeasured(points), *busy_warning(points))
    swept = replace(
        swept,
        points=points,
        choice=choice,
        problems=(*_gathered(points), *of_sweep),
        exit_status=_exit_status(work.errors, choice),
        stages=graph.ran,
        out=folder,
        device=there.facts if there else None,
        lower_is_better=tuple(sorted(work.lower_is_better)),
        recipe_file=None if choice.point is None else recipes[-1],
    )
    known = {problem for each in candidates for problem in each.point.problems}
    later = (replace(p, problems=tuple(x for x in p.problems if x not in known)) for p in points)
    for problem in (*_gathered(later), *of_sweep):
        _say(problem)
    chosen = None if choice.point is None else work.plans[choice.point].checked
    text = recipe_text(swept, chosen_recipe(composer, chosen, recipes)) if chosen else None
    if out is None:
        keep_out_of_git(folder.parent)
    write_results(folder, swept, text)
    if text and save:
        write_text(recipes[-1], text)
    return swept
