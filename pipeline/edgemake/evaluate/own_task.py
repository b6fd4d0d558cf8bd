"""Checks and plans the measuring of a model on the user's examples, and on lm-eval's tasks.

Each step here is modelled on one that scores a text, which says how to run the model and its
float model. Importing this imports no torch.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgemake.engine.step import File, Input, Output, Stage, Step
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, placed, refuse
from edgemake.evaluate.examples import Example, PromptParams, encode_example, read_examples
from edgemake.evaluate.gates import check_limits
from edgemake.evaluate.grading import Grading
from edgemake.evaluate.scoring_params import Answering, Harness, Scoring
from edgemake.evaluate.task_files import Suite, find_suite
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.faults import collect
from edgemake.formats.kept_ids import read_kept
from edgemake.linker.target import Uncut
from edgemake.recipe.schema import Recipe
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tokenizer.load import Tokenizer, load_tokenizer
from edgemake.tokenizer.text import read_start

_OF_EXAMPLES = ("match", "template", "max_new_tokens")
_TELLING = 20  # characters. A shorter question is in any text, so it counts only as a whole line.
_CHARACTERS_A_TOKEN = 8  # at most, on average
_CODECS = ("tokenizers", "sentencepiece", "tiktoken", "jinja2")
_FLOAT = ("torch", "numpy")
_ENCODE = Stage("examples", "edgemake.evaluate.examples:encode", _CODECS, light=True)
_GRADE = Stage("grade", "edgemake.evaluate.grading:grade", (*_CODECS, "numpy", "regex"), light=True)
_ANSWER, _HARNESS = "edgemake.evaluate.answering:", "edgemake.evaluate.harness_tasks:run"


@dataclass(frozen=True)
class EvalInputs:
    examples: File | None = None
    suite: Suite | None = None
    media: Mapping[str, File] = field(default_factory=dict)  # that the examples name, in order
    listed: tuple[Example, ...] = ()  # the examples, where `check` has read them for the stages

    @property
    def files(self) -> dict[str, File]:
        """By their names among a manifest's inputs."""
        read = self.suite.files if self.suite else {}
        named = {f"eval.tasks/{name}": file for name, file in read.items()}
        named |= {f"eval.examples/{at}": file for at, file in enumerate(self.media.values())}
        return named | ({"eval.examples": self.examples} if self.examples else {})


def _check_examples(recipe: Recipe, examples: list[Example], tokenizer: Tokenizer) -> list[Problem]:
    """Asks the template and the context about the longest."""
    settings, calibration = recipe.eval, recipe.quant.calibration
    path = Path(settings.examples or "")
    asking = PromptParams.of(settings, recipe.export.context_length)
    for plain in (True, False):
        if alike := [each for each in examples if each.plain == plain]:
            longest = max(alike, key=lambda each: len(str(each.turns)) + len(each.wanted))
            encode_example(path, longest, tokenizer, asking)
    with suppress(InputError):  # calibration's own check names a bad text
        if calibration.text:
            return _foresee_overlap(examples, Path(calibration.text), calibration.tokens)
    return []


def check_own_task(
    recipe: Recipe, root: Path, tokenizer: Mapping[str, Path] | None, store: Store
) -> tuple[EvalInputs, list[Problem]]:
    """What the recipe asks to be measured on, and all that would stop that."""
    settings, problems = recipe.eval, check_limits(recipe.gates, recipe.eval)
    examples, suite, listed = None, None, []
    for key, needed in (*dict.fromkeys(_OF_EXAMPLES, "examples").items(), ("limit", "tasks")):
        if getattr(settings, key) != getattr(Eval, key) and not getattr(settings, needed):
            message = f"eval.{key} has no effect, as eval.{needed} is not set"
            problems.append(Problem(message, "set that key, or remove this one", key=f"eval.{key}"))
    for key in filter(lambda key: getattr(settings, key), ("examples", "tasks")):
        with collect(problems), placed(key=f"eval.{key}"):
            if tokenizer is None:
                message = f"eval.{key} needs a tokenizer, and the checkpoint has none"
                raise refuse(message, "set source.tokenizer")
            if key == "tasks":
                suite = find_suite(settings.tasks, root, store)
            else:
                listed = read_examples(Path(settings.examples or ""), settings.match)
                problems += _check_examples(recipe, listed, load_tokenizer(tokenizer))
                examples = store.file(Path(settings.examples or ""))
    return EvalInputs(examples, suite, listed=tuple(listed)), problems


def _foresee_overlap(examples: list[Example], text: Path, tokens: int) -> list[Problem]:
    """A warning, if the part of a calibration text that is used holds some of the questions."""
    start = read_start(text, tokens * _CHARACTERS_A_TOKEN)
    words, lines = " ".join(start.split()), {" ".join(line.split()) for line in start.splitlines()}
    seen = [
        example.line
        for example in examples
        if (question := " ".join(example.question.split()))
        and question in (words if len(question) >= _TELLING else lines)
    ]
    if not seen:
        return []
    message = f"the calibration text holds {len(seen)} of the {len(examples)} examples"
    detail = f"The first is on line {seen[0]} of eval.examples. They will score too well."
    fix = "calibrate on other data, such as the training set"
    return [Problem(message, fix, detail, "quant.calibration.text", severity="warning")]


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
        message = f"{cut} of {metrics['examples']} answers were cut off before they ended"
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
