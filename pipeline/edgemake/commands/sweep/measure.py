"""What happens to a sweep's valid points: they are built, scored, timed and probed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from edgemake.build import plan as planning
from edgemake.build.plan import Plan
from edgemake.commands.sweep import timing
from edgemake.commands.sweep.graph import Graph
from edgemake.commands.sweep.results import Point
from edgemake.devices.address import Device
from edgemake.devices.shell import UnreachableError
from edgemake.engine.step import Failure, Output, Step
from edgemake.errors import EdgemakeError
from edgemake.evaluate.grading import read_answers
from edgemake.tasks.common.device_speed import timing_on

_SAMPLES, _MOST_LOST = 3, 50
_NOT_RUN = "not measured: this machine cannot run the file"


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in result.items() if type(value) in (int, float)}


class Measuring:
    """Holds each point as it stands. One that fails leaves `plans`, and the others go on."""

    def __init__(self, graph: Graph, points: Sequence[Point]) -> None:
        self.points = {point.number: point for point in points}
        self.plans: dict[int, Plan] = {}
        self.errors: list[EdgemakeError] = []
        self.lower_is_better: set[str] = set()
        self._graph = graph

    def add(self, number: int, plan: Plan) -> None:
        self.plans[number] = plan
        self._graph.add(number, plan.measured)
        for step, outcome in plan.program.earlier.items():
            self._graph.count(step, outcome)

    def fail(self, number: int, error: EdgemakeError) -> None:
        point, plan = self.points[number], self.plans.pop(number, None)
        found = map(plan.checked.composed.locate, error.problems) if plan else error.problems
        problems = (*point.problems, *found)
        self.points[number] = Point(number, point.values, point.overrides, "failed", problems)
        self.errors.append(error)

    def _outputs(self, number: int, steps: Sequence[Step]) -> dict[Step, Output] | None:
        outputs = {}
        for step, outcome in self._graph.outcomes(steps).items():
            if isinstance(outcome, Failure):
                self.fail(number, outcome.error)
                return None
            outputs[step] = outcome
        return outputs

    def build(self) -> None:
        self._graph.run()
        for number, plan in list(self.plans.items()):
            if outputs := self._outputs(number, plan.measured):
                try:
                    self.points[number] = self._built(self.points[number], plan, outputs)
                except EdgemakeError as error:
                    self.fail(number, error)

    def _built(self, point: Point, plan: Plan, outputs: Mapping[Step, Output]) -> Point:
        """A point that misses a gate is measured all the same, but cannot be chosen."""
        model = outputs[plan.program.link].files[plan.checked.file_name]
        metrics = planning.measure(plan, outputs)
        gates = planning.failed_gates(plan, outputs, metrics)
        said = [replace(problem, severity="warning") for problem in gates]
        said += planning.warnings(plan, outputs, metrics)
        self.lower_is_better.update(metrics.get("lower_is_better", ()))
        missed = (each.key or "gates" for each in gates if each.severity == "error")
        point = replace(
            point,
            status="built",
            problems=(*point.problems, *said),
            metrics=_figures(metrics),
            sha256=model.digest,
            excluded=tuple(dict.fromkeys(missed)),
            scored_on=metrics.get("scored_on"),
        )
        names = plan.checked.composed.portable()["eval"]
        if plan.steps.evaluation and "scored_tokens" in metrics:
            text = names["text"] or "edgemake's bundled text"
            point = replace(point, scored_text=f"{metrics['scored_tokens']} tokens of {text}")
        elif plan.steps.evaluation:
            examples = names["examples"] or "edgemake's bundled examples"
            point = replace(point, answered_on=f"{metrics['examples']} of {examples}")
        answers = read_answers(outputs[plan.steps.answers].files) if plan.steps.answers else ()
        if not answers:
            return point
        how = ", by {match} match, on {answered_on}".format(**metrics) if "match" in metrics else ""
        wrong = [each for each in answers if not each.right]
        lost = [each for each in wrong if each.float_right]
        return replace(
            point,
            metrics={**point.metrics, "lost_examples": len(lost), "wrong_examples": len(wrong)},
            answered_on=f"{len(answers)} of {names['examples']}{how}",
            answers=answers[:_SAMPLES],
            wrong=tuple(wrong[:_MOST_LOST]),
            lost=tuple(lost[:_MOST_LOST]),
            prompt=answers[0].prompt,
            sample=answers[0].answer,
        )

    def _timings(self, number: int, steps: Sequence[Step]) -> list[timing.Timing]:
        """Those that finished. A device that dropped out takes nothing else from the point."""
        outcomes, point = self._graph.outcomes(steps), self.points[number]
        errors = [each.error for each in outcomes.values() if isinstance(each, Failure)]
        if faults := [each for each in errors if not isinstance(each, UnreachableError)]:
            self.fail(number, faults[0])
            return []
        if errors:
            said = replace(errors[0].problems[0], detail=None, severity="warning")
            self.points[number] = replace(point, problems=(*point.problems, said))
            self.errors.append(errors[0])
        return [done.result for step in steps if isinstance(done := outcomes[step], Output)]

    def time(self, count: int, device: Device | None = None) -> None:
        """Every point has its first run before any has its second, so a slow spell is shared."""
        steps: dict[int, list[Step]] = {}
        for run in range(count):
            for number, plan in self.plans.items():
                if device or not plan.program.unrun:
                    timed = partial(timing_on, device, plan.task) if device else plan.task.timing
                    steps.setdefault(number, []).append(timed(plan.checked, plan.program, run))
                    self._graph.add(number, steps[number][-1:])
                else:
                    self.points[number] = replace(self.points[number], timed_on=_NOT_RUN)
        self._graph.run()
        runs = {n: done for n, own in steps.items() if (done := self._timings(n, own))}
        kinds = {number: self.plans[number].program.kernels for number in runs}
        for number, found in timing.combine(runs, kinds).items():
            point = self.points[number]
            self.points[number] = replace(
                point,
                metrics={**point.metrics, **_figures(found)},
                timed_on=found["measured_on"],
                prompt=point.prompt if point.answers else found["prompt"],
                sample=point.sample if point.answers else found["sample"],
            )

    def probe(self, numbers: Sequence[int], count: int) -> None:
        """Measure the first `count` of these points that are quantized, layer by layer."""
        steps: dict[int, Step] = {}
        for number in numbers:
            if len(steps) < count and (step := self.plans[number].steps.sensitivity):
                steps[number] = step
                self._graph.add(number, [step])
        self._graph.run()
        for number, step in steps.items():
            point, outcome = self.points[number], self._graph.outcomes([step])[step]
            if isinstance(outcome, Output):
                self.points[number] = replace(point, sensitivity=dict(outcome.result["parts"]))
            else:  # the artifact is sound, so the point stands
                said = (replace(each, severity="warning") for each in outcome.error.problems)
                self.points[number] = replace(point, problems=(*point.problems, *said))
