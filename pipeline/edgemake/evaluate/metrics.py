"""The metrics that models are compared by: how each is written, limited, and when two tie."""

import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

_TIE = 1.96  # standard errors of a difference: a 95% interval
_MOST_DIGITS = 6  # later decimals are the noise of float32
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONSTRAINT = re.compile(
    r"\s*([\w.@-]+)\s*(<=|>=|<|>)\s*(-?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*"
)
CONSTRAINT_FORM = "write METRIC<=NUMBER or METRIC>=NUMBER with no unit, in quotes in a shell"

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Metric:
    """`name` is a key of metrics.json. So may be `error`, its standard error, and `float_name`."""

    name: str
    title: str
    digits: int
    more_is_better: bool = False
    is_share: bool = False  # of examples, words or tokens, where 1 is all of them
    needs_examples: bool = False  # with their wanted answers

    @property
    def error(self) -> str:
        return f"{self.name}_error"

    @property
    def of_float(self) -> "Metric":
        return replace(self, name=f"float_{self.name}", title=f"Float {self.title.lower()}")

    def cost(self, metrics: Metrics) -> float:
        """Less is better, and a value that was not measured is the worst."""
        if self.name not in metrics:
            return math.inf
        value = round(metrics[self.name], _MOST_DIGITS)
        return -value if self.more_is_better else value

    def beats(self, one: Metrics, other: Metrics) -> bool:
        """Whether `one` is better by more than the error of the difference."""
        margin = _TIE * math.hypot(one.get(self.error, 0), other.get(self.error, 0))
        return self.cost(one) + margin < self.cost(other)

    def ties(self, one: Metrics, other: Metrics) -> bool:
        return not self.beats(one, other) and not self.beats(other, one)

    def text(self, metrics: Metrics) -> str:
        """The one way in which a figure is written: its value ± one standard error."""
        if self.name not in metrics:
            return ""
        value, digits = metrics[self.name], self.digits
        if value > 0:  # a small value still shows three figures
            digits = max(digits, min(2 - math.floor(math.log10(value)), _MOST_DIGITS))
        error = f" ± {metrics[self.error]:.{digits}f}" if self.error in metrics else ""
        return f"{value:.{digits}f}{error}"

    def beside_float(self, metrics: Metrics) -> str:
        exact = self.of_float.text(metrics)
        return self.text(metrics) + (f" (float {exact})" if exact else "")


SIZE = Metric("size_mb", "Size, MB", 2)
KL = Metric("kl", "KL", 4)
PERPLEXITY = Metric("perplexity", "Perplexity", 2)
TOP1 = Metric("top1", "Top-1", 3, True, is_share=True)
DROPPED_MASS = Metric("dropped_mass", "Dropped mass", 4, is_share=True)
EXACT_MATCH = Metric("exact_match", "Exact match", 3, True, is_share=True, needs_examples=True)
AGREEMENT = Metric("agreement", "Agreement", 3, True, is_share=True)
ANSWER_KL = Metric("answer_kl", "Answer KL", 4)
COSINE = Metric("cosine", "Cosine", 5, True)
SCORE_SHIFT = Metric("score_shift", "Score shift", 4)
NEIGHBOURS = Metric("neighbours", "Neighbours kept", 3, True, is_share=True)
RECALL = Metric("recall", "Recall", 3, True, is_share=True, needs_examples=True)
WER = Metric("wer", "Word error rate", 3, is_share=True, needs_examples=True)
WER_TO_FLOAT = Metric("wer_to_float", "WER to float", 3, is_share=True)
ACCURACY = Metric("accuracy", "Accuracy", 3, True, is_share=True, needs_examples=True)
F1 = Metric("f1", "F1", 3, True, is_share=True, needs_examples=True)
RELATIVE_ERROR = Metric("relative_error", "Relative error", 4)
SPEED = Metric("decode_tokens_per_s", "Decode, tok/s", 0, True)
PREFILL = Metric("prefill_tokens_per_s", "Prefill, tok/s", 0, True)
LATENCY = Metric("latency_ms", "Latency, ms", 1)
MEMORY = Metric("peak_memory_mb", "Memory, MB", 0)

