"""What a sweep chooses by: one metric to make best, and constraints on any."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from edgemake.commands.sweep.metrics import METRICS, SCORED, TIMED, Metric, Metrics
from edgemake.commands.sweep.points import is_scored
from edgemake.commands.sweep.results import Choice
from edgemake.errors import Problem, raise_errors
from edgemake.evaluate.tasks import wants_score
from edgemake.recipe.compose import Composed
from edgemake.recipe.keys import suggest

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONSTRAINT = re.compile(r"\s*(\w+)\s*(<=|>=|<|>)\s*([0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*")


@dataclass(frozen=True)
class Constraint:
    metric: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.limit:.12g}"

    def holds(self, metrics: Metrics) -> bool:
        compare = _OPERATORS[self.relation]
        return self.metric in metrics and bool(compare(metrics[self.metric], self.limit))


def parse_constraint(text: str) -> Constraint | None:
    match = _CONSTRAINT.fullmatch(text)
    return Constraint(match[1], match[2], float(match[3])) if match else None


@dataclass(frozen=True)
class Goal:
    best: Metric
    where: tuple[Constraint, ...]

    def choice(self) -> Choice:
        """Before any point is chosen."""
        return Choice(self.best.name, tuple(map(str, self.where)))


def _fault(name: str, base: Composed) -> tuple[str, str] | None:
    """Why this sweep cannot choose by the metric, and the fix."""
    if name not in METRICS:
        return f"{name} is not a metric", suggest(name, METRICS)
    if METRICS[name] in SCORED and not (is_scored(base) or wants_score(base.recipe)):
        fix = "add eval=quick, or choose by another metric, as in --best size_mb"
        return f"the sweep chooses by {name}, but scoring is turned off", fix
    if METRICS[name] in TIMED and not base.recipe.sweep.speed_runs:
        fix = "set sweep.speed_runs to 1, or choose by another metric"
        return f"the sweep chooses by {name}, but sweep.speed_runs is 0", fix
    return None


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
            fix = "write METRIC<=NUMBER or METRIC>=NUMBER with no unit, in quotes in a shell"
            complain(f"{text!r} is not a constraint", fix, "where", bool(where))
        elif fault := _fault(constraint.metric, base):
            complain(*fault, "where", bool(where))
        else:
            constraints.append(constraint)
    raise_errors(problems)
    return Goal(METRICS[name], tuple(constraints))
