"""The engine: runs a graph of steps, each distinct one once, within the machine's resources."""

import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Self

from edgemake.engine import graph
from edgemake.engine.execution import Run
from edgemake.engine.history import History
from edgemake.engine.keys import describe
from edgemake.engine.resources import Resources
from edgemake.engine.sources import Sources
from edgemake.engine.step import Explanation, Failure, Output, Step
from edgemake.engine.store import Store

__all__ = ["Engine", "Explanation", "Failure"]


class Engine:
    """Workers start when a step needs one, and stay warm until the `with` block ends.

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
        self._resources = Resources(store, launcher, workers, address, memory_gb)
        self.shared = self._resources.shared

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._resources.close()
        self._say_warnings()

    def _say_warnings(self) -> None:
        while not self._resources.warnings.empty():
            print(self._resources.warnings.get(), file=sys.stderr)

    def run(
        self, steps: Iterable[Step], *, keep_going: bool = False
    ) -> dict[Step, Output | Failure]:
        """The outcome of every step reached, each after those that it needs.

        Steps listed earlier start first. The first error is raised, unless `keep_going`: then it
        is the Failure of its step and of all that need that step.
        """
        order = graph.in_order(steps)
        return Run(
            order, self.store, self._sources, self._history, self._resources, keep_going
        ).finish()

    def libraries(self, steps: Iterable[Step]) -> dict[str, str | None]:
        """The versions that are in these steps' keys."""
        versions = (describe(step, {}, self._sources)["libraries"] for step in steps)
        return dict(sorted(pair for each in versions for pair in each.items()))

    def disk_needed(self, steps: Iterable[Step]) -> int:
        """The estimated bytes that `run` would add to the store, and checks room for first."""
        return graph.disk_needed(steps, self.store, self._sources)

    def explain(self, steps: Iterable[Step]) -> list[Explanation]:
        """What `run` would do about each step reached, and why. Nothing is run."""
        explanations = graph.explain(
            steps, self.store, self._sources, self._history, self._resources.shared
        )
        self._say_warnings()
        return explanations
