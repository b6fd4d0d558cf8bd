"""A built model as `run` and `eval` find it, and the evaluation that most tasks share."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgemake.devices.address import Device, Facts
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File
from edgemake.errors import Problem, refuse
from edgemake.evaluate.gates import size_mb
from edgemake.evaluate.grading import Answer, read_answers
from edgemake.evaluate.metrics import figure_rows
from edgemake.evaluate.own_task import EvalInputs, warnings_of
from edgemake.evaluate.speed import Speed
from edgemake.evaluate.steps import fresh_speed_step
from edgemake.formats import manifest
from edgemake.formats.discover import KEPT_IDS
from edgemake.formats.faults import damaged
from edgemake.formats.kept_ids import read_kept
from edgemake.formats.pte.outline import read_outline
from edgemake.recipe.schema.evaluation import Eval
from edgemake.results import Brief
from edgemake.routes.protocol import Model, output_of
from edgemake.runtime.methods import open_methods
from edgemake.runtime.signature import task_of
from edgemake.tasks.common import planning
from edgemake.tasks.common.device_speed import DeviceTiming, device_speed_step
from edgemake.tasks.common.examples import check_examples
from edgemake.tasks.common.model import LoadedModel, Setup
from edgemake.tokenizer.files import is_tokenizer_file
from edgemake.tokenizer.text import check_text

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task


@dataclass(frozen=True)
class Artifact:
    """A model file. One that stands alone has no `manifest`."""

    path: Path
    manifest: Mapping[str, Any] | None

    def described(self, task: "Task") -> tuple[Setup, dict[str, Path]]:
        """What the manifest says of the model, and its files by name."""
        found = self.manifest or {}
        try:
            context, ids = int(found["recipe"]["export"]["context_length"]), found["metadata"]
            prompts = dict((found["prompt"] or {}).get("prompts", {}))
            setup = Setup(task, found["model"], context, ids["bos_id"], (*ids["eos_ids"],), prompts)
        except (KeyError, TypeError, ValueError):
            raise damaged(manifest.FILE_NAME, "it lacks the limit or the settings") from None
        files = {name: self.path.with_name(name) for name in found["outputs"]}
        if missing := [name for name, path in files.items() if not path.is_file()]:
            raise refuse(f"{self.path.parent} has no {missing[0]}", manifest.AGAIN)
        return setup, files

    def load(self, task: "Task") -> LoadedModel:
        setup, files = self.described(task)
        if task_of(read_outline(self.path)) not in (None, task.NAME, task.BUILT_AS):
            raise refuse(f"{self.path} is not the file that its manifest describes", manifest.AGAIN)
        tokenizer = {name: path for name, path in files.items() if is_tokenizer_file(name)}
        return LoadedModel(setup, open_methods(self.path), {"tokenizer": tokenizer})


@dataclass(frozen=True)
class EvalRequest:
    """What `evaluate` was given, and how to find the models that a file came from.

    `float_model` gives a sentence where that model cannot be had.
    """

    settings: Eval
    tokenizer: str | Path | None
    speed: bool
    float_model: Callable[[Artifact], Model | str]
    quantized_weights: Callable[[Artifact, Model], Mapping[str, File]]
    device: Device | None = None  # times the file, in place of this machine


class Report(Brief):
    """What `evaluate` returns."""

    model: Path
    examples: Path | None
    problems: tuple[Problem, ...]
    answers: tuple[Answer, ...]

    @property
    def kind(self) -> str:
        raise NotImplementedError

    def rows(self) -> Iterator[tuple[str, str]]:
        """For a terminal."""
        raise NotImplementedError


@dataclass(frozen=True)
class TaskEvaluated(Report):
    """The result of `evaluate` for a model that does not continue a text.

    `quality` has the task's metrics, as metrics.json does. `text` is None if the bundled text was
    used.
    """

    model: Path
    task: str
    size_mb: float
    text: Path | None
    examples: Path | None
    quality: Mapping[str, Any]
    speed: Speed | None
    problems: tuple[Problem, ...]
    answers: tuple[Answer, ...]
    device: Facts | None = None

    @property
    def kind(self) -> str:
        return self.task

    def rows(self) -> Iterator[tuple[str, str]]:
        found = self.quality
        yield from figure_rows(
            {"size_mb": self.size_mb, **found, **(vars(self.speed) if self.speed else {})}
        )
        if "examples" in found:
            yield "examples", f"{self.examples or 'the bundled ones'}: {found['examples']}"
        if "sentences" in found:
            yield "text", f"{self.text or 'the bundled one'}: {found['sentences']} sentences"
        if found["cut_texts"]:
            yield "cut", f"{found['cut_texts']} texts, at the limit"
        yield "scored on", found["scored_on"]
        yield from self.speed.rows() if self.speed else ()


def evaluate(task: "Task", found: Artifact, request: EvalRequest, engine: Engine) -> TaskEvaluated:
    (setup, paths), settings, store = found.described(task), request.settings, engine.store
    files = {name: store.file(path) for name, path in paths.items()}
    for name, file in files.items():  # a manifest speaks only for the bytes that it came with
        if found.manifest and file.digest != found.manifest["outputs"][name]["sha256"]:
            raise refuse(f"{name} is not the file that its manifest describes", manifest.AGAIN)
    text, examples = (Path(each) if each else None for each in (settings.text, settings.examples))
    if text:
        check_text(text)
    wanted = EvalInputs()
    if examples:
        wanted = check_examples(replace(setup, match=settings.match), examples, paths, store)
    model, exact, samples, problems = request.float_model(found), None, dict[str, File](), []
    sizes, kept = dict(setup.settings), paths.get(KEPT_IDS)
    sizes |= {"vocab_size": read_kept(kept).source_size} if kept else {}
    if isinstance(model, str):
        message = f"the file is not compared with its float model: {model}"
        problems.append(Problem(message, "name the checkpoint with --reference", severity="note"))
    elif model.task in (task.NAME, task.BUILT_AS) and model.fits(sizes, setup.context):
        exact, samples = model.float_reference(setup.context), {**model.samples}
        if exact and kept:
            exact = replace(exact, tokenizer=model.tokenizer_step(setup.context))
    else:
        message = f"the reference is not {task.TITLE} of this file's sizes"
        raise refuse(message, "give the checkpoint that the file was made from")
    program = {name: file for name, file in files.items() if name.endswith((".pte", ".ptd"))}
    tokenizer = {name: file for name, file in files.items() if is_tokenizer_file(name)}
    own, source = planning.own_inputs(task, tokenizer, samples), store.file(text) if text else None
    score = planning.score_step(setup, program, own, settings, source, wanted, exact)
    timing = planning.as_timing(fresh_speed_step(program, {}, None), setup, own)
    if device := request.device:
        timing = device_speed_step(DeviceTiming(device, setup, time.time_ns()), program, own)
    outputs = engine.run([score, *[timing] * request.speed])
    scored = output_of(outputs, score)
    return TaskEvaluated(
        found.path,
        task.NAME,
        size_mb(found.path),
        text,
        examples,
        scored.result,
        Speed(**output_of(outputs, timing).result) if request.speed else None,
        (*problems, *warnings_of(scored.result)),
        read_answers(scored.files),
        device.facts if device else None,
    )
