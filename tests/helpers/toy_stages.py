"""Stages that compute nothing of use, for testing the engine. Each logs its runs to a journal."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem, VerificationError

_hoard = []


@dataclass(frozen=True)
class Toy:
    name: str
    journal: str
    text: str = ""
    then: str = ""  # one of the functions below
    argument: str | int | float = 0


def sleep(job):
    time.sleep(job.params.argument)


def wait_for_file(job):
    deadline = time.monotonic() + 60
    while not Path(job.params.argument).exists():
        assert time.monotonic() < deadline
        job.progress(0, 1)
        time.sleep(0.02)


def meet(job):
    """Return only once the step of that name has started too."""
    deadline = time.monotonic() + 60
    while job.params.argument not in started(job.params.journal):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def hang_in_native_code(job):
    if not Path(job.params.argument).exists():
        child = subprocess.Popen(["sleep", "60"])
        Path(job.params.journal + ".child").write_text(str(child.pid))
        ctypes.PyDLL(None).sleep(60)  # holds the GIL


def die(job):
    os.write(2, b"last words\n")
    os.kill(os.getpid(), signal.Signals(job.params.argument))


def refuse(job):
    print("chatter")
    raise VerificationError(Problem("the logits differ", "try again"))


def crash(job):
    os.write(1, b"a clue from C++\n")
    raise KeyError("oops")


def chatter(job):
    print("from Python", file=sys.stderr)
    os.write(1, b"from C++\n")


def fill(job):
    (job.out / "large").write_bytes(bytes(job.params.argument))


def hoard(job):
    _hoard.append(b"x" * job.params.argument)


def overwrite(job):
    Path(job.params.argument).write_text("changed meanwhile")


def link(job):
    os.link(job.params.argument, job.out / "hard")
    (job.out / "soft").symlink_to(job.params.argument)


def _note(job, event):
    with Path(job.params.journal).open("a") as journal:
        store = os.environ.get("EDGEMAKE_CACHE")
        journal.write(f"{event}\t{job.params.name}\t{os.getpid()}\t{job.threads}\t{store}\n")


def step(job):
    """Write the text of the inputs, and then its own."""
    parts = [path.read_text() for files in job.files.values() for path in files.values()]
    (job.out / "text").write_text("".join(parts) + job.params.text)
    _note(job, "start")
    if job.params.then:
        globals()[job.params.then](job)
    _note(job, "end")
    return {"parts": len(parts)}


def events(journal):
    """(start or end, name, pid, threads, store) of everything that ran."""
    path = Path(journal)
    return [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []


def started(journal):
    return [name for event, name, *_ in events(journal) if event == "start"]


class Toys:
    """Makes steps that share a journal."""

    def __init__(self, journal):
        self.journal = str(journal)

    def __call__(self, name, *inputs, text=None, then="", argument=0, memory=0, disk=0, **stage):
        params = Toy(name, self.journal, name if text is None else text, then, argument)
        named = {f"in{number}": source for number, source in enumerate(inputs)}
        stage.setdefault("run", "toy_stages:step")
        return Step(Stage(name, **stage), params, named, memory=memory, disk=disk)

    def light(self, *arguments, **options):
        return self(*arguments, light=True, **options)

    @property
    def started(self):
        return started(self.journal)

    @property
    def timeline(self):
        return [f"{event} {name}" for event, name, *_ in events(self.journal)]

    def column(self, number):
        return {event[1]: event[number] for event in events(self.journal)}

    @property
    def pids(self):
        return {name: int(pid) for name, pid in self.column(2).items()}
