"""Making one entry of the store, once its key is known and locked."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from edgemake.engine.call import Call, CrashError, Report, explain_crash
from edgemake.engine.record import Record
from edgemake.engine.step import File, Output
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem

Execute = Callable[[Call, Report], dict[str, Any]]


@dataclass(frozen=True)
class Work:
    """A step whose inputs are all built."""

    key: str
    stage: str
    label: str
    function: str
    params: Any
    files: Mapping[str, Mapping[str, File]]
    results: Mapping[str, Mapping[str, Any]]
    input_keys: Mapping[str, str]  # of the inputs that are steps
    threads: int

    @property
    def title(self) -> str:
        return f"{self.stage} {self.label}".strip()


def _check_inputs(work: Work, store: Store) -> None:
    """An output made from other bytes than its key names would be served for ever."""
    for files in work.files.values():
        for name, file in files.items():
            if not store.is_intact(file):
                message = f"{name} changed while {work.title} was using it"
                fix = "build again, once nothing is writing to it"
                raise InputError(Problem(message, fix, where=str(file.path)))


def produce(
    work: Work, store: Store, execute: Execute, report: Report, trusted: Callable[[], bool]
) -> Output:
    """Run the work and store its output; for this build alone unless it is then `trusted`."""
    with store.writing(f"the output of {work.title}"), store.scratch() as draft:
        (draft / "files").mkdir()
        paths = {
            source: {name: files[name].path for name in sorted(files)}
            for source, files in work.files.items()
        }
        call = Call(
            work.title,
            work.function,
            work.params,
            paths,
            work.results,
            draft / "files",
            work.threads,
        )
        start = time.monotonic()
        try:
            result = execute(call, report)
        except CrashError as crash:
            _check_inputs(work, store)
            log = store.home / "logs" / f"{work.stage}-{work.key[:12]}.log"
            raise explain_crash(work.title, crash, store.root, log) from crash
        _check_inputs(work, store)
        files = store.seal(draft)
        record = Record(work.key, work.stage, work.label, time.monotonic() - start, files, result)
        return store.commit(draft, record, cached=False, keep=trusted())
