"""A build, stage by stage: what each one was given, and what it gave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemake.build import plan as planning
from edgemake.build.checking import located
from edgemake.commands.release.relink import Relinker, places
from edgemake.engine.graph import needs
from edgemake.engine.keys import describe
from edgemake.engine.scheduler import Engine
from edgemake.engine.sources import Sources
from edgemake.engine.step import File, Output, Step
from edgemake.routes.protocol import Checked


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
