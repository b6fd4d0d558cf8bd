"""The steps that verify, score and time a model by making its task's calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from edgemake.engine.step import File, Input, Stage, Step
from edgemake.evaluate.examples import Example
from edgemake.evaluate.gates import limits
from edgemake.evaluate.own_task import EvalInputs, ExampleSteps
from edgemake.evaluate.steps import default_text, speed_step
from edgemake.recipe.schema.evaluation import Eval
from edgemake.routes.protocol import Checked, Opener, Program, Reference
from edgemake.tasks.common.model import Setup
from edgemake.tokenizer.text import is_jsonl
from edgemake.verify.app_runtime import with_app_checks
from edgemake.verify.judge_steps import JUDGE
from edgemake.verify.on_device import device_check
from edgemake.verify.steps import ids_check

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

_HERE = "edgemake.tasks.common"
_READERS = ("numpy", "tokenizers", "jinja2")
_RUNTIME = ("executorch", "torch", *_READERS)
_RECORD = Stage("reference", f"{_HERE}.verify:record", ("torch", *_READERS), wide=True)
_VERIFY = Stage("verify", f"{_HERE}.verify:verify", (*_RUNTIME, "pytorch-tokenizers"))
_FLOAT = replace(_RECORD, name="eval-float", run=f"{_HERE}.measure:float_attempts")
_SCORE = Stage("eval", f"{_HERE}.measure:score", _RUNTIME)
_SPEED = Stage("speed", f"{_HERE}.measure:speed", _RUNTIME, exclusive=True)
_JUDGE = f"{_HERE}.judging:judge"
_PROBE = Eval(tokens=256, max_new_tokens=8)
_LIBRARIES = 700 << 20  # what torch and the runtime take


@dataclass(frozen=True)
class TaskSteps:
    """A task's share of a build. `sensitivity` is run only by a sweep.

    The files of `answers` have the graded answers to the user's examples. `probe` states the loss
    of a verified build that has no `evaluation`. The result of `expected` has expected.json.
    """

    verify: Step
    evaluation: Step | None = None
    answers: Step | None = None
    own_task: ExampleSteps = ExampleSteps()
    sensitivity: Step | None = None
    probe: Step | None = None
    expected: Step | None = None


@dataclass(frozen=True)
class RecordParams:
    setup: Setup
    exact: Opener
    rounded: Opener | None
    system: str | None = None  # that the gated examples share


@dataclass(frozen=True)
class VerifyParams:
    setup: Setup
    constants: Mapping[str, Any]
    precision: float
    reference_title: str
    precision_fix: str | None = None


@dataclass(frozen=True)
class ScoreParams:
    """The examples' `media` are numbers: the names of their files in the input "media"."""

    setup: Setup
    examples: tuple[Example, ...]
    exact: Opener | None = None  # opens the input "weights", to be called in place of a file
    is_probe: bool = False


def setup_of(task: "Task", checked: Checked) -> Setup:
    """Equal to the one that the artifact's manifest will give."""
    settings, context = json.loads(json.dumps(checked.settings)), checked.composed.recipe.export
    ids = checked.bos_id, checked.eos_ids
    return Setup(task, settings, context.context_length, *ids, dict(checked.prompts))


def own_inputs(
    task: "Task", tokenizer: Input | None, samples: Mapping[str, File]
) -> dict[str, Input]:
    """What a `LoadedModel` reads. Stages find bundled examples in the package; as an input, those
    enter their keys."""
    paths = sorted(task.BUNDLED.parent.iterdir()) if task.BUNDLED else []
    data = {path: path.read_bytes() for path in paths}
    bundled = {p.name: File(p, sha256(b).hexdigest(), len(b)) for p, b in data.items()}
    found = {"tokenizer": tokenizer, "bundled": bundled, "samples": samples}
    return {name: each for name, each in found.items() if each}


def _size(model: Input) -> int:
    return model.disk if isinstance(model, Step) else sum(file.size for file in model.values())


def _record_step(setup: Setup, checked: Checked, program: Program) -> Step:
    own = own_inputs(setup.task, program.tokenizer, checked.model.samples)
    reference, gated = program.reference, setup.task.gated(checked)
    params = RecordParams(
        setup, reference.exact, reference.rounded, gated.system if gated else None
    )
    return Step(_RECORD, params, own | {"weights": reference.files}, memory=reference.memory)


def _verify_step(setup: Setup, checked: Checked, program: Program, calls: Step) -> Step:
    own = own_inputs(setup.task, program.tokenizer, checked.model.samples)
    reference = program.reference
    precision = max(setup.task.PRECISION, program.precision)
    params = VerifyParams(
        setup, program.constants, precision, reference.title, program.precision_fix
    )
    inputs = own | {"model": program.link, "reference": calls}
    verify = Step(_VERIFY, params, inputs, memory=_LIBRARIES + 4 * program.link.disk)
    there = device_check(verify, checked.composed, f"{_HERE}.verify:on_device")
    if program.unrun:
        return replace(program.unrun, inputs={**program.unrun.inputs, **there})
    elsewhere = {
        name: replace(
            step, stage=replace(step.stage, run=f"{_HERE}.verify:on_other_build"), inputs=inputs
        )
        for name, step in with_app_checks(verify, checked.composed.recipe).inputs.items()
        if name not in inputs and isinstance(step, Step)
    }
    return replace(verify, inputs=inputs | elsewhere | there)


