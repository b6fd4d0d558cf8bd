"""Ranks, the Pareto front and the choice of one point. A difference within the error is a tie."""

import dataclasses
from collections.abc import Sequence

from edgemake.commands.sweep.goal import Goal
from edgemake.commands.sweep.results import Choice, Point
from edgemake.evaluate.metrics import KL, LATENCY, SIZE, SPEED, Metric

_FRONT = (SIZE, KL, SPEED, LATENCY)


def _in_order(points: Sequence[Point], *metrics: Metric) -> list[Point]:
    return sorted(points, key=lambda point: [metric.cost(point.metrics) for metric in metrics])


def dominates(one: Point, other: Point, metrics: Sequence[Metric] = _FRONT) -> bool:
    """Better in one of the metrics, and worse in none."""
    return any(metric.beats(one.metrics, other.metrics) for metric in metrics) and not any(
        metric.beats(other.metrics, one.metrics) for metric in metrics
    )


def pareto_front(points: Sequence[Point], metrics: Sequence[Metric] = _FRONT) -> set[int]:
    """Only a point on the front puts another off it, or ties could chain from best to worst."""
    front: list[Point] = []
    for point in _in_order(points, *_FRONT):
        if not any(dominates(member, point, metrics) for member in front):
            front.append(point)
    return {point.number for point in front}


def ranks(points: Sequence[Point], metric: Metric) -> dict[int, int]:
    """The best point and those after it that tie with it share rank 1, and so on."""
    found: dict[int, int] = {}
    leader = None
    for point in _in_order([each for each in points if metric.name in each.metrics], metric):
        if leader and metric.ties(leader.metrics, point.metrics):
            found[point.number] = found[leader.number]
        else:
            leader, found[point.number] = point, len(found) + 1
    return found


def compare(points: Sequence[Point], goal: Goal) -> tuple[tuple[Point, ...], Choice]:
    """The points with their standing filled in, and the one to ship."""
    built = [point for point in points if point.status == "built"]
    front = pareto_front(built, (*_FRONT, *goal.own_task))
    ranked = {metric.name: ranks(built, metric) for metric in (KL, SPEED)}
    first: dict[str | None, int] = {}

    def judged(point: Point) -> Point:
        twin = first.setdefault(point.sha256, point.number)
        missed = (str(each) for each in goal.where if not each.holds(point.metrics))
        return dataclasses.replace(
            point,
            front=point.number in front,
            ranks={name: of[point.number] for name, of in ranked.items() if point.number in of},
            same_as=None if twin == point.number else twin,
            excluded=(*missed, *point.excluded),
        )

    points = tuple(judged(point) if point.status == "built" else point for point in points)
    choice = goal.choice()
    allowed = [each for each in points if goal.best.name in each.metrics and not each.excluded]
    if not allowed:
        return points, choice
    winner, *others = _in_order(allowed, goal.best, *_FRONT)
    ties = [each.number for each in others if goal.best.ties(winner.metrics, each.metrics)]
    return points, dataclasses.replace(choice, point=winner.number, ties=tuple(ties))


def probing_order(points: Sequence[Point], goal: Goal) -> list[int]:
    """The distinct artifacts, best first, and those that cannot be chosen last."""
    built = [point for point in points if point.status == "built"]
    ordered = _in_order(built, goal.best, *_FRONT)
    ordered.sort(key=lambda point: bool(point.excluded))
    first: dict[str | None, int] = {}
    for point in ordered:
        first.setdefault(point.sha256, point.number)
    return list(first.values())
