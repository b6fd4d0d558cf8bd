"""Speed deep in a text. Each file stays loaded in a process of its own, and they take turns."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from harness import Bench, spread
from llama_cpp_peer import LlamaRunner

_PROMPT, _STEPS, _RUNS = 512, 32, 7
PREFILL = f"prefill of {_PROMPT}"
_runner: Any = None


def _load(path: Path, context: int, depth: int) -> float:
    """Reads `depth` tokens. Returns the MB that the process has grown by."""
    from edgemake.runtime.native import runtime_for
    from edgemake.runtime.open import open_runner

    global _runner
    is_ours = path.suffix == ".pte"
    runtime_for(path) if is_ours else __import__("llama_cpp")
    before = psutil.Process().memory_info().rss
    _runner = open_runner(path) if is_ours else LlamaRunner(path, context)
    for start in range(0, max(depth, 1), _PROMPT):
        _runner.feed(range(start, min(start + _PROMPT, max(depth, 1))), start)
    return float(psutil.Process().memory_info().rss - before) / 1e6


def _decode(depth: int) -> float:
    _runner.feed([1], depth)
    started, token = time.perf_counter(), 1
    for position in range(depth + 1, depth + 1 + _STEPS):
        token = int(_runner.feed([token], position).argmax())
    return _STEPS / (time.perf_counter() - started)


def _prefill() -> float:
    started = time.perf_counter()
    _runner.feed(range(_PROMPT), 0)
    return _PROMPT / (time.perf_counter() - started)


def after(depth: int) -> str:
    return f"decode after {depth}"


def race(
    bench: Bench,
    files: Mapping[str, Path],
    context: int,
    depths: Sequence[int],
    *,
    prefill: bool = True,
) -> dict[str, dict[str, float]]:
    """Median tokens a second, by measure and file. The deepest is first, so one prompt will do."""
    medians: dict[str, dict[str, float]] = {}
    with ExitStack() as stack:
        spawn = get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in files}
        for name, worker in workers.items():
            grown = worker.submit(_load, files[name], context, max(depths)).result()
            bench.note(f"memory, {name}", f"{grown:.0f} MB")
        measures = {after(depth): (_decode, depth) for depth in sorted(depths, reverse=True)}
        for what, call in (measures | ({PREFILL: (_prefill,)} if prefill else {})).items():
            speeds = defaultdict(list)
            for _ in range(_RUNS):
                for name, worker in workers.items():
                    time.sleep(0.05)  # until the last one's threads have stopped spinning
                    speeds[name].append(worker.submit(*call).result())
            for name, values in speeds.items():
                bench.note(f"{what}, {name}", spread(values, "tok/s"))
            medians[what] = {name: statistics.median(values) for name, values in speeds.items()}
    return medians
