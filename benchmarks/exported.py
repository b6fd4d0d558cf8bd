"""Both routes against the plain script of torch.export, torchao and ExecuTorch's partitioner.

Each build starts from an empty store, and edgemake's includes verification. The files have the
same scheme, and run in turns in the same runtime.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

from harness import Bench, measure, spread

_PLAIN = Path(__file__).with_name("plain_export.py")
_TEXT, _PICTURES = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "microsoft/resnet-50",
)
_ROUNDS, _CALLS, _SAMPLES = 9, 5, 32


def _checkpoint(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _milliseconds(models: dict[str, Path], inputs: list[np.ndarray]) -> dict[str, list[float]]:
    from edgemake.runtime.native import load_program, native_output

    modules = {name: load_program(path) for name, path in models.items()}
    found: dict[str, list[float]] = {name: [] for name in models}
    with native_output():
        for _ in range(1 + _ROUNDS):
            for name, module in modules.items():
                start = time.perf_counter()
                for _ in range(_CALLS):
                    module.forward(inputs)
                found[name].append(1e3 * (time.perf_counter() - start) / _CALLS)
    return {name: times[1:] for name, times in found.items()}  # the first round loads the method


def race(bench: Bench, name: str, routes: list[str], call: list, samples: Path | None) -> None:
    checkpoint, title = _checkpoint(name), name.partition("/")[2].partition("-")[0]
    models = {"plain": bench.folder() / "model.pte"}
    command = [sys.executable, _PLAIN, checkpoint, models["plain"], *filter(None, [samples])]
    seconds = {"plain": measure(command, sampled=False).seconds}
    scheme = ["quant=8a8w", f"source.inputs={samples}"] if samples else ["quant=8da8w"]
    for route in routes:
        out, store = bench.folder(), {"EDGEMAKE_CACHE": bench.folder()}
        build = ["-m", "edgemake", "build", f"source.uri={checkpoint}", f"export.route={route}"]
        build += [*scheme, "--out", out]
        seconds[route] = measure([sys.executable, *build], store, bench.work, sampled=False).seconds
        models[route] = out / "model.pte"
        again = measure([sys.executable, "-X", "importtime", *build], store, bench.work)
        of_torch = sum(line.split("|")[-1].strip() == "torch" for _, line in again.log)
        bench.target(f"{title}, {route}, unchanged: imports of torch", of_torch, most=0)
    times = _milliseconds(models, call)
    for route, model in models.items():
        built = f"{seconds[route]:.1f} s (one run); {model.stat().st_size / 1e6:.1f} MB"
        bench.note(f"{title}, {route}", f"{built}; a call takes {spread(times[route], 'ms')}")
    if "family" in routes:
        bench.target(
            f"{title}, family, builds faster by", seconds["plain"] / seconds["family"], least=8
        )
    bench.target(
        f"{title}, exported, builds slower by", seconds["exported"] / seconds["plain"], most=1.3
    )
    for route in routes:
        faster = statistics.median(times["plain"]) / statistics.median(times[route])
        bench.target(f"{title}, {route}, runs faster by", faster, least=1)


def run(bench: Bench) -> None:
    ids = np.arange(1000, 1128)[None]
    race(bench, _TEXT, ["family", "exported"], [ids, np.ones_like(ids)], None)
    # Only times are compared, so any values serve as samples.
    pixels = np.random.default_rng(0).random((_SAMPLES, 3, 224, 224), np.float32)
    np.savez(samples := bench.folder() / "samples.npz", pixel_values=pixels)
    race(bench, _PICTURES, ["exported"], [pixels[:1]], samples)
