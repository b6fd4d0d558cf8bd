"""A checkpoint of Llama 2 7B's shape, with random weights. It needs 30 GB of disk."""

import shutil
import sys
from pathlib import Path

from harness import Bench, measure
from scale import build, peak_before_verify

_GENERATE = """
import itertools, pathlib, sys, time
from edgemake.runtime.generate import Sampling, decode
from edgemake.runtime.open import open_runner
runner = open_runner(pathlib.Path(sys.argv[1]))
tokens = decode(runner, runner.feed([1, 9], 0)[-1], 2, Sampling().chooser())
start = time.perf_counter()
new = list(itertools.islice(tokens, 16))
speed = 15 / (time.perf_counter() - start)
print(f"{len(new)} tokens, {len(set(new))} of them distinct, at {speed:.1f} tok/s", end="")
"""


def run(bench: Bench) -> None:
    checkpoint, store = bench.random_model("llama2-7b"), bench.folder()
    # What an 8 GB laptop has to spare, so that verify goes part by part.
    done = build(bench, checkpoint, store, "launcher.memory_gb=5")
    model = Path(done.data["model"])
    bench.note("empty cache", f"{done.seconds:.0f} s, a file of {model.stat().st_size:,} bytes")
    bench.target("GB over all processes, before verify", peak_before_verify(done) / 1e9, most=2.5)
    bench.note("GB with verify", f"{done.peak_bytes / 1e9:.2f}")
    bench.note("verify", done.data["manifest"]["verified"]["checks"][0])
    shutil.rmtree(checkpoint)
    shutil.rmtree(store)
    generated = measure([sys.executable, "-c", _GENERATE, model])
    bench.note("the whole file", f"{generated.stdout}, in {generated.peak_bytes / 1e9:.2f} GB")
