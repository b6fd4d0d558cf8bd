"""What a sweep chooses by: one metric to make best, and constraints on any."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgemake.commands.sweep.points import Candidate, is_scored
from edgemake.commands.sweep.results import Choice, Point
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.evaluate.gates import why_out_of_range, why_unmeasured
from edgemake.evaluate.metrics import (
    ANSWERED,
    COMPARED,
    CONSTRAINT_FORM,
    METRICS,
    SCORED,
    TIMED,
    Constraint,
    Metric,
    is_task_metric,
    metric_named,
    of_own_task,
    parse_constraint,
)
from edgemake.evaluate.steps import wants_score
from edgemake.recipe.compose import Composed
from edgemake.recipe.keys import suggest
from edgemake.tasks import get_task


@dataclass(frozen=True)
class Goal:
    best: Metric
    where: tuple[Constraint, ...]

    def choice(self) -> Choice:
        """Before any point is chosen."""
        return Choice(self.best.name, tuple(map(str, self.where)))

    @property
    def names(self) -> list[str]:
        return [self.best.name, *(each.metric for each in self.where)]

    def settled(self, lower_is_better: Collection[str]) -> "Goal":
        """Only a task that has run tells which way its metrics point."""
        return Goal(metric_named(self.best.name, lower_is_better), self.where)

    @property
    def own_task(self) -> list[Metric]:
        """Its metrics of examples and of lm-eval's tasks. A limit says which way is better."""
        limited = (
            METRICS.get(each.metric) or Metric(each.metric, each.metric, 3, ">" in each.relation)
            for each in self.where
        )
        own = (*ANSWERED, *COMPARED)
        return [m for m in (self.best, *limited) if m in own or is_task_metric(m.name)]

    def unmeasured(self, points: Sequence[Point]) -> list[Problem]:
        """The names that turn out to be no metric of the tasks."""
        found = {name: value for point in points for name, value in point.metrics.items()}
        known = [metric.name for metric in of_own_task(found)]
        return [
            Problem(f"no task of eval.tasks gives {name}", suggest(name, known))
            for name in dict.fromkeys(self.names)
            if found and is_task_metric(name) and name not in found
        ]


def _fault(name: str, base: Composed) -> tuple[str, str] | None:
    """Why this sweep cannot choose by the metric, and the fix."""
    if fault := why_unmeasured(name, base.recipe.eval):
        return fault
    by_pairs = METRICS.get(name) in COMPARED and base.recipe.eval.examples
    scored = is_scored(base) or wants_score(base.recipe) or by_pairs
    if METRICS.get(name) in (*SCORED, *COMPARED) and not scored:
        fix = "add eval=quick, or choose by another metric, as in --best size_mb"
        return f"the sweep chooses by {name}, but scoring is turned off", fix
    if METRICS.get(name) in TIMED and not base.recipe.sweep.speed_runs:
        fix = "set sweep.speed_runs to 1, or choose by another metric"
        return f"the sweep chooses by {name}, but sweep.speed_runs is 0", fix
    return None


def for_task(goal: Goal, candidates: Sequence[Candidate], *, is_stated: bool) -> Goal:
    """Only the checkpoints tell the task, whose first metric takes the place of the default, kl."""
    valid = [each.checked for each in candidates if each.checked]
    first, *others = dict.fromkeys(each.model.task for each in valid)
    if others:
        message = f"the points are of several tasks, {first} and {others[0]}, with no common metric"
        raise InputError(Problem(message, "sweep each task by itself"))
    task, settings = get_task(first), valid[0].composed.recipe.eval
    if not is_stated:
        goal = Goal(task.best(settings), goal.where)
    faults = (task.why_not_measured(name, settings) for name in dict.fromkeys(goal.names))
    raise_errors(Problem(*fault) for fault in faults if fault)
    return goal


def read_goal(base: Composed, where: Sequence[str], best: str | None) -> Goal:
    """`where` and `best`, if given, replace the recipe's."""
    problems, constraints = [], []

    def complain(message: str, fix: str, key: str, is_given: bool) -> None:
        place = f"command line: --{key}" if is_given else None
        problems.append(base.locate(Problem(message, fix, key=f"sweep.{key}", where=place)))

    name = best or base.recipe.sweep.best
    if fault := _fault(name, base):
        complain(*fault, "best", bool(best))
    for text in where or base.recipe.sweep.where:
        if not (constraint := parse_constraint(text)):
            complain(f"{text!r} is not a constraint", CONSTRAINT_FORM, "where", bool(where))
        elif fault := why_out_of_range(constraint) or _fault(constraint.metric, base):
            complain(*fault, "where", bool(where))
        else:
            constraints.append(constraint)
    raise_errors(problems)
    return Goal(metric_named(name), tuple(constraints))
