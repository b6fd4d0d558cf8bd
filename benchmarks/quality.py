"""Size, KL and build time of each way to quantize the real SmolLM2."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Bench

CODE = Path(argparse.__file__)  # the second text: Python from the standard library


@dataclass(frozen=True)
class Config:
    overrides: tuple[str, ...]
    most_mb: float | None = None
    most_kl: float | None = None  # on WikiText-2's test split
    faster: float = 1  # times, than export_llm builds


# They share a store. The first finds it empty, and the second finds the first's calibration.
CONFIGS = (
    Config(("quant=best", "quant.budget_mb=92"), 92, 0.055, faster=3),
    Config(("quant=best", "quant.budget_mb=103.7"), 103.7, 0.035, faster=6),
    Config(("quant=fast", "quant.budget_mb=92"), 92, 0.08),
    Config(("quant=8da4w",), 92, 0.18),
    Config((), 137, 0.012),
    Config(("quant.outlier_columns=0",)),
    Config(("quant=8da4w", "quant.method=rtn")),
    Config(("quant=8da4w", "quant.method=gptq")),
    Config(("quant=8da4w", "backend.kv_cache_bits=32")),
    Config(("quant=8da4w", "backend.kv_cache_bits=8")),
)


def run(bench: Bench) -> None:
    peer, store = bench.export_llm(bench.smollm2()).run.seconds, bench.calibrated

    def scored(model: Path, text: Path | None) -> Any:
        """On the shipped file, a token a call."""
        measure = ("--tokens", 4096, "--window", 512, *(("--text", text) if text else ()))
        return bench.edgemake("eval", model, *measure, "--no-speed", store=store).data["quality"]

    for config in CONFIGS:
        arguments = ("build", "smollm2", *config.overrides, "--out", bench.folder())
        built = bench.edgemake(*arguments, store=store)
        model = Path(built.data["model"])
        size, peak = model.stat().st_size / 1e6, built.peak_bytes / 1e9
        name = " ".join(config.overrides) or "default"
        bench.note(name, f"{size:.2f} MB in {built.seconds:.0f} s, {peak:.2f} GB (one run)")
        if config.most_mb:
            bench.target("  MB", size, most=config.most_mb)
        slow = (each for each in built.data["stages"] if each["seconds"] >= 5)
        bench.note("  stages", ", ".join("{stage} {seconds:.0f} s".format(**each) for each in slow))
        bench.target("  times faster than export_llm", peer / built.seconds, least=config.faster)
        found = scored(model, bench.text)
        bench.note("  KL", "{kl} ± {kl_error}, perplexity {perplexity}".format(**found))
        bench.note("  on code", "{kl} ± {kl_error}".format(**scored(model, CODE)))
        if bench.text and config.most_kl:
            bench.target("  KL", found["kl"], most=config.most_kl)
