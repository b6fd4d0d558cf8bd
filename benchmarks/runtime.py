"""How fast the files run, against export_llm's. Each run is a new process, and they alternate."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from depth import race
from harness import PEERS_SCHEME, Bench, measure, spread

_FIGURES = {
    "decode_tokens_per_s": ("decode", "tok/s"),
    "prefill_tokens_per_s": ("prefill", "tok/s"),
    "peak_memory_mb": ("memory", "MB"),
}


def _bandwidth() -> float:
    """Bytes a second that all cores can read from an array far larger than any cache."""
    import torch

    array, seconds = torch.ones(1 << 28), []
    for _ in range(9):
        started = time.perf_counter()
        array.sum()
        seconds.append(time.perf_counter() - started)
    return float(array.nbytes / statistics.median(seconds))


def alternate(files: Mapping[str, Path], runs: int) -> dict[tuple[str, str], list[float]]:
    """Each run's figures, by figure and file."""
    figures = defaultdict(list)
    for _ in range(runs):
        for name, path in files.items():
            speed = measure([sys.executable, __file__, path], sampled=False).data
            for key in _FIGURES:
                figures[key, name].append(speed[key])
    return figures


def compare(
    bench: Bench, files: Mapping[str, Path], *, runs: int, decode: float, table_bytes: int
) -> None:
    """`files` has "edgemake" and "export_llm". A token reads all but `table_bytes` of ours."""
    figures = alternate(files, runs)
    medians = {pair: statistics.median(values) for pair, values in figures.items()}
    bounds = ({"least": decode}, {"least": 1.1}, {"most": 1.0})
    for (key, (what, unit)), bound in zip(_FIGURES.items(), bounds, strict=True):
        for name in files:
            bench.note(f"{what}, {name}", spread(figures[key, name], unit))
        ratio = medians[key, "edgemake"] / medians[key, "export_llm"]
        bench.target(f"{what} against export_llm's", ratio, **bound)
    per_token = files["edgemake"].stat().st_size - table_bytes
    read, most = per_token * medians["decode_tokens_per_s", "edgemake"], _bandwidth()
    bench.note("decoding reads weights at", f"{read / 1e9:.1f} of {most / 1e9:.1f} GB/s")


def deeper(bench: Bench, files: Mapping[str, Path]) -> None:
    """Attention's share of a step grows with the text before it."""
    ((what, speeds),) = race(bench, files, 1024, [896], prefill=False).items()
    ratio = speeds["edgemake"] / speeds["export_llm"]
    bench.target(f"{what}, against export_llm's", ratio, least=1.3)


def run(bench: Bench) -> None:
    checkpoint, store = bench.smollm2(), bench.folder()
    files = {"export_llm": bench.export_llm(checkpoint).model}
    if second := bench.optimum(checkpoint):
        files["optimum-executorch"] = second.model
    recipes = {
        "edgemake": PEERS_SCHEME,
        "tied table stored once": ("quant=8da4w",),
        "no decode path": (*PEERS_SCHEME, "backend.decode_path=false"),
        "int8 KV cache": (*PEERS_SCHEME, "backend.kv_cache_bits=8"),
    }
    for name, overrides in recipes.items():
        built = bench.edgemake("build", "smollm2", *overrides, "--out", bench.folder(), store=store)
        files[name] = Path(built.data["model"])
    compare(bench, files, runs=21, decode=1.3, table_bytes=49152 * 576)
    pair = {name: files[name] for name in ("export_llm", "edgemake")}
    deeper(bench, pair)
    for name, path in pair.items():
        command = [sys.executable, Path(__file__).with_name("operators.py"), path]
        bench.note(f"a step, {name}", measure(command, sampled=False).stdout)


if __name__ == "__main__":
    from edgemake.evaluate.speed import measure_speed
    from edgemake.runtime.open import running

    with running(path := Path(sys.argv[1])):
        speed = measure_speed(path, None)
    print(json.dumps(asdict(speed)))
