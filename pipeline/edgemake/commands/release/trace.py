"""A build stage by stage, and an engine that takes a release's calibrated outputs as given.

What lies before such an output, activation statistics for one, is neither kept nor run.
"""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.build import plan as planning
from edgemake.build.checking import located
from edgemake.engine.digests import digest_text
from edgemake.engine.graph import in_order, needs
from edgemake.engine.keys import describe, plain
from edgemake.engine.scheduler import Engine
from edgemake.engine.sources import Sources
from edgemake.engine.step import Failure, File, Job, Output, Stage, Step
from edgemake.engine.store import Store
from edgemake.routes.protocol import Checked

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


@dataclass(frozen=True)
class Trace:
    """`making` has the steps that the shipped bytes depend on, in order, with their places."""

    plan: planning.Plan
    outputs: Mapping[Step, Output]
    making: Mapping[Step, str]

    def shipped(self) -> dict[str, File]:
        return planning.shipped_files(self.plan, self.outputs)

    def calibrated(self) -> dict[str, Output]:
        """By place, the outputs that may differ between CPUs, and that the plan or link reads."""
        calibration, earlier = self.plan.program.calibration, self.plan.program.earlier
        unsteady: set[Step] = set()
        for step in self.making:
            if (calibration and step.stage == calibration.stage) or unsteady & set(needs(step)):
                unsteady.add(step)
        settling = set(earlier) - {need for step in earlier for need in needs(step)}
        read = settling | (unsteady & set(needs(self.plan.program.link)))
        return {place: self.outputs[step] for step, place in self.making.items() if step in read}

    def described(self) -> list[dict[str, Any]]:
        digests = {step: output.digest for step, output in self.outputs.items()}
        sources = Sources(self.plan.checked.model.store.home / "imports")
        by_place = {
            place: {
                "stage": step.stage.name,
                "label": step.label,
                "place": place,
                "digest": digests[step],
                "depends_on": describe(step, digests, sources),
            }
            for step, place in self.making.items()
            if step in digests
        }
        return list(by_place.values())


def trace(checked: Checked, engine: Engine) -> Trace:
    """Build into the store, and publish nothing. A `Relinker` leaves out verify and eval."""
    with located(checked.composed):
        plan = planning.plan(checked, engine)
        shipped = plan.shipped[::-1]
        wanted = shipped if isinstance(engine, Relinker) else plan.wanted
        outcomes = {**plan.program.earlier, **engine.run(wanted)}
    outputs = {step: done for step, done in outcomes.items() if isinstance(done, Output)}
    return Trace(plan, outputs, places([*plan.program.earlier, *shipped]))
