"""The quality and speed of a language model's file, ours or another tool's."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgemake.devices.address import Facts
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Input, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import Problem, refuse
from edgemake.evaluate import steps as planning
from edgemake.evaluate.examples import read_examples
from edgemake.evaluate.gates import size_mb
from edgemake.evaluate.grading import Answer, read_answers
from edgemake.evaluate.metrics import Metric, figure_rows
from edgemake.evaluate.own_task import EvalInputs, plan_own_task, warnings_of
from edgemake.evaluate.scoring_params import FloatModel, Scoring
from edgemake.evaluate.speed import Speed
from edgemake.evaluate.subject import Subject, find_subject, tokenizer_files
from edgemake.evaluate.task_files import find_suite
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.kept_ids import read_kept
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, is_quantized
from edgemake.graph.layout import Int8Inputs
from edgemake.quant.schemes import int8_inputs
from edgemake.routes.family.model import FamilyModel
from edgemake.routes.family.vocabulary import uncovered
from edgemake.runtime.open import why_unrunnable
from edgemake.tasks.common.artifact import Artifact, EvalRequest, Report
from edgemake.tasks.common.device_speed import DeviceTiming, device_speed_step
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.load import ship_step
from edgemake.tokenizer.text import check_text


@dataclass(frozen=True)
class Quality:
    """Each `_error` is a standard error. Those from `kl` on need the float model or examples."""

    scored_on: str
    scored_tokens: int
    window: int
    perplexity: float
    perplexity_error: float
    kl: float | None = None
    kl_error: float | None = None
    top1: float | None = None
    top1_error: float | None = None
    float_perplexity: float | None = None
    float_perplexity_error: float | None = None
    dropped_mass: float | None = None
    dropped_mass_error: float | None = None
    exact_match: float | None = None
    exact_match_error: float | None = None
    float_exact_match: float | None = None
    float_exact_match_error: float | None = None
    agreement: float | None = None
    agreement_error: float | None = None
    answer_kl: float | None = None
    answer_kl_error: float | None = None
    examples: int | None = None
    cut_answers: int | None = None
    match: str | None = None
    answered_on: str | None = None


@dataclass(frozen=True)
class Evaluated(Report):
    """The result of `evaluate` for a model that writes text.

    `tasks` has lm-eval's figures, by task and metric. `text` is None if the bundled text was used.
    """

    model: Path
    signature: str
    size_mb: float
    text: Path | None
    method: str
    quality: Quality
    speed: Speed | None
    tasks: Mapping[str, Mapping[str, Any]]
    problems: tuple[Problem, ...]
    float_tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    examples: Path | None = None
    answers: tuple[Answer, ...] = ()
    device: Facts | None = None

    @property
    def kind(self) -> str:
        return self.signature

    def rows(self) -> Iterator[tuple[str, str]]:
        quality, speed = self.quality, self.speed
        yield from figure_rows({"size_mb": self.size_mb, **vars(quality), **vars(speed or quality)})
        for task, figures in self.tasks.items():
            exact = {f"float_{k}": v for k, v in self.float_tasks.get(task, {}).items()}
            for name, value in figures.items():
                if not name.endswith("_error"):
                    text = Metric(name, name, 3).beside_float({**figures, **exact})
                    yield f"{task} {name}", str(value) if name == "examples" else text
        if self.examples:
            yield "examples", f"{self.examples}: {quality.examples}, by {quality.match} match"
        yield "text", f"{self.text or 'the bundled one'}: {self.method}"
        yield "scored on", quality.scored_on
        yield from speed.rows() if speed else ()


def _unchanged(subject: Subject, files: Mapping[str, File], problems: list[Problem]) -> Subject:
    """A manifest speaks only for the bytes that it was written with."""
    listed = subject.manifest["outputs"] if subject.manifest else {}
    named = {file.path.name: file for file in files.values()}
    if all(listed[name]["sha256"] == f.digest for name, f in named.items() if name in listed):
        return subject
    message = f"{subject.path.name} is not the file that its manifest describes"
    detail = "It is measured as a file that stands alone."
    problems.append(Problem(message, "build or fetch it again", detail, severity="warning"))
    return replace(subject, manifest=None)


def _kept(subject: Subject, store: Store) -> File | None:
    """The list of its source's tokens, beside a file whose vocabulary was cut."""
    path = subject.path.with_name(KEPT_IDS)
    fits = path.is_file() and len(read_kept(path).ids) == subject.vocab_size
    return store.file(path) if fits else None


def _float_model(
    subject: Subject, request: EvalRequest, kept: File | None, problems: list[Problem]
) -> FamilyModel | None:
    model = request.float_model(Artifact(subject.path, subject.manifest))
    if isinstance(model, str):
        message = f"KL and agreement are not measured: {model}"
        problems.append(Problem(message, "name the checkpoint with --reference", severity="note"))
        return None
    if not (isinstance(model, FamilyModel) and model.checkpoint.spec.continues_text):
        raise refuse("the reference is not a text model", "give the file's own checkpoint")
    own = read_kept(kept.path).source_size if kept else subject.vocab_size
    if (size := model.checkpoint.spec.vocab_size) != own:
        message = f"the reference has {size} tokens, and {subject.path.name} {own}"
        raise refuse(message, "give the checkpoint that the file was made from")
    return model


