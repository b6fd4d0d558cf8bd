"""Time and memory at TinyLlama's shape, with random weights."""

import shutil
import statistics
import sys
from pathlib import Path

import runtime
from harness import PEERS_SCHEME, Bench, Run, measure, spread

_COPY_AND_HASH = """
import hashlib, pathlib, shutil, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    with open(shutil.copy(path, sys.argv[2]), "rb") as copy:
        hashlib.file_digest(copy, "sha256")
"""


def build(bench: Bench, checkpoint: Path, store: Path, *overrides: str) -> Run:
    source = f"source.uri={checkpoint}"
    arguments = ("build", source, *PEERS_SCHEME, *overrides, "--out", bench.folder())
    return bench.edgemake(*arguments, store=store)


def peak_before_verify(done: Run) -> int:
    """Verify comes last, and is the runtime's own run of the file."""
    started = next(when for when, line in done.log if "verify-logits: started" in line)
    return max(size for when, size in done.memory if when < started)


def _relinking(bench: Bench, store: Path) -> None:
    ours, plain = [], []
    for seed in (1, 2, 3):
        checkpoint, copy = bench.random_model("tinyllama", seed=seed), bench.folder()
        plain.append(measure([sys.executable, "-c", _COPY_AND_HASH, checkpoint, copy]).seconds)
        shutil.rmtree(copy)
        done = build(bench, checkpoint, store, "quant.method=rtn", "verify.enabled=false")
        ours.append(done.seconds)
        for folder in (checkpoint, done.data["out"]):
            shutil.rmtree(folder)
    bench.note("copying and hashing the checkpoint", spread(plain, "s"))
    bench.note("rtn, from new weights to a linked file", spread(ours, "s"))
    bench.target(
        "the second against the first", statistics.median(ours) / statistics.median(plain), most=4
    )


def _depth(bench: Bench) -> None:
    compiling, peaks = [], []
    for layers in (2, 20):
        checkpoint, store = bench.random_model("tinyllama", layers), bench.folder()
        done = build(bench, checkpoint, store)
        stages = [stage for stage in done.data["stages"] if stage["stage"] == "compile"]
        compiling.append(sum(stage["seconds"] for stage in stages))
        peaks.append(peak_before_verify(done))
        bench.note(
            f"{layers} layers",
            f"{len(stages)} parts in {compiling[-1]:.1f} s; {peaks[-1] / 1e9:.2f} GB, or "
            f"{done.peak_bytes / 1e9:.2f} GB with verify's run",
        )
        for folder in (checkpoint, store, done.data["out"]):
            shutil.rmtree(folder)
    bench.target("ten times the layers: compile time", compiling[1] / compiling[0], most=1)
    bench.target("ten times the layers: memory", peaks[1] / peaks[0], most=1.2)


def run(bench: Bench) -> None:
    checkpoint, store = bench.random_model("tinyllama"), bench.folder()
    ours = build(bench, checkpoint, store)
    bench.note("empty cache", f"{ours.seconds:.1f} s, {ours.peak_bytes / 1e9:.2f} GB (one run)")
    _relinking(bench, store)
    _depth(bench)
    peer = bench.export_llm(checkpoint)
    bench.target("empty cache: times faster", peer.run.seconds / ours.seconds, least=10)
    bench.target("memory against export_llm's", ours.peak_bytes / peer.run.peak_bytes, most=0.25)
    files = {"export_llm": peer.model, "edgemake": Path(ours.data["model"])}
    runtime.compare(bench, files, runs=7, decode=1, table_bytes=32000 * 2048)
    runtime.deeper(bench, files)
