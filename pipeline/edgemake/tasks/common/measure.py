"""The stages that score a file on its task's examples, and time it."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.evaluate.examples import Example
from edgemake.evaluate.grading import Answer, write_answers
from edgemake.evaluate.speed import Speed, memory_growth, speed_from, watching_load
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime.methods import RUNNER, Arrays, open_methods
from edgemake.runtime.native import do_without_torch, runtime_for
from edgemake.runtime.open import describe_runtime, running, why_runtime_untimed
from edgemake.tasks.common.examples import with_paths
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Setup
from edgemake.tasks.common.planning import ScoreParams

_INDEX, _VALUES = "attempts.json", "values.bin"
_IN_PYTORCH = "the file's weights in PyTorch on the CPU; the file itself was not run"
_MOST_RUNS, _SECONDS = 20, 1.0


def _save(folder: Path, attempts: Iterable[Attempt]) -> None:
    """On disk, as the logits of many answers may not fit in memory."""
    index = []
    with (folder / _VALUES).open("wb") as file:
        file.write(bytes(4))  # an empty file cannot be mapped
        for each in attempts:
            values = np.asarray(() if each.values is None else each.values, np.float32)
            if np.isnan(values).any():
                message = "the model's outputs hold NaN"
                raise VerificationError(Problem(message, "build it with export.dtype=fp32"))
            rest = each.text, bool(each.right), each.cut, each.warnings
            index.append([file.tell() // 4, values.shape, *rest])
            file.write(values.tobytes())
    (folder / _INDEX).write_text(json.dumps(index))


def _load(files: Mapping[str, Path]) -> list[Attempt]:
    values = np.asarray(np.memmap(files[_VALUES], np.float32, "r"))
    return [
        Attempt(values[start : start + math.prod(shape)].reshape(shape), *rest)
        for start, shape, *rest in json.loads(files[_INDEX].read_bytes())
    ]


def _attempt_all(
    job: Job[Any], params: ScoreParams, model: LoadedModel, out: Path
) -> list[Example]:
    task = params.setup.task
    examples = with_paths(params.examples, job.files.get("media", {})) or task.own_examples(model)
    examples = examples[: task.PROBED] if params.is_probe else examples

    def counted() -> Iterable[Attempt]:
        for done, attempt in enumerate(task.attempts(model, examples), 1):
            job.progress(done, max(done, len(examples)))
            yield attempt

    _save(out, counted())
    return examples


def float_attempts(job: Job[ScoreParams]) -> dict[str, Any]:
    assert job.params.exact
    model = LoadedModel(job.params.setup, job.params.exact.open(job.files["weights"]), job.files)
    _attempt_all(job, job.params, model, job.out)
    return {}


def _answers(given: Sequence[Example], names: Sequence[str], done: Attempts) -> Iterable[Answer]:
    for at, (each, got) in enumerate(zip(given, done.got, strict=False)):
        if got.text is not None:
            subject = " ".join(names[int(number)] for number in each.media) or each.question
            of_float: Any = (done.exact[at].text, done.exact[at].right) if done.exact else ()
            yield Answer(each.line, subject, each.wanted, got.text, got.right, got.cut, *of_float)


def _loss(model: LoadedModel, done: Attempts, figures: Mapping[str, float]) -> dict[str, Any]:
    """Of a probe's figures, only the task's first metric has enough behind it."""
    task = model.setup.task
    first = [each for each in task.METRICS if each.name in figures][:1]
    found = {name: figures[name] for m in first for name in (m.name, m.error) if name in figures}
    tokens = figures.get("scored_tokens") or task.tokens_in(model, done)
    size = {"scored_tokens": tokens} if tokens else {"examples": len(done.examples)}
    return {**found, **size, "scored_on": RUNNER, "probe": True}


def score(job: Job[tuple[ScoreParams, Sequence[str]]]) -> dict[str, Any]:
    """The params end with the names that the user's examples give their media."""
    params, names = job.params
    with TemporaryDirectory(dir=job.out) as folder, ExitStack() as stack:
        if params.exact:
            methods, label = params.exact.open(job.files["weights"]), _IN_PYTORCH
        else:
            stack.enter_context(running(path := job.files["model"]["model.pte"]))
            do_without_torch()
            methods, label = open_methods(path), describe_runtime(read_outline(path).backends)
        model = LoadedModel(params.setup, methods, job.files)
        examples = _attempt_all(job, params, model, Path(folder))
        got = _load({each.name: each for each in Path(folder).iterdir()})
        exact = _load(job.files["float"]) if "float" in job.files else None
        done = Attempts(examples, got, exact, bool(params.examples))
        figures = params.setup.task.measure(model, done)
    if params.is_probe:
        return _loss(model, done, figures)
    write_answers(job.out, list(_answers(params.examples, names, done)))
    warnings = [
        f"line {example.line} of eval.examples: {text.replace(example.media[0], 'its file')}"
        for example, attempt in zip(examples, got, strict=False)
        for text in attempt.warnings
    ]
    own = "source.inputs" if "samples" in job.files else "the bundled examples"
    return {
        **figures,
        **({"examples": len(examples)} if examples else {}),
        **({"warnings": warnings} if warnings else {}),
        "cut_texts": sum(each.cut for each in got),
        "scored_on": label + f", with {own}" * bool(examples and not done.are_users),
    }


@watching_load
def speed(job: Job[tuple[Setup, Any, int]]) -> dict[str, Any]:
    """Reading the task's workload is reported as a prefill. Only the runtime's time counts."""
    setup, path, seconds = job.params[0], job.files["model"]["model.pte"], [0.0]
    if reason := why_runtime_untimed(read_outline(path).backends):
        return asdict(Speed(f"not measured: {reason}"))

    def timed(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        start = time.perf_counter()
        outputs = methods(method, calls)
        seconds[-1] += time.perf_counter() - start
        return outputs

    with running(path):
        do_without_torch()
        runtime_for(path)  # or its libraries would count as the model's memory and load time
        methods, model = open_methods(path), LoadedModel(setup, timed, job.files)
        with memory_growth() as memory:
            setup.task.workload(model)
        while len(seconds) < 3 or (len(seconds) <= _MOST_RUNS and sum(seconds[1:]) < _SECONDS):
            seconds.append(0)
            started = setup.task.workload(model)
        load, *readings = seconds
        seconds[:] = [0]
        for _ in started.steps(setup.context):
            seconds.append(0)
    return asdict(
        speed_from(RUNNER, load, max(memory), started.read, readings, seconds[:-1], latency=True)
    )
