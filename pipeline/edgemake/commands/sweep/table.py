"""The points as rows of text, for the terminal and the report alike."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from edgemake.commands.sweep.results import Point, Swept, named, text_of
from edgemake.evaluate.metrics import (
    KL,
    LATENCY,
    PERPLEXITY,
    PREFILL,
    SIZE,
    SPEED,
    Metric,
    metric_named,
    of_own_task,
    parse_constraint,
)


@dataclass(frozen=True)
class Cell:
    """`order` is what the column sorts by; an empty cell has None, and sorts last."""

    text: str
    order: float | str | None


@dataclass(frozen=True)
class Table:
    titles: list[str]
    rows: list[list[Cell]]  # one for each point


def _remark(point: Point, swept: Swept) -> str:
    if point.status in ("invalid", "failed"):
        errors = [each.message for each in point.problems if each.severity == "error"]
        return f"{point.status}: {'; '.join(errors)}"
    remarks = ["chosen"] if point.number == swept.choice.point else []
    if point.least_size_mb:
        remarks.append(f"skipped: at least {math.floor(point.least_size_mb * 100) / 100} MB")
    if point.same_as:
        remarks.append(f"same as {point.same_as}")
    elif point.number in swept.choice.ties:
        remarks.append(f"ties with {swept.choice.point}")
    remarks += [f"misses {each}" for each in point.excluded]
    return ", ".join(remarks)


def asked_for(swept: Swept) -> list[Metric]:
    limits = filter(None, map(parse_constraint, swept.choice.where))
    return [*map(metric_named, (swept.choice.best, *(each.metric for each in limits)))]


def speed_metric(swept: Swept) -> Metric:
    """A model may never decode, and may not even read tokens."""
    measured = {name for point in swept.points for name in point.metrics}
    return next((each for each in (SPEED, PREFILL, LATENCY) if each.name in measured), SPEED)


def shown_metrics(swept: Swept) -> list[Metric]:
    """Those of the user's own task take perplexity's place."""
    measured = {name: value for point in swept.points for name, value in point.metrics.items()}
    own = of_own_task(measured)
    speed = speed_metric(swept)
    metrics = (SIZE, *own, KL, *([] if own else [PERPLEXITY]), speed, *asked_for(swept))
    return [metric for metric in dict.fromkeys(metrics) if metric.name in measured]


def tabulate(swept: Swept) -> Table:
    metrics = shown_metrics(swept)
    shared = Counter(rank for point in swept.points for rank in point.ranks.items())
    ranked = {KL: "KL rank", SPEED: "Speed rank"}
    titles = ["#", "Front", *swept.axes]
    for metric in metrics:
        titles += [metric.title, ranked[metric]] if metric in ranked else [metric.title]

    def row(point: Point) -> list[Cell]:
        cells = [Cell(str(point.number), point.number)]
        cells.append(Cell("*", 0) if point.front else Cell("", None))
        for value in point.values.values():
            text = text_of(value)
            cells.append(Cell(text, value if type(value) in (int, float) else text))
        for metric in metrics:
            cells.append(Cell(metric.text(point.metrics), point.metrics.get(metric.name)))
            if metric in ranked:
                rank = point.ranks.get(metric.name)
                sign = "=" if shared[metric.name, rank or 0] > 1 else ""
                cells.append(Cell(f"{sign}{rank or ''}", rank))
        remark = _remark(point, swept)
        return [*cells, Cell(remark, remark or None)]

    return Table([*titles, "Remark"], [row(point) for point in swept.points])


def _nearest(swept: Swept) -> str:
    """How near the points came to each constraint."""
    sentences = ""
    for limit in filter(None, map(parse_constraint, swept.choice.where)):
        name, is_ceiling = limit.metric, limit.relation.startswith("<")
        if values := [point.metrics[name] for point in swept.points if name in point.metrics]:
            extreme, value = ("least", min(values)) if is_ceiling else ("greatest", max(values))
            sentences += f" The {extreme} {name} is {value:.6g}."
    if skipped := [point.least_size_mb for point in swept.points if point.least_size_mb]:
        sentences += f" The points that were skipped have at least {min(skipped):.6g} MB."
    return sentences


def verdict(swept: Swept) -> str:
    """The choice, in a sentence or two."""
    choice = swept.choice
    among = f" with {' and '.join(choice.where)}" if choice.where else ""
    if choice.point is None:
        return f"No point{among} can be chosen.{_nearest(swept)}"
    point = swept.points[choice.point - 1]
    sentence = f"Best {choice.best}{among}: point {point.number}, {point.label}."
    if not choice.ties:
        return sentence
    return f"{sentence} It ties with {named(choice.ties)}."


def _of_float(point: Point) -> str:
    figures = (
        (each.name, each.of_float.text(point.metrics)) for each in of_own_task(point.metrics)
    )
    return ", ".join(f"{name} {text}" for name, text in figures if text)


def methods(swept: Swept) -> list[str]:
    """What the figures are of, and what computed them. Points are named where that differs."""
    subjects: dict[str, Callable[[Point], str | None]] = {
        "Examples": lambda point: point.answered_on,
        "The float model": _of_float,
        "Text": lambda point: point.scored_text,
        "Quality": lambda point: point.scored_on,
        "Speed": lambda point: point.timed_on,
    }
    sentences = []
    for subject, describe in subjects.items():
        having: dict[str, list[int]] = {}
        for point in swept.points:
            if method := describe(point):
                having.setdefault(method, []).append(point.number)
        for method, numbers in having.items():
            scope = f" of {named(numbers)}" if len(having) > 1 else ""
            sentences.append(f"{subject}{scope}: {method}.")
    if degrees := [
        p.metrics["temperature_c"] for p in swept.points if "temperature_c" in p.metrics
    ]:
        sentences.append(f"The device was at {min(degrees)} to {max(degrees)} °C.")
    return sentences
