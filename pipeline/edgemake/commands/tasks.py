"""`run` and `eval` for an embedding model or a reranker."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.commands import provenance
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.engine.task import File, Output
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.evaluate.gates import size_mb
from edgemake.evaluate.speed import Speed
from edgemake.evaluate.subject import Subject
from edgemake.evaluate.tasks import fresh_speed_task
from edgemake.formats import manifest
from edgemake.formats.faults import collect, damaged, refuse
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime.open import running
from edgemake.runtime.signature import task_of
from edgemake.tasks import get_task
from edgemake.tasks.common import planning
from edgemake.tasks.common.codec import Codec
from edgemake.tasks.common.corpus import read_pairs
from edgemake.tasks.common.inputs import Encoding
from edgemake.tasks.common.program import RUNNER, TaskProgram
from edgemake.tasks.common.protocol import Answer, Request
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


class TaskArtifact:
    def __init__(self, folder: Path, described: Mapping[str, Any]) -> None:
        self.manifest, self.task = described, get_task(described["task"])
        self.path = folder / described["model_file"]
        try:
            self.longest = int(described["recipe"]["export"]["context_length"])
            self.prompts = dict(described["prompt"]["prompts"])
        except (KeyError, TypeError, ValueError):
            raise damaged(manifest.FILE_NAME, "it lacks the limit or the prompts") from None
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
            if is_set
        )

    def run(self, request: Request) -> Answer:
        codec = Codec(self.path.with_name(FILE_NAME), self.longest, self.prompts)
        feeds = self.task.feeds(codec, request)
        if task_of(read_outline(self.path)) != self.manifest["task"]:
            raise refuse(f"{self.path} is not the file that its manifest describes", _AGAIN)
        with running(self.path):
            outputs = TaskProgram(self.path).outputs(feeds)
        return self.task.answer(feeds, outputs, RUNNER)


def find_task_artifact(given: str | Path) -> TaskArtifact | None:
    """None for anything else, whose faults the text model's commands tell."""
    described: Mapping[str, Any] = {}
    with collect([]):
        described = manifest.read_manifest(folder := manifest.find_artifact(given))
    return TaskArtifact(folder, described) if "task" in described else None


def evaluate_task(
    artifact: TaskArtifact,
    text: Path | None,
    tokens: int,
    examples: Path | None,
    reference: str | Path | None,
    speed: bool,
    engine: Engine | None,
) -> TaskEvaluated:
    store, problems, name = engine.store if engine else Store(), [], artifact.manifest["task"]
    if text:
        check_text(text)
    if examples:
        read_pairs(examples)
    built = artifact.manifest["model"]
    sizes = built["vocab_size"], artifact.longest
    subject = Subject(artifact.path, artifact.manifest, name, *sizes, (), None, (), None)
    model = (
        provenance.named_model(reference, subject, store)
        if reference
        else provenance.own_model(subject, store)
    )
    exact = None
    if isinstance(model, str):
        message = f"the file is not compared with its float model: {model}"
        problems.append(Problem(message, "name the checkpoint with --reference", severity="note"))
    else:
        spec = model.checkpoint.spec.for_context(artifact.longest)
        if (spec.task, spec.dim, spec.vocab_size) != (name, built["dim"], built["vocab_size"]) or (
            spec.longest < artifact.longest
        ):
            message = f"the reference is not {artifact.task.TITLE} of this file's sizes"
            raise InputError(Problem(message, "give the checkpoint that the file was made from"))
        exact = spec, provenance.weights_of(model)
    files = artifact.files(store)
    program = {n: file for n, file in files.items() if n.startswith("model.")}
    samples = planning.samples_task(
        Encoding(artifact.task, artifact.longest, artifact.prompts, tokens),
        {FILE_NAME: files[FILE_NAME]},
        *(store.file(path) if path else None for path in (text, examples)),
    )
    score = planning.score_task(program, samples, exact)
    timing = planning.as_timing(fresh_speed_task(program, samples, None)) if speed else None
    with nullcontext(engine) if engine else Engine(store) as runner:
        outputs = runner.run([score, *filter(None, [timing])])
    results = {task: done.result for task, done in outputs.items() if isinstance(done, Output)}
    timed = Speed(**results[timing]) if timing else None
    path = artifact.path.absolute()
    return TaskEvaluated(
        path, name, size_mb(path), text, examples, results[score], timed, tuple(problems)
    )
