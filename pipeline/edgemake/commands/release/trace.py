"""A build, stage by stage: what each one was given, and what it gave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemake.build import stages
from edgemake.build.checking import Checked, located
from edgemake.commands.release.relink import Relinker, places
from edgemake.engine.graph import needs
from edgemake.engine.keys import describe
from edgemake.engine.scheduler import Engine
from edgemake.engine.sources import Sources
from edgemake.engine.task import File, Output, Task


@dataclass(frozen=True)
class Trace:
    """`making` has the tasks that the shipped bytes depend on, in order, with their places."""

    plan: stages.Plan
    outputs: Mapping[Task, Output]
    making: Mapping[Task, str]

    def shipped(self) -> dict[str, File]:
        tasks = filter(None, (self.plan.upstream.tokenizer, self.plan.steps.link))
        return {name: file for task in tasks for name, file in self.outputs[task].files.items()}

    def calibrated(self) -> dict[str, Output]:
        """By place, the outputs that may differ between CPUs, and that the plan or link reads."""
        calibration, earlier = self.plan.upstream.calibration, self.plan.earlier
        unsteady: set[Task] = set()
        for task in self.making:
            if (calibration and task.stage == calibration.stage) or unsteady & set(needs(task)):
                unsteady.add(task)
        settling = set(earlier) - {need for task in earlier for need in needs(task)}
        read = settling | (unsteady & set(needs(self.plan.steps.link)))
        return {place: self.outputs[task] for task, place in self.making.items() if task in read}

    def described(self) -> list[dict[str, Any]]:
        digests = {task: output.digest for task, output in self.outputs.items()}
        sources = Sources(self.plan.checked.model.store.home / "imports")
        by_place = {
            place: {
                "stage": task.stage.name,
                "label": task.label,
                "place": place,
                "digest": digests[task],
                "depends_on": describe(task, digests, sources),
            }
            for task, place in self.making.items()
            if task in digests
        }
        return list(by_place.values())


def trace(checked: Checked, engine: Engine) -> Trace:
    """Build into the store, and publish nothing. A `Relinker` leaves out verify and eval."""
    with located(checked.composed):
        plan = stages.plan(checked, engine)
        shipped = [task for task in (plan.steps.link, plan.upstream.tokenizer) if task]
        wanted = shipped if isinstance(engine, Relinker) else plan.tasks
        outcomes = {**plan.earlier, **engine.run(wanted)}
    outputs = {task: done for task, done in outcomes.items() if isinstance(done, Output)}
    return Trace(plan, outputs, places([*plan.earlier, *shipped]))
