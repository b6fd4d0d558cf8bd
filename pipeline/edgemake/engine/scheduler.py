"""The engine: runs a graph of tasks, each distinct one once, within the machine's means."""

import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Self

from edgemake.engine import graph
from edgemake.engine.history import History
from edgemake.engine.resources import Means
from edgemake.engine.run import Run
from edgemake.engine.sources import Sources
from edgemake.engine.store import Store
from edgemake.engine.task import Explanation, Failure, Output, Task

__all__ = ["Engine", "Explanation", "Failure"]


class Engine:
    """Workers start when a task needs one, and stay warm until the `with` block ends.

    `subject` names what is built. `explain` compares with the last build of the same subject.
    """

    def __init__(
        self,
        store: Store,
        *,
        launcher: str = "local",
        workers: int | None = None,
        address: str | None = None,
        memory_gb: float | None = None,
        subject: str = "",
    ) -> None:
        self.store = store
        self._sources = Sources(store.home / "imports")
        self._history = History(store.home / "history", subject)
        self._means = Means(store, launcher, workers, address, memory_gb)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._means.close()

    def run(
        self, tasks: Iterable[Task], *, keep_going: bool = False
    ) -> dict[Task, Output | Failure]:
        """The outcome of every task reached, each after those that it needs.

        Tasks listed earlier start first. The first error is raised, unless `keep_going`: then it
        is the Failure of its task and of all that need that task.
        """
        order = graph.in_order(tasks)
        return Run(
            order, self.store, self._sources, self._history, self._means, keep_going
        ).finish()

    def disk_needed(self, tasks: Iterable[Task]) -> int:
        """The estimated bytes that `run` would add to the store, and checks room for first."""
        return graph.disk_needed(tasks, self.store, self._sources)

    def explain(self, tasks: Iterable[Task]) -> list[Explanation]:
        """What `run` would do about each task reached, and why. Nothing is run."""
        explanations = graph.explain(
            tasks, self.store, self._sources, self._history, self._means.shared
        )
        while not self._means.warnings.empty():
            print(self._means.warnings.get(), file=sys.stderr)
        return explanations
