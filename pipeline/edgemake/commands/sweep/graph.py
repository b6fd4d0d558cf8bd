"""The tasks of many points as one graph, in which equal tasks are one task."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from edgemake.engine.digests import digest_text
from edgemake.engine.graph import in_order
from edgemake.engine.scheduler import Engine
from edgemake.engine.task import Failure, Input, Output, Task


@dataclass(frozen=True)
class Forecast:
    """The tasks that may have to run, by stage, and about how much they will store."""

    stages: Mapping[str, int]
    disk_bytes: int


class Graph:
    """The engine would also run equal tasks once, but it learns that they are equal only as their
    inputs finish. Merging them first makes the counts, the disk and the time left right."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._merged: dict[Task, Task] = {}
        self._distinct: dict[tuple[object, ...], Task] = {}
        self._outcomes: dict[Task, Output | Failure] = {}
        self._waiting: dict[Task, None] = {}
        self._ran: dict[str, str] = {}  # key -> stage

    def add(self, number: int, tasks: Iterable[Task]) -> None:
        """In progress lines, a task is named after the first point that needs it."""
        for task in in_order(tasks):
            if task not in self._merged:
                self._merged[task] = self._merge(task, number)

    def _merge(self, task: Task, number: int) -> Task:
        inputs: dict[str, Input] = {}
        sources: list[object] = []
        for name, source in task.inputs.items():
            if isinstance(source, Task):
                inputs[name] = self._merged[source]
                sources.append((name, inputs[name]))
            else:
                inputs[name] = source
                sources.append((name, *((each, file.digest) for each, file in source.items())))
        identity = (task.stage, digest_text(repr(task.params)), *sources)
        if identity not in self._distinct:
            label = f"{task.label} (point {number})".strip() if inputs else task.label
            merged = self._distinct[identity] = replace(task, inputs=inputs, label=label)
            self._waiting[merged] = None
        return self._distinct[identity]

    def forecast(self) -> Forecast:
        tasks = in_order(self._waiting)
        explained = zip(tasks, self._engine.explain(tasks), strict=True)
        unbuilt = [task for task, found in explained if found.status != "cached"]
        stages = Counter(task.stage.name for task in unbuilt)
        return Forecast(dict(stages), self._engine.disk_needed(unbuilt))

    def run(self) -> None:
        """Run what was added since the last call. A task that fails stops only what needs it."""
        # Parts compile from no inputs. Together they load the compiler once, and block no point.
        tasks = sorted(self._waiting, key=lambda task: bool(task.inputs))
        self._waiting.clear()
        for task, outcome in self._engine.run(tasks, keep_going=True).items():
            self._outcomes.setdefault(task, outcome)
            self.count(task, outcome)

    def count(self, task: Task, outcome: Output | Failure) -> None:
        if isinstance(outcome, Output) and not outcome.cached:
            self._ran[outcome.key] = task.stage.name

    @property
    def ran(self) -> dict[str, int]:
        return dict(Counter(self._ran.values()))

    def outcomes(self, tasks: Iterable[Task]) -> dict[Task, Output | Failure]:
        """Of these tasks and all that they need, as they were given to `add`."""
        return {task: self._outcomes[self._merged[task]] for task in in_order(tasks)}
