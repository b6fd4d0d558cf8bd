"""What a sweep found. results.json holds a `Swept`, without its paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from edgemake.devices.address import Facts
from edgemake.errors import Problem
from edgemake.evaluate.grading import Answer
from edgemake.recipe.overrides import spell

FORMAT = 1


@dataclass(frozen=True)
class Point:
    """One combination of values.

    `overrides` build it with `edgemake build`. `same_as` is an earlier point with the same bytes.
    Points that tie in a metric share a rank. `excluded` has each constraint or gate that the point
    misses. `sensitivity` is the KL with only that part of the model quantized. With examples,
    `answers` are to the first few, `wrong` the first that the point gets wrong, and `lost` the
    first of those that the float model gets right.
    """

    number: int
    values: Mapping[str, Any]
    overrides: tuple[str, ...]
    status: Literal["planned", "built", "skipped", "invalid", "failed"]
    problems: tuple[Problem, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    sha256: str | None = None
    same_as: int | None = None
    front: bool = False
    ranks: Mapping[str, int] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    scored_on: str | None = None
    timed_on: str | None = None
    prompt: str | None = None
    sample: str | None = None
    sensitivity: Mapping[str, float] = field(default_factory=dict)
    scored_text: str | None = None
    answered_on: str | None = None
    answers: tuple[Answer, ...] = ()
    lost: tuple[Answer, ...] = ()
    wrong: tuple[Answer, ...] = ()
    least_size_mb: float | None = None  # of a point that is skipped because of it

    @property
    def label(self) -> str:
        return " ".join(f"{key}={text_of(value)}" for key, value in self.values.items())


@dataclass(frozen=True)
class Choice:
    """The point with the best `best` that meets `where`, if any, and those that tie with it."""

    best: str
    where: tuple[str, ...]
    point: int | None = None
    ties: tuple[int, ...] = ()


@dataclass(frozen=True)
class Swept:
    """The result of `sweep`.

    `stages` counts the stages that ran, or in a dry run those that may run. `disk_bytes` estimates
    the disk space that those stages need.
    """

    name: str
    axes: tuple[str, ...]
    points: tuple[Point, ...]
    choice: Choice
    problems: tuple[Problem, ...] = ()
    exit_status: int = 0
    stages: Mapping[str, int] = field(default_factory=dict)
    disk_bytes: int = 0
    out: Path | None = None
    recipe_file: Path | None = None
    lower_is_better: tuple[str, ...] = ()  # of the metrics of lm-eval's tasks
    device: Facts | None = None  # that timed the points


def named(numbers: Sequence[int]) -> str:
    """Points in a sentence: point 3, or points 1-4, 7."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    spans = (f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
    return f"point{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def text_of(value: Any) -> str:
    """An axis's value, as a table shows it."""
    return value if isinstance(value, str) else spell(value)
