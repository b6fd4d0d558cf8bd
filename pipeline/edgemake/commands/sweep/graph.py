"""The steps of many points as one graph, in which equal steps are one step."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from edgemake.engine.digests import digest_text
from edgemake.engine.graph import in_order
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Failure, Input, Output, Step


@dataclass(frozen=True)
class Forecast:
    """The steps that may have to run, by stage, and about how much they will store."""

    stages: Mapping[str, int]
    disk_bytes: int


class Graph:
    """The engine would also run equal steps once, but it learns that they are equal only as their
    inputs finish. Merging them first makes the counts, the disk and the time left right."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._merged: dict[Step, Step] = {}
        self._distinct: dict[tuple[object, ...], Step] = {}
        self._outcomes: dict[Step, Output | Failure] = {}
        self._waiting: dict[Step, None] = {}
        self._ran: dict[str, str] = {}  # key -> stage

    def add(self, number: int, steps: Iterable[Step]) -> None:
        """In progress lines, a step is named after the first point that needs it."""
        for step in in_order(steps):
            if step not in self._merged:
                self._merged[step] = self._merge(step, number)

    def _merge(self, step: Step, number: int) -> Step:
        inputs: dict[str, Input] = {}
        sources: list[object] = []
        for name, source in step.inputs.items():
            if isinstance(source, Step):
                inputs[name] = self._merged[source]
                sources.append((name, inputs[name]))
            else:
                inputs[name] = source
                sources.append((name, *((each, file.digest) for each, file in source.items())))
        identity = (step.stage, digest_text(repr(step.params)), *sources)
        if identity not in self._distinct:
            label = f"{step.label} (point {number})".strip() if inputs else step.label
            merged = self._distinct[identity] = replace(step, inputs=inputs, label=label)
            self._waiting[merged] = None
        return self._distinct[identity]

    def forecast(self) -> Forecast:
        steps = in_order(self._waiting)
        explained = zip(steps, self._engine.explain(steps), strict=True)
        unbuilt = [step for step, found in explained if found.status != "cached"]
        stages = Counter(step.stage.name for step in unbuilt)
        return Forecast(dict(stages), self._engine.disk_needed(unbuilt))

    def run(self) -> None:
        """Run what was added since the last call. A step that fails stops only what needs it."""
        # Parts compile from no inputs. Together they load the compiler once, and block no point.
        steps = sorted(self._waiting, key=lambda step: bool(step.inputs))
        self._waiting.clear()
        for step, outcome in self._engine.run(steps, keep_going=True).items():
            self._outcomes.setdefault(step, outcome)
            self.count(step, outcome)

    def count(self, step: Step, outcome: Output | Failure) -> None:
        if isinstance(outcome, Output) and not outcome.cached:
            self._ran[outcome.key] = step.stage.name

    @property
    def ran(self) -> dict[str, int]:
        return dict(Counter(self._ran.values()))

    def outcomes(self, steps: Iterable[Step]) -> dict[Step, Output | Failure]:
        """Of these steps and all that they need, as they were given to `add`."""
        return {step: self._outcomes[self._merged[step]] for step in in_order(steps)}