def with_checks(task: "Task", verify: Step, checked: Checked, program: Program) -> Step:
    """`verify`, which now waits for the weights and the tokenizer to be held to their source."""
    encodes = task.RUNNER_ENCODES and checked.file_name.endswith(".pte")
    of_ids = ids_check(program.tokenizer) if program.tokenizer and encodes else {}
    return replace(verify, inputs={**program.checks, **of_ids, **verify.inputs})


def score_step(
    setup: Setup,
    model: Input | Reference,
    own: Mapping[str, Input],
    settings: Eval,
    text: File | None,
    wanted: EvalInputs,
    exact: Reference | None,
    *,
    is_probe: bool = False,
) -> Step:
    """`own` are the `own_inputs`. Every build of a float model shares that model's attempts.

    A `Reference` is scored in place of a file that this machine cannot run.
    """
    asking = {name: getattr(settings, name) for name in ("match", "max_new_tokens", "tokens")}
    numbers = {name: str(at) for at, name in enumerate(wanted.media)}
    given = (replace(e, media=tuple(numbers[name] for name in e.media)) for e in wanted.listed)
    params, reads = ScoreParams(replace(setup, **asking), tuple(given), None, is_probe), dict(own)
    if "eval.text" in (setup.task.KEYS or ()):
        text = text or default_text()
        reads["text"] = {f"text.{'jsonl' if is_jsonl(text.path) else 'txt'}": text}
    if wanted.media:
        reads["media"] = {numbers[name]: file for name, file in wanted.media.items()}
    uncut = {"tokenizer": exact.tokenizer} if exact and exact.tokenizer else {}
    if isinstance(model, Reference):
        scored, memory = replace(params, exact=model.exact), model.memory
        inputs = {"weights": model.files, **reads}
    else:
        scored, memory, inputs = params, _LIBRARIES + 2 * _size(model), {"model": model, **reads}
    if exact:
        of_float, weights = replace(params, exact=exact.exact), {"weights": exact.files}
        inputs["float"] = Step(_FLOAT, of_float, reads | uncut | weights, memory=exact.memory)
    inputs |= {"uncut": uncut["tokenizer"]} if uncut else {}
    stage = replace(_SCORE, name="loss") if is_probe else _SCORE
    return Step(stage, (scored, tuple(wanted.media)), inputs, memory=memory)


def plan(task: "Task", checked: Checked, program: Program) -> TaskSteps:
    setup, recipe, model = setup_of(task, checked), checked.composed.recipe, checked.model
    calls = _record_step(setup, checked, program)
    verify = with_checks(task, _verify_step(setup, checked, program, calls), checked, program)
    # Another tool's file is its own reference, so only running it tells what to expect.
    expected = None if program.unrun and program.reference.files is program.link else calls
    own = own_inputs(task, program.tokenizer, model.samples)
    exact = model.float_reference(setup.context)
    exact = exact and replace(exact, tokenizer=program.uncut_tokenizer)
    whole = program.uncut_tokenizer or program.tokenizer
    read = whole and whole.inputs.get("tokenizer")
    source = {"tokenizer": whole, "source": read} if whole and read else {}
    if exact and (judge := model.judge(recipe, _JUDGE, (setup, exact.exact), own | source)):
        verify = replace(verify, inputs={JUDGE: judge, **verify.inputs})
    subject = program.reference if program.unrun else program.link
    gated = {each.metric for _, each in limits(recipe.gates)} & {m.name for m in task.METRICS}
    if not (recipe.eval.enabled or recipe.eval.examples or gated):
        has_inputs = task.BUNDLED or model.samples or "eval.text" in (task.KEYS or ())
        if not (exact and has_inputs):
            return TaskSteps(verify, expected=expected)
        probe = score_step(setup, subject, own, _PROBE, None, EvalInputs(), exact, is_probe=True)
        return TaskSteps(verify, probe=probe, expected=expected)
    text = checked.texts.get("eval.text")
    score = score_step(setup, subject, own, recipe.eval, text, checked.wanted, exact)
    return TaskSteps(verify, score, score if recipe.eval.examples else None, expected=expected)


def as_timing(of_text: Step, setup: Setup, own: Mapping[str, Input], run: int = 0) -> Step:
    """In place of the step that would time a language model's file."""
    inputs = {"model": of_text.inputs["model"], **own}
    return replace(of_text, stage=_SPEED, params=(setup, of_text.params, run), inputs=inputs)


def timing(task: "Task", checked: Checked, program: Program, run: int) -> Step:
    own = own_inputs(task, program.tokenizer, checked.model.samples)
    return as_timing(speed_step(program.link, None), setup_of(task, checked), own, run)
