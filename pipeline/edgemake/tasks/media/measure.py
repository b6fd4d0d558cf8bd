"""The stages that score a file that listens or looks, and time it."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.engine.step import Job
from edgemake.evaluate.grading import Answer, write_answers
from edgemake.evaluate.metrics import ANSWER_KL
from edgemake.evaluate.speed import Speed, memory_growth, rate_and_error, watching_load
from edgemake.evaluate.statistics import rounded
from edgemake.runtime.native import do_without_torch, runtime_for
from edgemake.runtime.open import running
from edgemake.tasks.common.figures import share
from edgemake.tasks.common.program import RUNNER
from edgemake.tasks.common.protocol import Attempt, Setup
from edgemake.tasks.media import examples
from edgemake.tasks.media.program import open_methods
from edgemake.tokenizer.load import load_tokenizer

_READINGS, _STEPS = 2, 32


def _divergence(got: NDArray[Any], exact: NDArray[Any]) -> float:
    """Summed over rows of log-probabilities. The float model's were stored in 16 bits."""
    exact = exact.astype(np.float64)
    exact -= np.log(np.exp(exact).sum(1, keepdims=True))
    return float((np.exp(exact) * (exact - got)).sum())


def _is_right(setup: Setup, attempt: Attempt, wanted: str) -> bool:
    ended = setup.match == "contains" or not attempt.cut
    return ended and setup.task.is_right(setup, attempt.text, wanted)


def score(job: Job[Setup]) -> dict[str, Any]:
    setup, path, task = job.params, job.files["model"]["model.pte"], job.params.task
    saved = examples.saved_attempts(job.files["float"]) if "float" in job.files else None
    marked, divergences, counts = [], [], []
    with running(path):
        do_without_torch()
        for at, (each, got) in enumerate(examples.attempts(job, setup, open_methods(path))):
            exact, subject = saved(at) if saved else None, " ".join(each.media) or each.question
            right = _is_right(setup, got, each.wanted)
            of_float: Sequence[Any] = ()
            if exact:
                of_float = exact.text, _is_right(setup, exact, each.wanted)
            marked.append(
                Answer(each.line, subject, each.wanted, got.text, right, got.cut, *of_float)
            )
            if exact and exact.rows is not None and got.rows is not None:
                divergences.append(_divergence(got.rows, exact.rows))
                counts.append(len(got.rows))
    write_answers(job.out, marked)
    return {
        **task.measure(setup, marked, "examples" not in job.files),
        **share(ANSWER_KL, divergences, counts),
        "examples": len(marked),
        "cut_texts": sum(each.cut for each in marked),
        "scored_on": RUNNER + ", with the bundled examples" * ("examples" not in job.files),
    }


@watching_load
def speed(job: Job[tuple[Setup, Any]]) -> dict[str, Any]:
    """Reading the task's probe is reported as a prefill: of the encoder's rows for a clip, and of
    the prompt's tokens for a picture."""
    (setup, _), path = job.params, job.files["model"]["model.pte"]
    tokenizer = load_tokenizer(job.files["tokenizer"])
    with running(path):
        do_without_torch()
        runtime_for(path)  # or its libraries would count as the model's memory and load time
        with memory_growth() as memory:
            start = time.perf_counter()
            started = setup.task.probe(call := open_methods(path), setup, tokenizer)
            load = time.perf_counter() - start
        seconds: list[float] = []

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            output = call(*arguments)
            seconds[-1] += time.perf_counter() - start
            return output

        for _ in range(_READINGS):
            seconds.append(0)
            started = setup.task.probe(timed, setup, tokenizer)
        logits = started.logits
        for position in range(started.position, min(started.position + _STEPS, setup.context)):
            seconds.append(0)
            logits = started.feed(int(logits.argmax()), position)
    rates = rate_and_error(started.read, seconds[:_READINGS]) + rate_and_error(
        1, seconds[_READINGS:]
    )
    return asdict(Speed(RUNNER, rounded(load, 3), *rates, rounded(max(memory) / 1e6, 4)))
