"""Progress on stderr: bars on a terminal, plain lines in a log. A cache hit prints nothing."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

from edgemake.engine.step import Step, title

_LINE_SECONDS = 15  # between lines about one step, in a log


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes / 60:.1f} h"


@dataclass
class _Running:
    start: float
    last_line: float
    first: tuple[float, float] | None = None  # time and fraction of the first report
    fraction: float | None = None
    bar: Any = None

    def seconds_left(self, now: float) -> float | None:
        if self.first is None or self.fraction is None or self.fraction <= self.first[1]:
            return None
        return (now - self.first[0]) * (1 - self.fraction) / (self.fraction - self.first[1])


def _left(seconds: float | None) -> str:
    return "" if seconds is None else f"about {format_duration(seconds)} left"


class Progress:
    """Only the scheduler's thread calls this."""

    def __init__(self, steps: Collection[Step], workers: int) -> None:
        self._remaining = Counter(step.stage.name for step in steps)
        self._total = self._remaining.total()
        self._workers = workers
        self._alone = {step.stage.name for step in steps if step.stage.exclusive}
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._running: dict[Step, _Running] = {}
        self._terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bars: Any = None
        self._overall: Any = None

    def say(self, line: str) -> None:
        if self._bars:
            self._bars.console.out(line, highlight=False)
        else:
            print(line, file=sys.stderr, flush=True)

    def start(self, step: Step) -> None:
        now = monotonic()
        if step in self._running:
            return
        self._running[step] = running = _Running(now, now)
        if self._terminal:
            self._open_bars()
            running.bar = self._bars.add_task(title(step), total=None, left="")
        else:
            self.say(f"{self._count()} {title(step)}: started")

    def advance(self, step: Step, done: int, total: int) -> None:
        if not (running := self._running.get(step)) or total <= 0:
            return
        now = monotonic()
        running.fraction = min(done / total, 1.0)
        if running.first is None or running.fraction < running.first[1]:
            running.first = now, running.fraction
        left = _left(running.seconds_left(now))
        if self._bars:
            self._bars.update(running.bar, completed=done, total=total, left=left)
        elif now - running.last_line >= _LINE_SECONDS:
            running.last_line = now
            self.say(f"{self._count()} {title(step)}: {running.fraction:.0%}, {left}".rstrip(", "))

    def finish(self, step: Step, outcome: Literal["cached", "fetched", "done", "failed"]) -> None:
        self._remaining[step.stage.name] -= 1
        running = self._running.pop(step, None)
        if outcome == "fetched":
            self.say(f"{self._count()} {title(step)}: fetched from the shared store")
        if running:
            seconds = monotonic() - running.start
            if outcome == "done":
                self._seconds[step.stage.name].append(seconds)
            line = f"{self._count()} {title(step)}: {outcome} in {format_duration(seconds)}"
            left = _left(self._seconds_left())
            if self._bars:
                self._bars.remove_task(running.bar)
                self._bars.update(self._overall, left=left)
            self.say(f"{line}; {left}" if left and not self._bars else line)
        if self._bars:
            self._bars.update(self._overall, completed=self._total - self._remaining.total())

    def close(self) -> None:
        if self._bars:
            self._bars.stop()

    def _count(self) -> str:
        return f"[{self._total - self._remaining.total()}/{self._total}]"

    def _seconds_left(self) -> float | None:
        """From this run's own times, once most of what remains is of stages that it has timed."""
        timed = {name: n for name, n in self._remaining.items() if n and name in self._seconds}
        count, remaining = sum(timed.values()), self._remaining.total()
        if count * 2 <= remaining:
            return None
        lanes = min(self._workers, remaining)
        work = sum(
            n * sum(self._seconds[s]) / len(self._seconds[s]) / (1 if s in self._alone else lanes)
            for s, n in timed.items()
        )
        return work * remaining / count

    def _open_bars(self) -> None:
        if self._bars:
            return
        from rich import progress
        from rich.console import Console

        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        done = self._total - self._remaining.total()
        self._overall = self._bars.add_task("all", total=self._total, completed=done, left="")
        self._bars.start()
