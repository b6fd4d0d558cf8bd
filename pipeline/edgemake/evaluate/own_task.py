"""Plans the measuring of a model on the user's own task: their examples, and lm-eval's tasks.

Each task here is modelled on one that scores a text, which says how to run the model and its
float model. Importing this imports no torch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemake.engine.step import Input, Output, Stage, Step
from edgemake.errors import Problem
from edgemake.evaluate.examples import PromptParams
from edgemake.evaluate.grading import Grading
from edgemake.evaluate.own_task_checks import EvalInputs
from edgemake.evaluate.scoring_params import Answering, Harness, Scoring
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.kept_ids import read_kept
from edgemake.linker.target import Uncut
from edgemake.recipe.schema.evaluation import Eval

_CODECS = ("tokenizers", "sentencepiece", "tiktoken", "jinja2")
_FLOAT = ("torch", "numpy")
_ENCODE = Stage("examples", "edgemake.evaluate.examples:encode", _CODECS, light=True)
_GRADE = Stage("grade", "edgemake.evaluate.grading:grade", (*_CODECS, "numpy", "regex"), light=True)
_ANSWER, _HARNESS = "edgemake.evaluate.answering:", "edgemake.evaluate.harness_tasks:run"


@dataclass(frozen=True)
class ExampleSteps:
    """The last stage of each measure that was asked for."""

    graded: Step | None = None
    tasks: Step | None = None
    float_tasks: Step | None = None

    def __iter__(self) -> Iterator[Step]:
        return filter(None, (self.graded, self.tasks, self.float_tasks))

    def metrics(self, outputs: Mapping[Step, Any]) -> dict[str, Any]:
        """What they add to metrics.json."""
        found = dict(outputs[self.graded].result) if self.graded else {}
        for prefix, task in (("", self.tasks), ("float_", self.float_tasks)):
            if task:
                found |= _flat(outputs[task], prefix)
        return found


def _flat(output: Output, prefix: str) -> dict[str, Any]:
    def name(task: str, metric: str) -> str:
        return f"{task}.{metric.replace(' (', '.').replace(')', '').replace(' ', '_')}"

    figures = {
        prefix + name(task, metric): value
        for task, row in output.result["tasks"].items()
        for metric, value in row.items()
        if not (prefix and metric == "examples")
    }
    lower = [name(*each) for each in output.result["lower_is_better"]]
    method = {"lower_is_better": lower, "tasks_on": output.result["tasks_on"]}
    return figures if prefix else figures | method


def warnings_of(metrics: Mapping[str, Any]) -> list[Problem]:
    """What a user should know of how these figures came about."""
    found = [Problem(text, severity="warning") for text in metrics.get("warnings", ())]
    if cut := metrics.get("cut_answers"):
        message = f"{cut} of {metrics['examples']} answers had not ended when cut"
        fix = "check the model's eos ids; for longer answers, raise eval.max_new_tokens"
        found.append(Problem(message, fix, severity="note"))
    return found


def plan_own_task(
    like: Step,
    settings: Eval,
    wanted: EvalInputs,
    context_length: int,
    eos_ids: tuple[int, ...],
    unicode_form: str | None = None,
    uncut: Uncut | None = None,
) -> ExampleSteps:
    """`like` would score the shipped file on a text. The float model's tasks serve every build."""
    scoring: Scoring = like.params
    cut, weights = like.inputs["tokens"], like.inputs.get("weights")
    assert isinstance(cut, Step)
    codec = {"tokenizer": cut.inputs["tokenizer"]}
    subject = {name: each for name, each in like.inputs.items() if name in ("model", "tensors")}
    trained = scoring.model and scoring.model.as_trained
    exact = Scoring(trained.spec.vocab_size if trained else scoring.vocab_size, trained)

    def of_file(name: str, run: str, extra: tuple[str, ...], params: Any, **inputs: Input) -> Step:
        stage = Stage(name, run, like.stage.libraries + extra)
        return Step(stage, params, subject | inputs, like.label, like.memory)

    def of_float(name: str, run: str, extra: tuple[str, ...], params: Any, **inputs: Input) -> Step:
        assert weights is not None
        stage = Stage(f"{name}-float", run, _FLOAT + extra)
        return Step(stage, params, {"tensors": weights} | inputs, memory=like.memory)

    planned = ExampleSteps()
    if examples := wanted.examples:
        file = {"examples": {"examples.jsonl": examples}}
        encoding = replace(PromptParams.of(settings, context_length), unicode_form=unicode_form)
        asked: dict[str, Input] = {"examples": Step(_ENCODE, encoding, codec | file)}
        if weights:
            run = f"{_ANSWER}float_answers"
            asked["float"] = of_float("answers", run, (), Answering(exact, eos_ids, 0), **asked)
        params = Answering(scoring, eos_ids, context_length)
        compared = {"weights": weights} if weights else {}
        answers = of_file("answers", f"{_ANSWER}answers", (), params, **asked, **compared)
        inputs = codec | asked | {"answers": answers}
        inputs |= {"uncut": uncut.tokenizer, "kept": {KEPT_IDS: uncut.kept}} if uncut else {}
        planned = ExampleSteps(Step(_GRADE, Grading(settings.match, eos_ids), inputs, like.label))
    if suite := wanted.suite:
        extra, reads = (*_CODECS, "lm-eval", "datasets"), codec | {"tasks": suite.files}
        ids = cut.params.bos_id, eos_ids
        asking = Harness(scoring, suite.wanted, suite.folder, settings.limit, context_length, *ids)
        planned = replace(planned, tasks=of_file("tasks", _HARNESS, extra, asking, **reads))
        if weights:
            asking = replace(asking, scoring=exact)
            if uncut:  # nothing is compared token by token, so it has its own tokenizer
                old = read_kept(uncut.kept.path).ids
                bos_id = None if asking.bos_id is None else old[asking.bos_id]
                asking = replace(asking, bos_id=bos_id, eos_ids=tuple(old[e] for e in eos_ids))
                reads |= {"tokenizer": uncut.tokenizer, "tensors": uncut.weights}
            task = of_float("tasks", _HARNESS, extra, asking, **reads)
            planned = replace(planned, float_tasks=task)
    return planned
