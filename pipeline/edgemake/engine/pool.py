"""Worker processes: started when first needed, and kept warm while that is cheap."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from edgemake.engine.call import Call, CrashError, Report, out_of_memory
from edgemake.plugins.code import Parcel

# A plain subprocess: multiprocessing would run the caller's script again in each worker.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from edgemake.engine.worker import main; main()"
)
# A thread that spins for long takes another worker's core. One that sleeps at once must be woken
# for each of calibration's many small operations.
_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "20000"}
_LOG_LINES = 2000
_SLOW_IMPORT_SECONDS = 2.0  # until the worker tells what it took
_WARM_BYTES = 10**9  # a worker's allowance; torch and ExecuTorch's compiler fit in it


class Worker:
    def __init__(self, scratch: Path) -> None:
        self.import_seconds: dict[str, float] = {}  # of the stage modules that it has, or is to
        self.started = time.time_ns()
        self.busy = False
        self.expected_memory = 0
        self._log: deque[str] = deque(maxlen=_LOG_LINES)
        (requests, to_worker), (from_worker, replies), (lifeline, held) = (
            os.pipe() for _ in range(3)
        )
        theirs = requests, replies, lifeline
        self._requests = os.fdopen(to_worker, "wb")
        self._replies = os.fdopen(from_worker, "rb")
        self._lifeline = os.fdopen(held, "wb")
        search_path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _BOOT]
                + [*map(str, theirs), search_path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=theirs,
                start_new_session=True,  # Ctrl-C goes to the parent, which ends the whole group
                env=_DEFAULTS | dict(os.environ) | {"PYTHONHASHSEED": "0", "TMPDIR": str(scratch)},
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for raw in stream:
                line = raw.decode(errors="replace")
                self._log.append(line)
                if os.environ.get("EDGEMAKE_VERBOSE"):
                    sys.stderr.write(line)

    @property
    def warmth(self) -> float:
        return sum(self.import_seconds.values())

    def has(self, modules: Sequence[str]) -> bool:
        return any(module in self.import_seconds for module in modules)

    def is_reusable(self) -> bool:
        """What an earlier step left in memory would add to the next one's peak."""
        return self._process.poll() is None and self.memory() < 1.25 * _WARM_BYTES

    def would_burden(self, module: str, memory: int) -> bool:
        """A large step sets the command's peak, and other stages' libraries would add to it."""
        is_new = module not in self.import_seconds
        return is_new and memory > _WARM_BYTES and self.memory() > _WARM_BYTES / 2

    def memory(self) -> int:
        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def load(self, module: str) -> None:
        """Have it import the module before its next call, without waiting for that."""
        self.import_seconds.setdefault(module, _SLOW_IMPORT_SECONDS)
        with contextlib.suppress(BrokenPipeError):  # `run` says how it died
            self._requests.write(pickle.dumps(module))
            self._requests.flush()

    def run(self, call: Call, report: Report) -> dict[str, Any]:
        self._log.clear()
        request = pickle.dumps(Parcel(call))
        kind, value = "", None
        try:
            self._requests.write(request)
            self._requests.flush()
            while kind not in ("result", "error"):
                kind, value = pickle.load(self._replies)
                if kind == "progress":
                    report(*value)
                elif kind == "imported":
                    self.import_seconds |= value
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise self._death(call) from None
        except BaseException:
            self.stop()
            raise
        if isinstance(value, CrashError):
            self.stop()  # its state is unknown, and its log is whole only once it has ended
            raise CrashError(value.args[0], "".join(self._log) + value.args[1], *value.args[2:])
        if isinstance(value, Exception):
            raise value
        return dict(value or {})

    def _death(self, call: Call) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return out_of_memory(f"{call.title} was killed, most likely for lack of memory")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return CrashError(f"its process ended ({cause})", "".join(self._log))

    def kill(self) -> None:
        """Safe from any thread. The one that is in `run` then tidies up."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._lifeline):
            with contextlib.suppress(OSError):
                stream.close()
        self._reader.join(1)


class Pool:
    """At most `size` workers. Only the scheduler's thread calls this."""

    def __init__(self, size: int, scratch: Path) -> None:
        self._size = size
        self._scratch = scratch
        self._workers: list[Worker] = []
        self._loaded: set[str] = set()

    def import_cost(self, module: str) -> float | None:
        """The seconds that waiting for a busy worker would save, or None if it would save none."""
        having = [worker for worker in self._workers if module in worker.import_seconds]
        if not having or not all(worker.busy for worker in having):
            return None
        return max(worker.import_seconds[module] for worker in having)

    def warm(self, modules: Sequence[str], memory: int) -> None:
        """Have each spare worker load one of these, unless a worker has loaded it before.

        `memory` is the most that their steps take. A large build would gain little but peak higher.
        """
        if memory > _WARM_BYTES:
            return
        for module in (each for each in modules if each not in self._loaded):
            idle = (w for w in self._workers if not w.busy and not w.has(modules))
            worker = next(idle, None) or (self._add() if len(self._workers) < self._size else None)
            if worker is None:
                return
            worker.load(module)
            self._loaded.add(module)

    def _add(self) -> Worker:
        self._workers.append(Worker(self._scratch))
        return self._workers[-1]

    def take(self, module: str, memory: int, awaited: Sequence[str] = ()) -> Worker:
        """An idle worker that has the module, else one that has none of the modules `awaited`
        by other steps, else the warmest one, else a new one."""
        self._retire([w for w in self._workers if not w.busy and not w.is_reusable()])
        worker = max(
            (worker for worker in self._workers if not worker.busy),
            key=lambda w: (module in w.import_seconds, not w.has(awaited), w.warmth),
            default=None,
        )
        if worker and worker.would_burden(module, memory):
            self._retire([worker])
            worker = None
        worker = worker or self._add()
        if module in awaited:
            worker.load(module)
            self._loaded.add(module)
        worker.busy, worker.expected_memory = True, memory
        worker.import_seconds.setdefault(module, 0.0)
        return worker

    def shed(self, budget: int, elsewhere: int) -> None:
        """Retire idle workers, largest first, until all fit in their allowance and the budget.

        `elsewhere` is the memory of steps that run outside the pool.
        """
        sizes = {w: max(w.memory(), w.expected_memory if w.busy else 0) for w in self._workers}
        excess = elsewhere + sum(sizes.values()) - min(budget, self._size * _WARM_BYTES)
        for worker in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if not worker.busy and excess > 0:
                excess -= sizes[worker]
                self._retire([worker])

    def _retire(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._workers.remove(worker)
            if worker.busy:
                worker.kill()
            else:
                worker.stop()

    def interrupt(self) -> None:
        self._retire([worker for worker in self._workers if worker.busy])

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._retire(list(self._workers))
