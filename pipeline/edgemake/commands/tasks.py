"""`run` and `eval` for every task but text."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.commands import provenance
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import File, Input, Output
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.evaluate.gates import size_mb
from edgemake.evaluate.grading import Answer as Marked
from edgemake.evaluate.grading import read_answers
from edgemake.evaluate.own_task_checks import Wanted
from edgemake.evaluate.speed import Speed
from edgemake.evaluate.steps import fresh_speed_step
from edgemake.evaluate.subject import Subject
from edgemake.formats import manifest
from edgemake.formats.faults import collect, damaged, refuse
from edgemake.formats.pte.outline import read_outline
from edgemake.graph.spec import ModelSpec
from edgemake.recipe.schema.evaluation import Eval
from edgemake.runtime.open import running
from edgemake.runtime.signature import task_of
from edgemake.tasks import get_task
from edgemake.tasks.common import planning
from edgemake.tasks.common.codec import Codec
from edgemake.tasks.common.corpus import read_pairs
from edgemake.tasks.common.inputs import Encoding
from edgemake.tasks.common.program import RUNNER, TaskProgram
from edgemake.tasks.common.protocol import Answer, MediaTask, Request, Setup
from edgemake.tasks.media import planning as media
from edgemake.tasks.media.examples import check_examples
from edgemake.tasks.media.program import open_methods
from edgemake.tokenizer.files import is_tokenizer_file
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import check_text
from edgemake.tokenizer.whole import FILE_NAME

_AGAIN = "build it again, or `dvc pull`"


@dataclass(frozen=True)
class TaskEvaluated:
    """`quality` has the task's metrics, as metrics.json does. No `text` means the bundled one."""

    model: Path
    task: str
    size_mb: float
    text: Path | None
    examples: Path | None
    quality: Mapping[str, Any]
    speed: Speed | None
    problems: tuple[Problem, ...]
    answers: tuple[Marked, ...] = ()  # to examples of clips or pictures


class TaskArtifact:
    def __init__(self, folder: Path, described: Mapping[str, Any]) -> None:
        self.manifest, self.task = described, get_task(described["task"])
        self.path = folder / described["model_file"]
        try:
            self.longest = int(described["recipe"]["export"]["context_length"])
            if isinstance(self.task, MediaTask):
                settings = self.task.SETTINGS(**described["model"]["preprocessing"])
                ids = described["metadata"]["bos_id"], tuple(described["metadata"]["eos_ids"])
                self.setup = Setup(self.task, settings, self.longest, *ids)
            else:
                self.prompts = dict(described["prompt"]["prompts"])
        except (KeyError, TypeError, ValueError):
            raise damaged(manifest.FILE_NAME, "it lacks the limit or the settings") from None
        for name in {*described["outputs"], FILE_NAME}:
            if not (folder / name).is_file():
                raise refuse(f"{folder} has no {name}", _AGAIN)

    def files(self, store: Store) -> dict[str, File]:
        """A manifest speaks only for the bytes that it was written with."""
        found = {name: store.file(self.path.with_name(name)) for name in self.manifest["outputs"]}
        for name, file in found.items():
            if file.digest != self.manifest["outputs"][name]["sha256"]:
                raise refuse(f"{name} is not the file that its manifest describes", _AGAIN)
        return found

    def refuse_options(self, **given: bool) -> None:
        """By an option's name in Python, whether the caller set it."""
        raise_errors(
            Problem(f"--{name.replace('_', '-')} does not apply to {self.task.TITLE}", "remove it")
            for name, is_set in given.items()
            if is_set and name not in self.task.OPTIONS
        )

    def run(self, request: Request) -> Answer:
        if task_of(read_outline(self.path)) != self.manifest["task"]:
            raise refuse(f"{self.path} is not the file that its manifest describes", _AGAIN)
        if isinstance(self.task, MediaTask):
            tokenizer = load_tokenizer(self.path.with_name(FILE_NAME))
            with running(self.path):
                return self.task.run(open_methods(self.path), self.setup, tokenizer, request)
        codec = Codec(self.path.with_name(FILE_NAME), self.longest, self.prompts)
        feeds = self.task.feeds(codec, request)
        with running(self.path):
            outputs = TaskProgram(self.path).outputs(feeds)
        return self.task.answer(feeds, outputs, RUNNER)