SCORED = (KL, PERPLEXITY, TOP1, DROPPED_MASS)
ANSWERED = (EXACT_MATCH, AGREEMENT, ANSWER_KL)
COMPARED = [
    ACCURACY,
    F1,
    RELATIVE_ERROR,
    COSINE,
    SCORE_SHIFT,
    NEIGHBOURS,
    RECALL,
    WER,
    WER_TO_FLOAT,
]  # of no text model
TIMED = (SPEED, PREFILL, LATENCY, MEMORY)
METRICS = {metric.name: metric for metric in (SIZE, *ANSWERED, *SCORED, *COMPARED, *TIMED)}


_SHARED = frozenset(METRICS)


def register(*metrics: Metric) -> None:
    """Lets gates and sweeps name a task's metrics. A plugin's new version replaces its last."""
    for metric in (each for each in metrics if each.name not in _SHARED):
        COMPARED[:] = [*(each for each in COMPARED if each.name != metric.name), metric]
        METRICS[metric.name] = metric


def figure_rows(figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each that was measured, as a terminal shows it."""
    rows = (
        ("size", SIZE, " MB"),
        ("exact match", EXACT_MATCH, ""),
        ("agreement", AGREEMENT, ""),
        ("answer KL", ANSWER_KL, " nats a token"),
        *(
            (metric.title.lower().replace("wer", "WER").replace("f1", "F1"), metric, "")
            for metric in COMPARED
        ),
        ("perplexity", PERPLEXITY, ""),
        ("KL", KL, " nats a token"),
        ("top-1 agreement", TOP1, ""),
        ("dropped mass", DROPPED_MASS, ""),
        ("load", Metric("load_seconds", "Load", 2), " s"),
        ("latency", LATENCY, " ms"),
        ("prefill", PREFILL, " tokens a second"),
        ("decode", SPEED, " tokens a second"),
        ("peak memory", MEMORY, " MB"),
    )
    found = {name: value for name, value in figures.items() if value is not None}
    return ((title, m.beside_float(found) + unit) for title, m, unit in rows if m.name in found)


def is_standard_error(name: str) -> bool:
    return name.endswith("_error") and name not in METRICS


def is_task_metric(name: str) -> bool:
    """lm-eval's are named TASK.METRIC, and TASK.METRIC.FILTER."""
    return "." in name


def metric_named(name: str, lower_is_better: Collection[str] = ()) -> Metric:
    """Any name gives one. A task's direction is in its metrics.json, as `lower_is_better`."""
    return METRICS.get(name) or Metric(name, name, 3, name not in lower_is_better)


def of_own_task(metrics: Mapping[str, Any]) -> list[Metric]:
    """Those of `metrics` that the user's examples, lm-eval or a task other than text gave."""
    return [
        metric_named(name, metrics.get("lower_is_better", ()))
        for name in metrics
        if METRICS.get(name) in (*ANSWERED, *COMPARED) or is_task_metric(name)
        if not name.startswith("float_") or name.removeprefix("float_") not in metrics
        if not (is_standard_error(name) or name.endswith(".examples"))
    ]


@dataclass(frozen=True)
class Constraint:
    metric: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.limit:.12g}"

    def holds(self, metrics: Metrics) -> bool:
        compare = _OPERATORS[self.relation]
        if KL.name in metrics:  # a whole vocabulary drops nothing, and does not say so
            metrics = {DROPPED_MASS.name: 0.0, **metrics}
        return self.metric in metrics and bool(compare(metrics[self.metric], self.limit))


def parse_constraint(text: str) -> Constraint | None:
    match = _CONSTRAINT.fullmatch(text)
    return Constraint(match[1], match[2], float(match[3])) if match else None
