"""Which ready step starts next: by order, cores, memory, and which worker is warm for it."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from edgemake.engine import machine
from edgemake.engine.graph import in_order
from edgemake.engine.keys import Description
from edgemake.engine.resources import Resources
from edgemake.engine.step import Failure, Output, Step

if TYPE_CHECKING:
    from edgemake.engine.pool import Worker

Place = Literal["shared", "cluster", "worker", "thread"]

_DOWNLOADS = 4
_UNSTATED_BYTES = 700 << 20  # a worker with torch loaded, for a step that gives no estimate
_PATIENCE_SECONDS = 3.0  # the longest that a core idles while its step waits for a warm worker


@dataclass(eq=False)
class Node:
    """The steps that have one key. The first stands for them all."""

    key: str
    description: Description
    steps: list[Step]
    rank: int
    places: list[Place]  # where its output may yet come from; the first is tried next
    outcome: Output | Failure | None = None
    worker: "Worker | None" = None
    idle_since: float | None = None

    @property
    def step(self) -> Step:
        return self.steps[0]

    @property
    def module(self) -> str:
        """What a worker must have imported to be warm for it."""
        return self.step.stage.loads or self.step.stage.run.partition(":")[0]

    @property
    def place(self) -> Place:
        return self.places[0]

    @property
    def is_local(self) -> bool:
        return self.place in ("worker", "thread")

    @property
    def memory(self) -> int:
        return self.step.memory or (0 if self.step.stage.light else _UNSTATED_BYTES)

    def priority(self) -> tuple[bool, int]:
        return self.step.stage.exclusive, self.rank


def places_for(step: Step, resources: Resources) -> list[Place]:
    """A measurement of speed is this machine's own, so it is neither fetched nor sent away."""
    places: list[Place] = []
    if resources.shared and not step.stage.exclusive:
        places.append("shared")
        if resources.on_ray and not (
            step.stage.light or any(t.stage.local for t in in_order([step]))
        ):
            places.append("cluster")
    return [*places, "thread" if step.stage.light else "worker"]


def _has_slot(place: Place, running: Collection[Node], resources: Resources) -> bool:
    taken = sum(other.place == place for other in running)
    if place == "cluster":
        return taken < resources.cluster_slots()
    return taken < (_DOWNLOADS if place == "shared" else resources.workers)


def _fits(node: Node, running: Collection[Node], resources: Resources) -> bool:
    if running and any(n.step.stage.exclusive for n in (node, *running)):
        return False
    if not _has_slot(node.place, running, resources):
        return False
    beside = [other.memory for other in running if other.is_local]
    return not (node.is_local and beside) or node.memory + sum(beside) <= resources.memory


def candidates(
    ready: list[Node], running: Collection[Node], resources: Resources
) -> Iterator[Node]:
    """Nodes that may start, in order, but last those whose module only a busy worker has.

    The caller may start each one before asking for the next.
    """
    if any(node.step.stage.exclusive for node in running):
        return  # and spend no time beside a measurement
    deferred: list[tuple[Node, float]] = []
    full: set[Place] = set()
    for node in list(ready):
        if node.step.stage.exclusive and (running or deferred):
            break  # so are all that follow
        if node.place in full:
            continue
        if not _has_slot(node.place, running, resources):
            full.add(node.place)
        elif _fits(node, running, resources):
            pool = resources.pool if node.place == "worker" else None
            cost = pool.import_cost(node.module) if pool else None
            if cost is None:
                yield node
            else:
                deferred.append((node, cost))
    now = time.monotonic()
    for node, cost in deferred:
        if _fits(node, running, resources):
            node.idle_since = node.idle_since or now
            if len(deferred) > 1 or now - node.idle_since >= min(cost, _PATIENCE_SECONDS):
                yield node


def share_of_cores(
    node: Node, ready: list[Node], running: Collection[Node], resources: Resources
) -> int:
    if node.place == "cluster":
        return 1
    stages = [n.step.stage for n in (*running, *ready) if n.is_local]
    rivals = sum(s.wide if node.step.stage.wide else not s.exclusive for s in stages)
    share = resources.cores // max(1, min(rivals, resources.workers))
    return max(1, min(share, machine.most_threads()))
