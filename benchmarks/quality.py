"""Size, KL, speed and build time of each quantization method on the real SmolLM2."""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import runtime
from harness import Bench, spread

CODE = Path(argparse.__file__)  # the second text: Python from the standard library


@dataclass(frozen=True)
class Config:
    overrides: tuple[str, ...]
    most_mb: float | None = None
    most_kl: float | None = None

    @property
    def name(self) -> str:
        return " ".join(self.overrides) or "default"


CONFIGS = (
    Config(("quant=best", "quant.budget_mb=92"), 92, 0.06),
    Config(("quant=best", "quant.budget_mb=105"), 105, 0.035),
    Config(("quant=8da4w",), 92, 0.18),
    Config(("quant=8da4w", "backend.kv_cache_bits=16")),
    Config(("quant=8da4w", "backend.kv_cache_bits=8")),
    Config(("quant.method=rtn",)),
    Config(("quant=8da4w", "quant.classifier.bits=4")),
    Config(("quant.method=gptq",)),
    Config((), 137, 0.05),
)


def build(bench: Bench, config: Config) -> Path:
    peer, store = bench.export_llm(bench.smollm2()).run.seconds, bench.folder()
    arguments = ("build", "smollm2", *config.overrides, "--out", bench.folder())
    built = bench.edgemake(*arguments, store=store)
    shutil.rmtree(store)
    model = Path(built.data["model"])
    size, peak = model.stat().st_size / 1e6, built.peak_bytes / 1e9
    bench.note(config.name, f"{size:.1f} MB in {built.seconds:.0f} s, {peak:.2f} GB (one run)")
    if config.most_mb:
        bench.target("  MB", size, most=config.most_mb)
        bench.target("  time against export_llm's", built.seconds / peer, most=1)
    return model


def time_decoding(bench: Bench, models: dict[Config, Path]) -> None:
    figures = runtime.alternate({config.name: path for config, path in models.items()}, runs=3)
    for config in models:
        speeds = figures["decode_tokens_per_s", config.name]
        bench.note(f"{config.name}: decode", spread(speeds, "tok/s"))


def score(bench: Bench, config: Config, model: Path, store: Path) -> None:
    """On the shipped file, a token a call."""

    def quality(text: Path | None) -> Any:
        measure = ("--tokens", 4096, "--window", 512, *(("--text", text) if text else ()))
        return bench.edgemake("eval", model, *measure, "--no-speed", store=store).data["quality"]

    found = quality(bench.text)
    bench.note(f"{config.name}: KL", "{kl} ± {kl_error}, perplexity {perplexity}".format(**found))
    bench.note("  on code", "{kl} ± {kl_error}".format(**quality(CODE)))
    if config.most_kl and bench.text:  # the limits are for WikiText-2's test split
        bench.target("  KL", found["kl"], most=config.most_kl)


def run(bench: Bench) -> None:
    models, store = {config: build(bench, config) for config in CONFIGS}, bench.folder()
    time_decoding(bench, models)
    for config, model in models.items():
        score(bench, config, model, store)
