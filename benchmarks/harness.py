"""What every benchmark shares: whole-process measuring, the models, the peers and the report."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import checkpoints
import optimum_peer
import peer

# What peer.py asks of export_llm.
PEERS_SCHEME = ("quant=8da4w", "quant.group_size=32", "quant.classifier.bits=4")
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Run:
    """`memory` is the resident memory of the process and all under it, summed, over time."""

    seconds: float
    memory: tuple[tuple[float, int], ...]
    stdout: str
    log: tuple[tuple[float, str], ...]  # stderr's lines, each with its time

    @property
    def peak_bytes(self) -> int:
        return max((size for _, size in self.memory), default=0)

    @property
    def data(self) -> Any:
        return json.loads(self.stdout)


@dataclass(frozen=True)
class Export:
    run: Run
    model: Path


def _resident(root: psutil.Process) -> int:
    total = 0
    try:
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    except psutil.Error:  # one ended as we looked
        pass
    return total


def measure(
    command: Sequence[object],
    env: Mapping[str, object] | None = None,
    cwd: Path | None = None,
    *,
    sampled: bool = True,
) -> Run:
    """Run a command to its end. One that fails stops the benchmark. Sampling its memory
    takes a little CPU, so a command that times itself can go without."""
    memory: list[tuple[float, int]] = []
    ended = threading.Event()
    with tempfile.TemporaryFile("w+") as out:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)],
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            cwd=cwd,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )

        def sample(root: psutil.Process) -> None:
            while sampled and not ended.wait(_SAMPLE_SECONDS):
                memory.append((time.perf_counter() - started, _resident(root)))

        sampler = threading.Thread(target=sample, args=[psutil.Process(process.pid)])
        sampler.start()
        assert process.stderr is not None
        log = tuple((time.perf_counter() - started, line) for line in process.stderr)
        status, seconds = process.wait(), time.perf_counter() - started
        ended.set()
        sampler.join()
        if status:
            last = "".join(line for _, line in log[-30:])
            raise RuntimeError(f"{' '.join(map(str, command))} ended with {status}:\n{last}")
        out.seek(0)
        return Run(seconds, tuple(memory), out.read(), log)


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, then the least and the most."""
    middle = f"{statistics.median(values):.4g} {unit}".rstrip()
    if len(values) == 1:
        return f"{middle} (one run)"
    return f"{middle} ({min(values):.4g} to {max(values):.4g}, {len(values)} runs)"


@dataclass
class Bench:
    """`work` is scratch space that ends with the run. Files put in `keep` stay."""

    work: Path
    keep: Path
    text: Path | None = None  # to score on; None takes the text that edgemake ships
    missed: list[str] = field(default_factory=list)
    _exports: dict[tuple[str, Path], Export] = field(default_factory=dict)

    def folder(self) -> Path:
        """A new empty folder, such as an empty store."""
        return Path(tempfile.mkdtemp(dir=self.work))

    @property
    def calibrated(self) -> Path:
        """The store in which benchmarks share SmolLM2's calibration, which takes minutes."""
        return self.work / "calibrated"

    def edgemake(self, *arguments: object, store: Path) -> Run:
        """A command with --json, as a process of its own. It runs in `work`."""
        command = [sys.executable, "-m", "edgemake", *arguments, "--json"]
        return measure(command, {"EDGEMAKE_CACHE": store}, self.work)

    def smollm2(self) -> Path:
        """The real checkpoint's folder. Call this first, so that no timing holds a download."""
        return checkpoints.smollm2()

    def random_model(self, shape: str, layers: int | None = None, seed: int = 0) -> Path:
        """A bf16 Hugging Face checkpoint of random weights, in one of `published.SHAPES`."""
        folder = self.work / f"{shape}-{layers or 'all'}-{seed}"
        if not folder.exists():
            checkpoints.write_random(folder, shape, layers, seed)
        return folder

    def export_llm(self, checkpoint: Path) -> Export:
        return self._export("export_llm", peer.prepare, checkpoint)

    def optimum(self, checkpoint: Path) -> Export | None:
        """None, and a note that says why, where it does not install."""
        try:
            return self._export("optimum-executorch", optimum_peer.prepare, checkpoint)
        except subprocess.CalledProcessError as error:
            self.note("optimum-executorch", f"left out, as it did not install: {error}")
            return None

    def _export(
        self, name: str, prepare: Callable[[Path, Path], list[str]], checkpoint: Path
    ) -> Export:
        """A peer's 8da4w export. It is measured once in a run, whoever asks."""
        if (name, checkpoint) not in self._exports:
            folder = self.folder()
            run = measure(prepare(checkpoint, folder), cwd=folder)
            model = (folder / "model.pte").rename(self.folder() / "model.pte")
            shutil.rmtree(folder)
            self._exports[name, checkpoint] = Export(run, model)
            size, peak = model.stat().st_size, run.peak_bytes / 1e9
            self.note(name, f"{run.seconds:.0f} s, {peak:.2f} GB, {size:,} bytes (one run)")
        return self._exports[name, checkpoint]

    def note(self, what: str, figures: str) -> None:
        print(f"  {what:46} {figures}", flush=True)

    def target(
        self, what: str, value: float, *, least: float | None = None, most: float | None = None
    ) -> None:
        """Report a figure, most often a ratio against the peer, with its target."""
        met = (least is None or value >= least) and (most is None or value <= most)
        bound = f"at least {least:g}" if least is not None else f"at most {most:g}"
        self.note(what, f"{value:.4g}  [{bound}: {'met' if met else 'MISSED'}]")
        if not met:
            self.missed.append(what)