def _tokenizer(
    subject: Subject, given: str | Path | None, model: FamilyModel | None, store: Store
) -> tuple[Step, int | None]:
    """The one named, else the artifact's, the reference's, or one beside the file; and its bos."""
    paths = tokenizer_files(Path(given) if given else subject.path.parent)
    if not given and model and model.checkpoint.tokenizer and not (subject.manifest and paths):
        paths = {name: file.path for name, file in model.fetched.files.items()}
    if (found := read_tokenizer(paths)) is None:
        message = f"{given or subject.path.name} comes with no tokenizer"
        raise refuse(message, "name a tokenizer.json or tokenizer.model: --tokenizer")
    # Other exporters often leave their default bos id in the file.
    bos_id = subject.bos_id if subject.manifest or found.bos_id is None else found.bos_id
    return ship_step(found, {name: store.file(paths[name]) for name in found.files}), bos_id


def _stand_in(
    subject: Subject, reason: str, model: FamilyModel | None, request: EvalRequest
) -> tuple[Mapping[str, File], Int8Inputs]:
    """For a file that cannot run here: its weights, and the layers with int8 activations."""
    if subject.manifest is None:
        fix = "measure it on a machine whose runtime has that backend"
        raise refuse(f"{subject.path.name} cannot run here: {reason}", fix)
    if model is None:
        message = f"{reason}, and scoring the weights instead needs the artifact's checkpoint"
        raise refuse(message, "name the checkpoint with --reference")
    tensors = request.quantized_weights(Artifact(subject.path, subject.manifest), model)
    file = tensors.get(FILE_NAME)
    layout = QuantizedFile(file.path).layout if file and is_quantized(file.path) else {}
    return tensors, int8_inputs(subject.manifest["recipe"]["quant"]["scheme"], layout)


def _method(subject: Subject, count: int, window: int) -> str:
    whole = ", the whole context" * (window == subject.context_length)
    rule = "each position but a window's last predicts the next token"
    if subject.predicts_only_after:
        rule = "only a window's last token is predicted, as this program gives no earlier logits"
    return f"the first {count} tokens, in independent windows of {window}{whole}; {rule}"


def evaluate_text(found: Artifact, request: EvalRequest, engine: Engine) -> Evaluated:
    settings, store, problems = request.settings, engine.store, list[Problem]()
    text, examples, subject = settings.text, settings.examples, find_subject(found.path)
    if text:
        check_text(Path(text))
    if examples is not None:
        read_examples(Path(examples), settings.match)
    asked = None if examples is None else store.file(Path(examples))
    wanted = EvalInputs(
        asked, find_suite(settings.tasks, Path.cwd(), store) if settings.tasks else None
    )
    files = {name: store.file(path) for name, path in subject.files.items()}
    subject = _unchanged(subject, files, problems)
    model = _float_model(subject, request, kept := _kept(subject, store), problems)
    uncut = model.uncut(subject.context_length, kept) if model and kept else None
    problems += uncovered(model, kept, asked) if model and kept and asked else ()
    codec, bos_id = _tokenizer(subject, request.tokenizer, None if kept else model, store)
    source = store.file(Path(text)) if text else None
    longest = subject.context_length
    if after := subject.predicts_only_after:
        longest, settings = after + 1, replace(settings, window=after + 1)
    cut = planning.cut_step(codec, source, settings, longest, bos_id)
    exact = FloatModel.at(model.checkpoint.spec, subject.context_length) if model else None
    params = Scoring(subject.vocab_size, exact, constants=subject.constants, last_only=bool(after))
    kind, scored = "model", dict(files)
    if reason := why_unrunnable(subject.backends):
        tensors, rounded = _stand_in(subject, reason, model, request)
        kind, scored, params = "tensors", {**tensors}, replace(params, int8_activations=rounded)
    weights: Input | None = uncut.reordered if uncut else model.weights if model else None
    score = planning.scoring_step(params, {kind: scored}, cut, weights)
    timing = planning.fresh_speed_step(files, codec, subject.constants) if request.speed else None
    if device := request.device:
        timing = device_speed_step(
            DeviceTiming(device, None, time.time_ns()), files, {"tokenizer": codec}
        )
    form = ((subject.manifest or {}).get("prompt") or {}).get("unicode_form")
    own = plan_own_task(
        score, settings, wanted, subject.context_length, subject.eos_ids, form, uncut
    )
    outputs = engine.run([*own, score, *filter(None, [timing])])
    done = {task: output for task, output in outputs.items() if isinstance(output, Output)}
    results = {task: output.result for task, output in done.items()}
    quality = Quality(**results[score], **(results[own.graded] if own.graded else {}))
    count = results[cut]["tokens"]
    if count < settings.tokens:
        message = f"the text has {count} tokens, fewer than the {settings.tokens} asked for"
        problems.append(Problem(message, severity="note"))
    return Evaluated(
        subject.path,
        subject.form,
        size_mb(subject.path),
        Path(text) if text else None,
        _method(subject, count, quality.window),
        quality,
        Speed(**done[timing].result) if timing else None,
        results[own.tasks]["tasks"] if own.tasks else {},
        (*problems, *warnings_of(vars(quality))),
        results[own.float_tasks]["tasks"] if own.float_tasks else {},
        None if examples is None else Path(examples),
        read_answers(done[own.graded].files) if own.graded else (),
        device.facts if device else None,
    )
