"""What happens to a sweep's valid points: they are built, scored, timed and probed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgemake.build import stages
from edgemake.build.stages import Plan
from edgemake.commands.sweep import timing
from edgemake.commands.sweep.graph import Graph
from edgemake.commands.sweep.results import Point
from edgemake.engine.step import Failure, Output, Stage, Step
from edgemake.errors import EdgemakeError, Problem
from edgemake.evaluate.gates import check_gates
from edgemake.evaluate.grading import read_answers
from edgemake.evaluate.own_task import cut_short
from edgemake.graph.spec import TEXT_TASK
from edgemake.verify.steps import proof

_SENSITIVITY = Stage(
    "sensitivity", "edgemake.commands.sweep.sensitivity:measure", ("torch", "numpy")
)
_SAMPLES, _MOST_LOST = 3, 50
_NOT_RUN = "not measured: this machine cannot run the file"


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in result.items() if type(value) in (int, float)}


def _sensitivity_step(plan: Plan) -> Step | None:
    target, upstream = plan.checked.target, plan.upstream
    if not plan.evaluation or not target.layout or target.spec.task != TEXT_TASK:
        return None
    tokens = plan.evaluation.inputs["tokens"]
    inputs = {"weights": upstream.weights, "tensors": upstream.tensors, "tokens": tokens}
    params = target.spec, target.export.context_length
    return Step(_SENSITIVITY, params, inputs, memory=plan.evaluation.memory)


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
        self._graph.add(number, plan.tasks)
        for task, outcome in plan.earlier.items():
            self._graph.count(task, outcome)

    def fail(self, number: int, error: EdgemakeError) -> None:
        point, plan = self.points[number], self.plans.pop(number, None)
        found = map(plan.checked.composed.locate, error.problems) if plan else error.problems
        problems = (*point.problems, *found)
        self.points[number] = Point(number, point.values, point.overrides, "failed", problems)
        self.errors.append(error)

    def _outputs(self, number: int, tasks: Sequence[Step]) -> dict[Step, Output] | None:
        outputs = {}
        for task, outcome in self._graph.outcomes(tasks).items():
            if isinstance(outcome, Failure):
                self.fail(number, outcome.error)
                return None
            outputs[task] = outcome
        return outputs

    def build(self) -> None:
        self._graph.run()
        for number, plan in list(self.plans.items()):
            if outputs := self._outputs(number, plan.tasks):
                try:
                    self.points[number] = self._built(self.points[number], plan, outputs)
                except EdgemakeError as error:
                    self.fail(number, error)

    def _built(self, point: Point, plan: Plan, outputs: Mapping[Step, Output]) -> Point:
        """A point that misses a gate is measured all the same, but cannot be chosen."""
        model = outputs[plan.steps.link].files[plan.checked.backend.file_name]
        metrics = stages.measure_plan(plan, outputs)
        gates = check_gates(plan.checked.composed.recipe.gates, model.path, metrics)
        unverified = ["verify.enabled is false, so this artifact was not verified"]
        verified = plan.verify and proof(plan.verify, lambda task: outputs[task].result)
        warnings = verified["warnings"] if verified else unverified
        said = (
            *(replace(problem, severity="warning") for problem in gates),
            *(Problem(text, severity="warning") for text in warnings),
            *cut_short(metrics),
        )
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
        if plan.evaluation and "scored_tokens" not in metrics:  # of clips or pictures
            examples = names["examples"] or "edgemake's bundled examples"
            return replace(point, answered_on=f"{metrics['examples']} of {examples}")
        if plan.evaluation:
            text = names["text"] or "edgemake's bundled text"
            point = replace(point, scored_text=f"{metrics['scored_tokens']} tokens of {text}")
        if not plan.own_task.graded:
            return point
        answers = read_answers(outputs[plan.own_task.graded].files)
        lost = [each for each in answers if each.float_right and not each.right]
        return replace(
            point,
            metrics={**point.metrics, "lost_examples": len(lost)},
            answered_on=f"{len(answers)} of {names['examples']}, by {metrics['match']} match, "
            f"on {metrics['answered_on']}",
            answers=answers[:_SAMPLES],
            lost=tuple(lost[:_MOST_LOST]),
            prompt=answers[0].prompt,
            sample=answers[0].answer,
        )

    def time(self, count: int) -> None:
        """Every point has its first run before any has its second, so a slow spell is shared."""
        tasks: dict[int, list[Step]] = {}
        for run in range(count):
            for number, plan in self.plans.items():
                if plan.steps.runs_here:
                    tasks.setdefault(number, []).append(timing.timing_step(plan, run))
                    self._graph.add(number, tasks[number][-1:])
                else:
                    self.points[number] = replace(self.points[number], timed_on=_NOT_RUN)
        self._graph.run()
        runs = {
            number: [outputs[task].result for task in own]
            for number, own in tasks.items()
            if (outputs := self._outputs(number, own))
        }
        kinds = {number: timing.kernels(self.plans[number]) for number in runs}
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
        tasks: dict[int, Step] = {}
        for number in numbers:
            if len(tasks) < count and (task := _sensitivity_step(self.plans[number])):
                tasks[number] = task
                self._graph.add(number, [task])
        self._graph.run()
        for number, task in tasks.items():
            point, outcome = self.points[number], self._graph.outcomes([task])[task]
            if isinstance(outcome, Output):
                self.points[number] = replace(point, sensitivity=dict(outcome.result["parts"]))
            else:  # the artifact is sound, so the point stands
                said = (replace(each, severity="warning") for each in outcome.error.problems)
                self.points[number] = replace(point, problems=(*point.problems, *said))
