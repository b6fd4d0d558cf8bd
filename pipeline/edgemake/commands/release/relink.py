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
from edgemake.engine.step import Failure, File, Job, Output, Stage, Step
from edgemake.engine.store import Store

_RESTORE = Stage("restore", f"{__name__}:restore", light=True)


@dataclass(frozen=True)
class Restoring:
    result: str  # as JSON


def restore_step(label: str, files: Mapping[str, File], result: Mapping[str, Any]) -> Step:
    """A step whose output has these files and this result, and so the digest of the original."""
    size = sum(file.size for file in files.values())
    return Step(_RESTORE, Restoring(json.dumps(result)), {"kept": files}, label, disk=size)


def restore(job: Job[Restoring]) -> dict[str, Any]:
    for name, path in job.files["kept"].items():
        (job.out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, job.out / name)
    return dict(json.loads(job.params.result))


def places(steps: Iterable[Step]) -> dict[Step, str]:
    """A name for each step reached, from its settings and inputs.

    Unlike a key it needs no output, and it is the same under torch 2.15.0 and 2.15.0+cpu.
    """
    found: dict[Step, str] = {}
    for step in in_order(steps):
        inputs = {
            name: found[source]
            if isinstance(source, Step)
            else sorted(file.digest for file in source.values())
            for name, source in sorted(step.inputs.items())
        }
        digest = digest_text(json.dumps([plain(step.params, set()), inputs]))
        found[step] = f"{step.stage.name}-{digest[:16]}"
    return found


class Relinker(Engine):
    """`restores` has the step to run instead of the one at each of some `places`."""

    def __init__(self, store: Store, restores: Mapping[str, Step]) -> None:
        super().__init__(store)
        self._restores = restores

    def run(
        self, steps: Iterable[Step], *, keep_going: bool = False
    ) -> dict[Step, Output | Failure]:
        wanted = list(steps)
        twins: dict[Step, Step] = {}
        for step, place in places(wanted).items():
            inputs = {n: twins[s] if isinstance(s, Step) else s for n, s in step.inputs.items()}
            twins[step] = self._restores.get(place) or replace(step, inputs=inputs)
        outcomes = super().run([twins[step] for step in wanted], keep_going=keep_going)
        return {step: outcomes[twin] for step, twin in twins.items() if twin in outcomes}
