"""The metrics that points are compared by, and when two values are a tie."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

STANDARD_ERRORS = 1.96  # in an error bar: a 95% interval
_MOST_DIGITS = 6  # later decimals are the noise of float32

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Metric:
    """`name` and `error`, its standard error, are keys of a point's metrics."""

    name: str
    title: str
    digits: int
    error: str | None = None
    more_is_better: bool = False

    def cost(self, metrics: Metrics) -> float:
        """Less is better, and a value that was not measured is the worst."""
        if self.name not in metrics:
            return math.inf
        value = round(metrics[self.name], _MOST_DIGITS)
        return -value if self.more_is_better else value

    def margin(self, metrics: Metrics) -> float:
        return STANDARD_ERRORS * metrics.get(self.error or "", 0.0)

    def beats(self, one: Metrics, other: Metrics) -> bool:
        """Whether `one` is better by more than the error of the difference."""
        return self.cost(one) + math.hypot(self.margin(one), self.margin(other)) < self.cost(other)

    def ties(self, one: Metrics, other: Metrics) -> bool:
        return not self.beats(one, other) and not self.beats(other, one)

    def text(self, metrics: Metrics) -> str:
        if self.name not in metrics:
            return ""
        value, margin = metrics[self.name], self.margin(metrics)
        digits = self.digits
        if value > 0:  # a small value still shows three figures
            digits = max(digits, min(2 - math.floor(math.log10(value)), _MOST_DIGITS))
        return f"{value:.{digits}f}" + (f" ± {margin:.{digits}f}" if margin else "")


SIZE = Metric("size_mb", "Size, MB", 2)
KL = Metric("kl", "KL", 4, "kl_error")
PERPLEXITY = Metric("perplexity", "Perplexity", 2, "perplexity_error")
TOP1 = Metric("top1", "Top-1", 3, "top1_error", True)
SPEED = Metric("decode_tokens_per_s", "Decode, tok/s", 0, "decode_tokens_per_s_error", True)
PREFILL = Metric("prefill_tokens_per_s", "Prefill, tok/s", 0, "prefill_tokens_per_s_error", True)
MEMORY = Metric("peak_memory_mb", "Memory, MB", 0)

SCORED = (KL, PERPLEXITY, TOP1)
TIMED = (SPEED, PREFILL, MEMORY)
METRICS = {metric.name: metric for metric in (SIZE, *SCORED, *TIMED)}
