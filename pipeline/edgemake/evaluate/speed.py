"""Measures a model file on this machine: load time, prefill and decode speed, and peak memory."""

import ctypes
import functools
import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from edgemake.engine.step import Job
from edgemake.evaluate.metrics import LATENCY, PREFILL, SPEED
from edgemake.evaluate.statistics import rounded
from edgemake.runtime.native import runtime_for
from edgemake.runtime.open import (
    Runner,
    describe_runner,
    find_model,
    is_pte,
    open_runner,
    running,
    why_untimed,
)
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

PROMPT = "Once upon a time"
PREFILL_TOKENS, DECODE_TOKENS = 128, 64
_PREFILL_RUNS, _PREFILL_SECONDS = 5, 1.0
_SHORTEST_WATCH = 0.25  # seconds; the system counts processor time in coarse ticks

Timer = Callable[[Job[Any]], dict[str, Any]]


@dataclass(frozen=True)
class Speed:
    """`measured_on` says what ran, or why the figures are None."""

    measured_on: str
    load_seconds: float | None = None  # to the first logits
    prefill_tokens_per_s: float | None = None
    prefill_tokens_per_s_error: float | None = None
    decode_tokens_per_s: float | None = None
    decode_tokens_per_s_error: float | None = None
    peak_memory_mb: float | None = None  # what loading and running add to the process
    prompt: str | None = None
    sample: str | None = None
    latency_ms: float | None = None  # of one input, for a model that does not continue a text
    latency_ms_error: float | None = None
    busy_cores: float | None = None  # that other programs used meanwhile
    temperature_c: float | None = None  # of a device, just after

    def rows(self) -> Iterator[tuple[str, str]]:
        """For a terminal, below the figures."""
        yield "timed on" if self.load_seconds is not None else "speed", self.measured_on
        if self.temperature_c is not None:
            yield "temperature", f"{self.temperature_c} °C"


def _seconds_of_others() -> float:
    """Processor time used on this machine by all but this process."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system - sum(psutil.Process().cpu_times()[:4]))


def watching_load(stage: Timer) -> Timer:
    """Adds `busy_cores` to a timing, so that a cached one still tells how far to trust it."""

    @functools.wraps(stage)
    def watched(job: Job[Any]) -> dict[str, Any]:
        start, before = time.monotonic(), _seconds_of_others()
        result = stage(job)
        cores = (_seconds_of_others() - before) / max(time.monotonic() - start, _SHORTEST_WATCH)
        return result | {"busy_cores": round(max(cores, 0), 1)}

    return watched


@contextmanager
def memory_growth() -> Iterator[list[int]]:
    """Samples of resident memory, less what it was at the start."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the model would reuse freed pages, unseen
    process, done = psutil.Process(), threading.Event()
    before, samples = process.memory_info().rss, [0]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info().rss - before)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield samples
        samples.append(process.memory_info().rss - before)
    finally:
        done.set()
        watcher.join()


def _timed(runner: Runner, tokens: list[int], position: int) -> tuple[int, float]:
    start = time.perf_counter()
    logits = runner.feed(tokens, position)
    return int(logits[-1].argmax()), time.perf_counter() - start


def _rate_and_error(tokens: int, seconds: Sequence[float]) -> tuple[float, float]:
    mean = statistics.fmean(seconds)
    relative = statistics.stdev(seconds) / mean / len(seconds) ** 0.5
    return rounded(tokens / mean, 4), rounded(tokens / mean * relative, 2)


def speed_from(
    label: str,
    load: float,
    memory: float | None,
    read: int,
    readings: Sequence[float],
    steps: Sequence[float],
    *,
    latency: bool,
) -> Speed:
    """From bytes, and the seconds to load, to read `read` tokens, and to decode one."""
    figures: dict[str, Any] = {"peak_memory_mb": memory and rounded(memory / 1e6, 4)}
    if latency:
        rate, error = _rate_and_error(1, readings)
        figures[LATENCY.name] = rounded(1e3 / rate, 4)
        figures[LATENCY.error] = rounded(1e3 * error / rate**2, 2)
    for metric, count, runs in ((PREFILL, read, readings), (SPEED, 1, steps)):
        if count and runs[1:]:
            figures[metric.name], figures[metric.error] = _rate_and_error(count, runs)
    return Speed(label, rounded(load, 3), **figures)


def measure_speed(
    path: Path,
    tokenizer: Tokenizer | None,
    constants: Mapping[str, Any] | None = None,
    threads: int | None = None,
) -> Speed:
    """Times a 128-token prefill, and 64 greedy steps after a short prompt."""
    if reason := why_untimed(path):
        return Speed(f"not measured: {reason}")
    if is_pte(path):
        runtime_for(path)  # or its libraries would count as the model's memory and load time
    prompt = tokenizer.encode(PROMPT) if tokenizer else [0]
    with memory_growth() as memory:
        start = time.perf_counter()
        runner = open_runner(path, constants, threads=threads)
        runner.feed(prompt[:1], 0)
        load = time.perf_counter() - start
        long = (prompt * PREFILL_TOKENS)[: min(PREFILL_TOKENS, runner.context_length)]
        runner.feed(long, 0)
    prefills: list[float] = []
    while len(prefills) < 2 or (len(prefills) < _PREFILL_RUNS and sum(prefills) < _PREFILL_SECONDS):
        prefills.append(_timed(runner, long, 0)[1])
    prompt = prompt[: runner.context_length // 2]
    tokens, steps = [*prompt, _timed(runner, prompt, 0)[0]], list[float]()
    while len(steps) < DECODE_TOKENS and len(tokens) <= runner.context_length:
        token, seconds = _timed(runner, tokens[-1:], len(tokens) - 1)
        tokens.append(token)
        steps.append(seconds)
    if len(steps) < 2:  # a context of two has room for one step
        steps.append(_timed(runner, prompt[:1], 0)[1])
    label = describe_runner(runner)
    found = speed_from(label, load, max(memory), len(long), prefills, steps, latency=False)
    if not tokenizer:
        return found
    opening = tokenizer.decode(prompt)
    return replace(found, prompt=opening, sample=tokenizer.decode(tokens).removeprefix(opening))


@watching_load
def speed(job: Job[Any]) -> dict[str, Any]:
    """The params only tell runs apart, but for the constants of a .bin outside the store."""
    tokenizer = load_tokenizer(job.files["tokenizer"]) if "tokenizer" in job.files else None
    built = job.results.get("model", {}).get("runtime", {})
    constants = built.get("constants") or getattr(job.params, "constants", None)
    with running(path := find_model(job.files["model"])):
        return asdict(measure_speed(path, tokenizer, constants, job.threads))
