"""`eval`: the quality and speed of a model file, ours or another tool's."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgemake.build.checking import Model
from edgemake.commands import provenance
from edgemake.commands.tasks import TaskEvaluated, evaluate_task, find_task_artifact
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Input, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.evaluate import steps as planning
from edgemake.evaluate.examples import read_examples
from edgemake.evaluate.gates import size_mb
from edgemake.evaluate.grading import MATCHES, Answer, read_answers
from edgemake.evaluate.own_task import cut_short, plan_own_task
from edgemake.evaluate.own_task_checks import Wanted
from edgemake.evaluate.scoring_params import FloatModel, Scoring
from edgemake.evaluate.speed import Speed
from edgemake.evaluate.subject import Subject, find_subject, tokenizer_files
from edgemake.evaluate.task_files import find_suite
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, is_quantized
from edgemake.recipe.schema.evaluation import Eval
from edgemake.runtime.open import why_unrunnable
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
class Evaluated:
    """`tasks` has lm-eval's figures by task and metric. `text` is None for the bundled one."""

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


def _check_arguments(settings: Eval) -> None:
    least = {
        "--tokens": (settings.tokens, 2),
        "--window": (settings.window, 2),
        "--limit": (settings.limit, 1),
        "--max-new-tokens": (settings.max_new_tokens, 1),
    }
    problems = [
        Problem(f"{name} is {value}", f"give {lowest} or more")
        for name, (value, lowest) in least.items()
        if value is not None and value < lowest
    ]
    if settings.match not in MATCHES:
        problems.append(Problem(f"--match is {settings.match}", f"give {', '.join(MATCHES)}"))
    asking = settings.match, settings.template, settings.max_new_tokens
    if not settings.examples and asking != (Eval.match, Eval.template, None):
        message = "--match, --no-template and --max-new-tokens are for examples, and none are named"
        problems.append(Problem(message, "name them with --examples"))
    if settings.limit is not None and not settings.tasks:
        fix = "name tasks with --tasks; to score less of a text, use --tokens"
        problems.append(Problem("--limit counts the examples of a task, and none is named", fix))
    if problems:
        raise InputError(*problems)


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


def _float_model(
    subject: Subject, reference: str | Path | None, store: Store, problems: list[Problem]
) -> Model | None:
    if reference:
        model: Model | str = provenance.named_model(reference, subject, store)
    else:
        model = provenance.own_model(subject, store)
    if isinstance(model, str):
        message = f"KL and agreement are not measured: {model}"
        problems.append(Problem(message, "name the checkpoint with --reference", severity="note"))
        return None
    if (size := model.checkpoint.spec.vocab_size) != subject.vocab_size:
        message = f"the reference has {size} tokens, and {subject.path.name} {subject.vocab_size}"
        raise InputError(Problem(message, "give the checkpoint that the file was made from"))
    return model


def _tokenizer(
    subject: Subject, given: str | Path | None, model: Model | None, store: Store
) -> tuple[Step, int | None]:
    """The one named, else the artifact's, the reference's, or one beside the file; and its bos."""
    paths = tokenizer_files(Path(given) if given else subject.path.parent)
    if not given and model and model.checkpoint.tokenizer and not (subject.manifest and paths):
        paths = {name: file.path for name, file in model.fetched.files.items()}
    if (found := read_tokenizer(paths)) is None:
        message = f"{given or subject.path.name} comes with no tokenizer"
        raise InputError(Problem(message, "name a tokenizer.json or tokenizer.model: --tokenizer"))
    # Other exporters often leave their default bos id in the file.
    bos_id = subject.bos_id if subject.manifest or found.bos_id is None else found.bos_id
    return ship_step(found, {name: store.file(paths[name]) for name in found.files}), bos_id


def _stand_in(
    subject: Subject, reason: str, model: Model | None, engine: Engine
) -> tuple[Mapping[str, File], tuple[str, ...]]:
    """For a file that cannot run here: its weights, and the layers with int8 activations."""
    if subject.manifest is None:
        fix = "measure it on a machine whose runtime has that backend"
        raise InputError(Problem(f"{subject.path.name} cannot run here: {reason}", fix))
    if model is None:
        message = f"{reason}, and scoring the weights instead needs the artifact's checkpoint"
        raise InputError(Problem(message, "name the checkpoint with --reference"))
    tensors = provenance.quantized_weights(subject, model, engine)
    file = tensors.get(FILE_NAME)
    layout = QuantizedFile(file.path).layout if file and is_quantized(file.path) else {}
    return tensors, planning.int8_layers(subject.manifest["recipe"]["quant"]["scheme"], layout)