def find_task_artifact(given: str | Path) -> TaskArtifact | None:
    """None for anything else, whose faults the text model's commands tell."""
    described: Mapping[str, Any] = {}
    with collect([]):
        described = manifest.read_manifest(folder := manifest.find_artifact(given))
    return TaskArtifact(folder, described) if "task" in described else None


def _float_model(
    artifact: TaskArtifact, reference: str | Path | None, store: Store, problems: list[Problem]
) -> tuple[ModelSpec, Input] | None:
    built, name = artifact.manifest["model"], artifact.manifest["task"]
    sizes = built["vocab_size"], artifact.longest
    subject = Subject(artifact.path, artifact.manifest, name, *sizes, (), None, (), None)
    model = (
        provenance.named_model(reference, subject, store)
        if reference
        else provenance.own_model(subject, store)
    )
    if isinstance(model, str):
        message = f"the file is not compared with its float model: {model}"
        problems.append(Problem(message, "name the checkpoint with --reference", severity="note"))
        return None
    spec = model.checkpoint.spec.for_context(artifact.longest)
    if (spec.task, spec.dim, spec.vocab_size) != (name, built["dim"], built["vocab_size"]) or (
        spec.longest < artifact.longest
    ):
        message = f"the reference is not {artifact.task.TITLE} of this file's sizes"
        raise InputError(Problem(message, "give the checkpoint that the file was made from"))
    return spec, provenance.weights_of(model)


def evaluate_task(
    artifact: TaskArtifact,
    settings: Eval,
    reference: str | Path | None,
    speed: bool,
    engine: Engine | None,
) -> TaskEvaluated:
    store, problems, task = engine.store if engine else Store(), list[Problem](), artifact.task
    text, examples = (Path(each) if each else None for each in (settings.text, settings.examples))
    files = artifact.files(store)
    program = {name: file for name, file in files.items() if name.endswith((".pte", ".ptd"))}
    if isinstance(task, MediaTask):
        setup = replace(
            artifact.setup, match=settings.match, max_new_tokens=settings.max_new_tokens
        )
        tokenizer = {name: file for name, file in files.items() if is_tokenizer_file(name)}
        paths = {name: file.path for name, file in tokenizer.items()}
        wanted = check_examples(setup, examples, paths, store) if examples else Wanted()
        exact = _float_model(artifact, reference, store, problems)
        score = media.score_step(setup, program, tokenizer, wanted, exact)
        timing = media.as_timing(fresh_speed_step(program, tokenizer, None), setup)
    else:
        if text:
            check_text(text)
        if examples:
            read_pairs(examples)
        samples = planning.samples_step(
            Encoding(task, artifact.longest, artifact.prompts, settings.tokens),
            {FILE_NAME: files[FILE_NAME]},
            *(store.file(path) if path else None for path in (text, examples)),
        )
        exact = _float_model(artifact, reference, store, problems)
        score = planning.score_step(program, samples, exact)
        timing = planning.as_timing(fresh_speed_step(program, samples, None))
    with nullcontext(engine) if engine else Engine(store) as runner:
        outputs = runner.run([score, *[timing] * speed])
    done = {each: output for each, output in outputs.items() if isinstance(output, Output)}
    path, has_answers = artifact.path.absolute(), examples and isinstance(task, MediaTask)
    return TaskEvaluated(
        path,
        artifact.manifest["task"],
        size_mb(path),
        text,
        examples,
        done[score].result,
        Speed(**done[timing].result) if speed else None,
        tuple(problems),
        read_answers(done[score].files) if has_answers else (),
    )
