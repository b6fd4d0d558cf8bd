"""The stages that score a task's file, and time it."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np

from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.evaluate.speed import Speed, memory_growth, rate_and_error, watching_load
from edgemake.evaluate.statistics import rounded
from edgemake.formats.pte.outline import read_outline
from edgemake.runtime.native import do_without_torch, runtime_for
from edgemake.runtime.open import running
from edgemake.tasks.common.codec import Feed
from edgemake.tasks.common.inputs import read_corpus, read_feeds
from edgemake.tasks.common.program import RUNNER, TaskProgram
from edgemake.tasks.common.protocol import ReadingTask

_TIMED_TOKENS, _MOST_RUNS, _SECONDS = 128, 20, 1.0


def score(job: Job[ReadingTask]) -> dict[str, Any]:
    path, files = job.files["model"]["model.pte"], job.files["feeds"]
    with running(path):
        do_without_torch()
        got = TaskProgram(path).outputs(read_feeds(files))
    if not np.isfinite(got).all():
        message = "the file's outputs hold NaN or infinity"
        raise VerificationError(Problem(message, "build it with export.dtype=fp32"))
    exact = np.load(job.files["float"]["exact.npy"]) if "float" in job.files else None
    figures = job.params.measure(read_corpus(files), got, exact)
    return {**figures, **job.results["feeds"], "scored_on": RUNNER}


@watching_load
def speed(job: Job[Any]) -> dict[str, Any]:
    """Reading one text is reported as a prefill. The params only tell runs apart."""
    path = job.files["model"]["model.pte"]
    forward = read_outline(path).method("forward")
    assert forward
    length = min(_TIMED_TOKENS, forward.inputs[0].shape[1])
    feed = Feed({str(at): [int(at < 2)] * length for at in range(len(forward.inputs))})
    with running(path):
        runtime_for(path)  # or its libraries would count as the model's memory and load time
        with memory_growth() as memory:
            start = time.perf_counter()
            (program := TaskProgram(path)).outputs([feed])
            load = time.perf_counter() - start
        runs: list[float] = []
        while len(runs) < 2 or (len(runs) < _MOST_RUNS and sum(runs) < _SECONDS):
            start = time.perf_counter()
            program.outputs([feed])
            runs.append(time.perf_counter() - start)
    rates, peak = rate_and_error(length, runs), rounded(max(memory) / 1e6, 4)
    return asdict(Speed(RUNNER, rounded(load, 3), *rates, peak_memory_mb=peak))
