"""`build -m`: every combination of the command line's values, each into a folder of its own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.build import stages
from edgemake.build.checking import located
from edgemake.build.plan import Plan
from edgemake.build.targets import check_targets
from edgemake.commands.sweep.graph import Graph
from edgemake.commands.sweep.grid import read_grid
from edgemake.commands.sweep.points import check_points
from edgemake.commands.sweep.results import Point
from edgemake.engine.step import Step
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem
from edgemake.recipe.compose import Composer, RecipeLike, split_arguments
from edgemake.routes.protocol import Checked

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Job:
    """One combination. `built` is None if it failed, and `problems` then say why."""

    values: Mapping[str, Any]
    label: str
    built: stages.Built | None = None
    problems: tuple[Problem, ...] = ()
    exit_status: int = 0


@dataclass(frozen=True)
class Multirun:
    """The result of `multirun`. `exit_status` is that of the first job that failed, or 0."""

    name: str
    out: Path
    jobs: tuple[Job, ...]
    exit_status: int


def _folder_names(points: Sequence[Point]) -> list[str]:
    """KEY=VALUE,KEY=VALUE, as Hydra's override_dirname; numbered if two would be the same."""
    names = [re.sub(r"[^\w.=,+-]", "_", p.label.replace(" ", ","), flags=re.ASCII) for p in points]
    names = [name[:_LONGEST_NAME] for name in names]
    if all(names) and len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{number},{name}".rstrip(",") for number, name in enumerate(names)]


def _tasks(plans: Mapping[str, Plan]) -> list[Step]:
    return [step for plan in plans.values() for step in plan.wanted]


def multirun(
    recipe: RecipeLike = None,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    root: Path | None = None,
    store: Store | None = None,
) -> Multirun:
    """Build each combination of KEY=A,B into a folder of `out`, by default multirun/NAME.

    Work that the combinations share is done once, and a combination that fails stops no other. If
    no combination is valid, or a folder cannot be written, InputError is raised before any work.
    """
    recipe, overrides = split_arguments(recipe, overrides)
    composer = Composer(recipe, root=root)
    grid = read_grid(composer, overrides, declared=False)
    base = grid.base
    store = store or Store(shared=base.recipe.store.shared)
    parent = Path(out).absolute() if out is not None else base.root / "multirun" / base.name
    candidates = check_points(composer, grid, store, scored=False)
    points = [each.point for each in candidates]
    folders = [parent / name for name in _folder_names(points)]
    jobs = [Job(p.values, p.label, None, p.problems, InputError.exit_status) for p in points]

    @contextmanager
    def failing_alone(index: int) -> Iterator[None]:
        try:
            yield
        except EdgemakeError as error:
            jobs[index] = replace(
                jobs[index], problems=error.problems, exit_status=error.exit_status
            )

    valid: dict[int, Mapping[str, Checked]] = {}
    for index, candidate in enumerate(candidates):
        if checked := candidate.checked:
            with failing_alone(index):
                has_targets = checked.composed.targets
                valid[index] = (
                    check_targets(checked.composed, store) if has_targets else {"": checked}
                )
    for index, each in valid.items():
        stages.check_outs(each, folders[index])

    with located(base), stages.engine_for(base, store) as engine:
        graph, plans, built = Graph(engine), {}, {}
        for index, each in valid.items():
            with failing_alone(index):
                if dry_run:
                    built[index] = stages.dry_run_each(each, engine, folders[index])
                else:
                    plans[index] = stages.plan_each(each, engine)
                    graph.add(index + 1, _tasks(plans[index]))
        graph.run()
        for index, planned in plans.items():
            with failing_alone(index):
                outputs = graph.outcomes(_tasks(planned))
                built[index] = stages.publish_each(planned, outputs, folders[index])
    for index, artifact in built.items():
        jobs[index] = Job(jobs[index].values, jobs[index].label, artifact)
    if out is None and parent.is_dir() and not (ignore := parent.parent / ".gitignore").exists():
        ignore.write_text("*\n")
    status = next((job.exit_status for job in jobs if job.exit_status), 0)
    return Multirun(base.name, parent, tuple(jobs), status)
