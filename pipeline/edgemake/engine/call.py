"""Calling a stage's function, the same way in a thread and in a worker process."""

import importlib
import json
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.engine import disk
from edgemake.engine.step import Job
from edgemake.errors import EdgemakeError, InputError, Problem
from edgemake.plugins.code import blame

Report = Callable[[int, int], None]

_LOG_LINES = 25


@dataclass(frozen=True)
class Call:
    """A `Job` that can be sent to another process."""

    title: str
    function: str
    params: Any
    files: Mapping[str, Mapping[str, Path]]
    results: Mapping[str, Mapping[str, Any]]
    out: Path
    threads: int

    @property
    def module(self) -> str:
        return self.function.partition(":")[0]


class CrashError(Exception):
    """A failure that the stage did not foresee. It has a summary, a log, and a plugin's blame."""


def crash_of(error: BaseException) -> CrashError:
    summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return CrashError(summary, "".join(traceback.format_exception(error)), blame(error))


def invoke(call: Call, report: Report) -> dict[str, Any]:
    """The function's result, as it will be read back from the store."""
    try:
        function = getattr(importlib.import_module(call.module), call.function.partition(":")[2])
        job = Job(call.params, call.files, call.results, call.out, report, call.threads)
        result = json.loads(json.dumps(function(job)))
        if not isinstance(result, dict):
            raise TypeError(f"{call.function} must return a JSON object")
        return result
    except (EdgemakeError, KeyboardInterrupt):
        raise
    except BaseException as error:  # Rust's panics and sys.exit are not Exceptions
        raise crash_of(error) from error


def explain_crash(title: str, crash: CrashError, root: Path, log_file: Path) -> EdgemakeError:
    """An error with the end of the log. The whole log is kept in `log_file`."""
    summary, log, *blamed = crash.args
    tail = "\n".join(log.splitlines()[-_LOG_LINES:])
    if disk.means_no_room(summary + tail):
        return disk.no_room(f"the output of {title}", root, summary)
    if summary.startswith("MemoryError"):
        return out_of_memory(f"{title} ran out of memory")
    disk.write_note(log_file, log)
    if any(blamed):
        return InputError(*blamed)
    fix = "this is probably a fault in edgemake or in a library; report it with the log above"
    where = str(log_file) if log_file.exists() else None
    return EdgemakeError(Problem(f"{title} failed: {summary}", fix, tail, where=where))


def out_of_memory(message: str) -> EdgemakeError:
    fix = (
        "close other programs or set launcher.workers=1, and build again; finished stages are kept"
    )
    return EdgemakeError(Problem(message, fix))
