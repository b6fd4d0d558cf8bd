"""Embeddings and speech against optimum-executorch: a cold build, and the file's speed.

Both files have 8-bit matrices, and run in turns in the same runtime. optimum-executorch 1.1
cannot export SmolVLM, whose vision encoder has a loop that depends on its data.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import optimum_peer
from harness import Bench, measure, spread

_BUILDS, _ROUNDS, _STEPS = 3, 5, 40
_EMBEDDER = Path(__file__).with_name("optimum_embedder.py")
_SIDE_FILES = ["*.json", "*.txt", "model.safetensors"]


def _embed(module: Any) -> None:
    """Ten texts of 128 tokens."""
    ids = np.arange(1000, 1128)[None]
    for _ in range(10):
        module.forward([ids, np.ones_like(ids)])


def _transcribe(module: Any) -> None:
    """A window of 30 s, and 40 tokens."""
    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    (encoded,) = module.run_method("encoder", [features])
    for position in range(_STEPS):
        module.run_method("text_decoder", [np.array([[50258]]), encoded, np.array([position])])


@dataclass(frozen=True)
class Race:
    settings: str  # optimum's
    work: Callable[[Any], None]


RACES = {
    "minilm": Race("--task fill-mask --qlinear 8da8w --qembedding 8w", _embed),
    # With --qembedding it fails on the table of positions.
    "whisper-tiny": Race(
        "--task automatic-speech-recognition --qlinear 8da8w --qlinear_encoder 8da8w", _transcribe
    ),
}


def _checkpoint(recipe: str) -> Path:
    from huggingface_hub import snapshot_download

    from edgemake.recipe.compose import compose

    source = compose(recipe).recipe.source
    name = source.uri.removeprefix("hf://")
    return Path(snapshot_download(name, revision=source.revision, allow_patterns=_SIDE_FILES))


def _seconds(work: Callable[[Any], None], *models: Path) -> list[list[float]]:
    from edgemake.runtime.native import load_program, native_output

    modules, seconds = [*map(load_program, models)], [list[float]() for _ in models]
    with native_output():
        for _ in range(1 + _ROUNDS):
            for module, own in zip(modules, seconds, strict=True):
                start = time.perf_counter()
                work(module)
                own.append(time.perf_counter() - start)
    return [own[1:] for own in seconds]  # the first round loads the methods


def race(bench: Bench, recipe: str, environment: Path) -> None:
    checkpoint, folder, builds = _checkpoint(recipe), bench.folder(), []
    export = ["export", "executorch", "--recipe", "xnnpack", *RACES[recipe].settings.split()]
    places = ["--model", checkpoint, "--output_dir", folder]
    script = _EMBEDDER if recipe == "minilm" else environment / "bin/optimum-cli"
    peer = measure([environment / "bin/python", script, *export, *places], sampled=False)
    source = f"source.uri={checkpoint}", "source.revision=null"
    for out in [bench.folder() for _ in range(_BUILDS)]:
        done = bench.edgemake("build", recipe, *source, "--out", out, store=bench.folder())
        builds.append(done.seconds)
    models = out / "model.pte", folder / "model.pte"
    ours, theirs = _seconds(RACES[recipe].work, *models)
    for name, built, model, ran in [
        ("edgemake", builds, models[0], ours),
        ("optimum", [peer.seconds], models[1], theirs),
    ]:
        size = f"{model.stat().st_size / 1e6:.1f} MB"
        bench.note(f"{recipe}, {name}", f"{spread(built, 's')}; {size}; runs in {spread(ran, 's')}")
    bench.target(f"{recipe} builds faster by", peer.seconds / statistics.median(builds), least=5)
    faster = statistics.median(theirs) / statistics.median(ours)
    bench.target(f"{recipe} runs faster by", faster, least=1)


def run(bench: Bench) -> None:
    environment = optimum_peer.install(bench.folder())
    for recipe in RACES:
        race(bench, recipe, environment)