def _method(subject: Subject, count: int, window: int) -> str:
    whole = ", the whole context" * (window == subject.context_length)
    rule = "each position but a window's last predicts the next token"
    if subject.predicts_only_after:
        rule = "only a window's last token is predicted, as this program gives no earlier logits"
    return f"the first {count} tokens, in independent windows of {window}{whole}; {rule}"


def evaluate(
    artifact: str | Path,
    *,
    text: str | Path | None = None,
    tokens: int = Eval.tokens,
    window: int = Eval.window,
    tokenizer: str | Path | None = None,
    reference: str | Path | None = None,
    speed: bool = True,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    examples: str | Path | None = None,
    match: Any = Eval.match,
    template: bool = Eval.template,
    max_new_tokens: int | None = None,
    engine: Engine | None = None,
) -> Evaluated | TaskEvaluated:
    """Score the first `tokens` of `text` in independent windows, and time the file.

    `artifact` is an artifact's folder or name, or any language model's .pte or .bin. `reference`
    is the float checkpoint, by default the one that the manifest names. `tasks` are lm-eval's, by
    name, file or folder, each cut to `limit` examples. The file answers each of the `examples`, a
    JSONL file, with the three settings after it as in a recipe's `eval`. All but speed is cached.
    Pass an `engine` to keep its workers warm over several calls.

    A model of another task gives `TaskEvaluated`. Its `examples` have pairs, clips or pictures.
    """
    settings = Eval(
        tokens=tokens,
        window=window,
        examples=None if examples is None else str(examples),
        match=match,
        template=template,
        max_new_tokens=max_new_tokens,
        tasks=tuple(map(str, tasks)),
        limit=limit,
    )
    _check_arguments(settings)
    if found := find_task_artifact(artifact):
        found.refuse_options(
            text=text is not None,
            tokens=tokens != Eval.tokens,
            window=window != Eval.window,
            tokenizer=tokenizer is not None,
            tasks=bool(tasks),
            match=match != Eval.match,
            no_template=not template,
            max_new_tokens=max_new_tokens is not None,
        )
        settings = replace(settings, text=None if text is None else str(text))
        return evaluate_task(found, settings, reference, speed, engine)
    problems = list[Problem]()
    subject = find_subject(artifact)
    if text:
        check_text(Path(text))
    if examples is not None:
        read_examples(Path(examples), match)
    store = engine.store if engine else Store()
    asked = None if examples is None else store.file(Path(examples))
    wanted = Wanted(asked, find_suite(settings.tasks, Path.cwd(), store) if tasks else None)
    files = {name: store.file(path) for name, path in subject.files.items()}
    subject = _unchanged(subject, files, problems)
    model = _float_model(subject, reference, store, problems)
    codec, bos_id = _tokenizer(subject, tokenizer, model, store)
    source = store.file(Path(text)) if text else None
    longest = subject.context_length
    if after := subject.predicts_only_after:
        longest, settings = after + 1, replace(settings, window=after + 1)
    cut = planning.cut_step(codec, source, settings, longest, bos_id)
    exact = FloatModel.at(model.checkpoint.spec, subject.context_length) if model else None
    params = Scoring(subject.vocab_size, exact, constants=subject.constants, last_only=bool(after))
    with nullcontext(engine) if engine else Engine(store) as running:
        kind, scored = "model", dict(files)
        if reason := why_unrunnable(subject.backends):
            tensors, rounded = _stand_in(subject, reason, model, running)
            kind, scored, params = "tensors", {**tensors}, replace(params, int8_activations=rounded)
        weights: Input | None = provenance.weights_of(model) if model else None
        score = planning.scoring_step(params, {kind: scored}, cut, weights)
        timing = planning.fresh_speed_step(files, codec, subject.constants) if speed else None
        form = ((subject.manifest or {}).get("prompt") or {}).get("unicode_form")
        own = plan_own_task(score, settings, wanted, subject.context_length, subject.eos_ids, form)
        outputs = running.run([*own, score, *filter(None, [timing])])
    done = {task: output for task, output in outputs.items() if isinstance(output, Output)}
    results = {task: output.result for task, output in done.items()}
    quality = Quality(**results[score], **(results[own.graded] if own.graded else {}))
    count = results[cut]["tokens"]
    if count < tokens:
        message = f"the text has {count} tokens, fewer than the {tokens} asked for"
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
        (*problems, *cut_short(vars(quality))),
        results[own.float_tasks]["tasks"] if own.float_tasks else {},
        None if examples is None else Path(examples),
        read_answers(done[own.graded].files) if own.graded else (),
    )
