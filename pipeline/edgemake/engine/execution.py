"""One run of a graph. A single thread decides; each running step has a thread that waits on it."""

import bisect
import contextlib
import queue
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from edgemake import IMPORTED
from edgemake.engine.call import Report, invoke
from edgemake.engine.graph import disk_needed, needs
from edgemake.engine.history import History
from edgemake.engine.keys import describe, key_of
from edgemake.engine.locks import Lock
from edgemake.engine.placement import Node, candidates, places_for, share_of_cores
from edgemake.engine.produce import Work, produce
from edgemake.engine.progress import Progress
from edgemake.engine.record import DamagedError
from edgemake.engine.resources import Resources
from edgemake.engine.sources import Sources
from edgemake.engine.step import Failure, Output, Step, title
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, Problem

Attempt = Callable[[Report], Output | None]  # None: try the node's next place

_TICK_SECONDS = 0.1


class Run:
    def __init__(
        self,
        order: list[Step],
        store: Store,
        sources: Sources,
        history: History,
        resources: Resources,
        keep_going: bool,
    ) -> None:
        self._store, self._sources, self._resources = store, sources, resources
        self._history, self._keep_going = history, keep_going
        self._rank = {step: rank for rank, step in enumerate(order)}
        self._unmet = {step: len(needs(step)) for step in order}
        self._users: defaultdict[Step, list[Step]] = defaultdict(list)
        for step in order:
            for need in needs(step):
                self._users[need].append(step)
        self._unblocked = [step for step in reversed(order) if not self._unmet[step]]
        self._loading = Counter(step.stage.loads for step in order if step.stage.loads)
        self._largest = max((step.memory for step in order if step.stage.loads), default=0)
        self._nodes: dict[str, Node] = {}
        self._ready: list[Node] = []
        self._running: dict[Node, threading.Thread] = {}
        self._outcomes: dict[Step, Output | Failure] = {}
        self._digests: dict[Step, str] = {}
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._said: set[str] = set()
        self._stopped = False
        self._progress = Progress(order, resources.workers)

    def finish(self) -> dict[Step, Output | Failure]:
        interrupted = False
        try:
            self._admit_all()
            self._require_room()
            while len(self._outcomes) < len(self._rank):
                self._admit_all()
                self._dispatch()
                self._warm_up()
                if not self._unblocked and (self._ready or self._running):
                    self._wait()
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            self._stop(interrupted)
        return {step: self._outcomes[step] for step in self._rank}

    def _admit_all(self) -> None:
        while self._unblocked:
            self._admit(self._unblocked.pop())

    def _require_room(self) -> None:
        """Refuse before any work what would fill the disk midway."""
        left = [step for step in self._rank if step not in self._outcomes]
        if left and sum(step.disk for step in left) > shutil.disk_usage(self._store.root).free:
            size = disk_needed(left, self._store, self._sources)
            self._store.require_room(size, "the stages that have to run")

    def _wait(self) -> None:
        if self._resources.pool:
            light = sum(node.memory for node in self._running if node.place == "thread")
            self._resources.pool.shed(self._resources.memory, light)
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=_TICK_SECONDS)()
            while True:
                self._events.get_nowait()()
        self._pass_on_warnings()

    def _stop(self, interrupted: bool) -> None:
        self._stopped = True
        try:
            if self._resources.pool:
                self._resources.pool.interrupt()
            deadline = time.monotonic() + 2  # a light step stops at its next report, if any
            for thread in self._running.values():
                thread.join(max(0, deadline - time.monotonic()))
            if self._resources.shared:
                self._resources.shared.flush(wait=not interrupted)
            self._pass_on_warnings()
        finally:
            self._progress.close()

    def _pass_on_warnings(self) -> None:
        while not self._resources.warnings.empty():
            self._say_once(str(self._resources.warnings.get()))

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._progress.say(line)

    def _admit(self, step: Step) -> None:
        """Settle a step whose inputs are all settled, or queue it."""
        outcomes = (self._outcomes[need] for need in needs(step))
        if failure := next((item for item in outcomes if isinstance(item, Failure)), None):
            self._settle(step, failure)
            return
        description = describe(step, self._digests, self._sources)
        key = key_of(description)
        if node := self._nodes.get(key):
            node.steps.append(step)
            if node.outcome:
                self._settle_twin(step, node)
            return
        places = places_for(step, self._resources)
        node = self._nodes[key] = Node(key, description, [step], self._rank[step], places)
        if output := self._find(node):
            self._conclude(node, output)
        else:
            bisect.insort(self._ready, node, key=Node.priority)

    def _find(self, node: Node) -> Output | None:
        try:
            return self._store.find(node.key)
        except DamagedError as damage:
            message = f"the stored output of {title(node.step)} is damaged ({damage}); rebuilding"
            self._say_once(str(Problem(message, severity="warning")))
            return None

    def _conclude(self, node: Node, outcome: Output | Failure, fetched: bool = False) -> None:
        node.outcome = outcome
        if isinstance(outcome, Output):
            self._history.note(node.step, node.description)
            if self._resources.shared and not node.step.stage.exclusive:
                self._resources.shared.offer(outcome)
        self._settle(node.step, outcome, fetched)
        for twin in node.steps[1:]:
            self._settle_twin(twin, node)

    def _settle_twin(self, step: Step, node: Node) -> None:
        outcome = node.outcome
        assert outcome
        if isinstance(outcome, Output):
            outcome = replace(outcome, cached=True, seconds=0.0)
            if title(step) != title(node.step):
                self._history.note(step, node.description)
        self._settle(step, outcome)

    def _settle(self, step: Step, outcome: Output | Failure, fetched: bool = False) -> None:
        self._outcomes[step] = outcome
        if step.stage.loads:
            self._loading[step.stage.loads] -= 1
        if isinstance(outcome, Failure):
            self._progress.finish(step, "failed")
            if not self._keep_going:
                raise outcome.error
        else:
            self._digests[step] = outcome.digest
            self._progress.finish(
                step, "fetched" if fetched else "cached" if outcome.cached else "done"
            )
        for user in self._users[step]:
            self._unmet[user] -= 1
            if not self._unmet[user]:
                self._unblocked.append(user)

    def _dispatch(self) -> None:
        for node in candidates(self._ready, self._running, self._resources):
            try:
                outcome: Output | Failure | None = self._claim(node)
            except EdgemakeError as error:
                outcome = Failure(error, node.step)
            if outcome or node in self._running:
                self._ready.remove(node)
            if outcome:
                self._conclude(node, outcome)

    def _awaited(self) -> list[str]:
        """What the steps that are not settled yet will load, if they have to run."""
        return [module for module, count in self._loading.items() if count]

    def _warm_up(self) -> None:
        """Only beside a step that is running here, whose users will most likely run too."""
        is_working = any(n.is_local and not n.step.stage.exclusive for n in self._running)
        if is_working and not self._resources.on_ray and (modules := self._awaited()):
            self._resources.open_pool().warm(modules, self._largest)

    def _claim(self, node: Node) -> Output | None:
        """Start the node, unless another build is making its output or has just made it."""
        lock = self._store.try_lock(node.key)
        if lock is None:
            self._say_once(f"{title(node.step)}: another build is running it")
            return None
        try:
            if output := self._find(node):
                return output
            attempt = self._prepare(node)
            thread = threading.Thread(target=self._attend, args=(node, attempt, lock), daemon=True)
            thread.start()
            self._running[node] = thread
            return None
        finally:
            if node not in self._running:
                lock.release()

    def _prepare(self, node: Node) -> Attempt:
        shared, name = self._resources.shared, title(node.step)
        if shared and node.place == "shared":
            return lambda _: shared.pull(node.key, name)
        promised = sum(other.step.disk for other in self._running)
        self._store.require_room(node.step.disk + promised, f"the output of {name}")
        if shared and node.step.stage.exclusive:
            shared.flush(wait=True)
        self._progress.start(node.step)
        work = self._work(node)
        if node.place == "cluster":
            return partial(
                self._resources.open_cluster().attempt, work, node.description, node.memory
            )
        if node.place == "worker":
            pool = self._resources.open_pool()
            node.worker = pool.take(node.module, node.memory, self._awaited())
        execute = node.worker.run if node.worker else invoke
        since = node.worker.started if node.worker else IMPORTED
        return partial(produce, work, self._store, execute, trusted=partial(self._ran, node, since))

    def _ran(self, node: Node, since: int) -> bool:
        """Whether the code that the key names is the code that ran."""
        if self._sources.is_current(node.description["code"], since):
            return True
        message = "the source was edited after it was imported, so some outputs are not stored"
        self._resources.warnings.put(Problem(message, "start Python anew", severity="warning"))
        return False

    def _work(self, node: Node) -> Work:
        step = node.step
        files, results, keys = {}, {}, {}
        for name, source in sorted(step.inputs.items()):
            if isinstance(source, Step):
                output = self._outcomes[source]
                assert isinstance(output, Output)
                files[name], results[name], keys[name] = output.files, output.result, output.key
            else:
                files[name] = dict(source)
        return Work(
            key=node.key,
            stage=step.stage.name,
            label=step.label,
            function=step.stage.run,
            params=step.params,
            files=files,
            results=results,
            input_keys=keys,
            threads=share_of_cores(node, self._ready, self._running, self._resources),
        )

    def _attend(self, node: Node, attempt: Attempt, lock: Lock) -> None:
        """The body of a running step's thread. All that it learns goes back as events."""

        def report(done: int, total: int) -> None:
            if self._stopped:
                raise KeyboardInterrupt
            self._events.put(partial(self._progress.advance, node.step, done, total))

        outcome: Output | BaseException | None
        try:
            outcome = attempt(report)
        except BaseException as error:
            outcome = error
        lock.release()
        self._events.put(partial(self._finished, node, outcome))

    def _finished(self, node: Node, outcome: Output | BaseException | None) -> None:
        del self._running[node]
        if node.worker:
            node.worker.busy = False
        self._pass_on_warnings()
        if outcome is None:
            del node.places[0]
            bisect.insort(self._ready, node, key=Node.priority)
        elif isinstance(outcome, EdgemakeError):
            self._conclude(node, Failure(outcome, node.step))
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            self._conclude(node, outcome, fetched=node.place == "shared")
