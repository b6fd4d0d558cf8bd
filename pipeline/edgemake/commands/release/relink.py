"""An engine that takes a release's calibrated outputs as given, and runs the stages after them.

What lies before such an output, activation statistics for one, is neither kept nor run.
"""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.engine.digests import digest_text
from edgemake.engine.graph import in_order
from edgemake.engine.keys import plain
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.engine.task import Failure, File, Job, Output, Stage, Task

_RESTORE = Stage("restore", f"{__name__}:restore", light=True)


@dataclass(frozen=True)
class Restoring:
    result: str  # as JSON


def restore_task(label: str, files: Mapping[str, File], result: Mapping[str, Any]) -> Task:
    """A task whose output has these files and this result, and so the digest of the original."""
    size = sum(file.size for file in files.values())
    return Task(_RESTORE, Restoring(json.dumps(result)), {"kept": files}, label, disk=size)


def restore(job: Job[Restoring]) -> dict[str, Any]:
    for name, path in job.files["kept"].items():
        (job.out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, job.out / name)
    return dict(json.loads(job.params.result))


def places(tasks: Iterable[Task]) -> dict[Task, str]:
    """A name for each task reached, from its settings and inputs.

    Unlike a key it needs no output, and it is the same under torch 2.15.0 and 2.15.0+cpu.
    """
    found: dict[Task, str] = {}
    for task in in_order(tasks):
        inputs = {
            name: found[source]
            if isinstance(source, Task)
            else sorted(file.digest for file in source.values())
            for name, source in sorted(task.inputs.items())
        }
        digest = digest_text(json.dumps([plain(task.params, set()), inputs]))
        found[task] = f"{task.stage.name}-{digest[:16]}"
    return found


class Relinker(Engine):
    """`restores` has the task to run instead of the one at each of some `places`."""

    def __init__(self, store: Store, restores: Mapping[str, Task]) -> None:
        super().__init__(store)
        self._restores = restores

    def run(
        self, tasks: Iterable[Task], *, keep_going: bool = False
    ) -> dict[Task, Output | Failure]:
        wanted = list(tasks)
        twins: dict[Task, Task] = {}
        for task, place in places(wanted).items():
            inputs = {n: twins[s] if isinstance(s, Task) else s for n, s in task.inputs.items()}
            twins[task] = self._restores.get(place) or replace(task, inputs=inputs)
        outcomes = super().run([twins[task] for task in wanted], keep_going=keep_going)
        return {task: outcomes[twin] for task, twin in twins.items() if twin in outcomes}
