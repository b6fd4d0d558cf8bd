"""Speed and KL against llama.cpp, with the same threads. It needs `llama_cpp_peer`'s packages."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import checkpoints
import llama_cpp_peer
from depth import PREFILL, after, race
from edgemake.evaluate.scoring import compare
from edgemake.evaluate.statistics import mean_and_error
from harness import Bench

_LONG = ("export.context_length=4096", "export.prefill_chunk=512")  # llama.cpp's own chunk
_WINDOW, _WINDOWS = 512, 8
_MEASURES = (after(0), after(3968), PREFILL)
_FAST = {"VNNI": (1.3, 1.6, 2.0), "no VNNI": (1.0, 1.7, 1.0)}  # llama.cpp does better without it


def _gguf(bench: Bench, checkpoint: Path) -> Path:
    llama_cpp_peer.write_gguf(checkpoint, path := bench.folder() / "f16.gguf")
    return path


def _build(bench: Bench, *overrides: str, budget_mb: float | None = None) -> Path:
    """For 4,096 positions. RoPE's longer tables are added to the budget, so that the file has the
    weights that `quality` verifies and scores."""
    if budget_mb:
        short, long = (
            bench.edgemake("check", "smollm2", *more, store=bench.calibrated).data["file_bytes"]
            for more in ((), _LONG)
        )
        overrides += (f"quant.budget_mb={budget_mb + (long - short) / 1e6}",)
    arguments = ("smollm2", "verify.enabled=false", *_LONG, *overrides, "--out", bench.folder())
    return Path(bench.edgemake("build", *arguments, store=bench.calibrated).data["model"])


@torch.inference_mode()
def quality(bench: Bench, checkpoint: Path, text: Path) -> list[Path]:
    """Q4_0 and Q4_K_M, scored on `quality`'s windows. The importance matrix is from later ones."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(checkpoint).encode(text.read_text()[:100_000])
    scored, later = torch.tensor(ids[: 2 * _WINDOWS * _WINDOW]).view(2, _WINDOWS, _WINDOW)
    columns, source = llama_cpp_peer.importance(model, later), _gguf(bench, checkpoint)
    paths = [llama_cpp_peer.quantize(source, kind, columns) for kind in ("Q4_0", "Q4_K_M")]
    runners = {path: llama_cpp_peer.LlamaRunner(path, _WINDOW) for path in paths}
    rows: dict[Path, list[torch.Tensor]] = {path: [] for path in paths}
    for window in scored:
        expected = model(window[None, :-1]).logits[0]
        for path, runner in runners.items():
            logits = torch.from_numpy(runner.feed(window[:-1].tolist(), 0, every=True))
            rows[path].append(compare(logits, expected, window[1:])[:, 2])
    for path, found in rows.items():
        figures = "KL {:.4f} ± {:.4f}".format(*mean_and_error(torch.cat(found).numpy()))
        bench.note(f"llama.cpp's {path.stem}", f"{path.stat().st_size / 1e6:.1f} MB, {figures}")
    return paths


def _caches(bench: Bench) -> None:
    """The default fp16 cache is for memory, and may cost little speed."""
    files = {
        f"fp{bits} cache": _build(bench, "quant=8da4w", f"backend.kv_cache_bits={bits}")
        for bits in (16, 32)
    }
    for what, found in race(bench, files, 4096, (0, 3968)).items():
        bench.target(f"{what}, fp16 / fp32", found["fp16 cache"] / found["fp32 cache"], least=0.9)


def _larger(bench: Bench, name: str, checkpoint: Path, context: int) -> None:
    source = f"source.uri={checkpoint}", "source.revision=null"
    files = {
        "Q4_0": llama_cpp_peer.quantize(_gguf(bench, checkpoint), "Q4_0", {}),
        "8da4w": _build(bench, *source, "quant=8da4w", f"export.context_length={context}"),
    }
    depths = [depth for depth in (0, 896, 3968) if depth < context]
    for what, found in race(bench, files, context, depths).items():
        bench.note(f"{name}, {what}, 8da4w / Q4_0", f"{found['8da4w'] / found['Q4_0']:.2f}")


def run(bench: Bench) -> None:
    checkpoint = bench.smollm2()
    if bench.text:
        theirs = quality(bench, checkpoint, bench.text)
    else:
        source = _gguf(bench, checkpoint)
        theirs = [llama_cpp_peer.quantize(source, kind, {}) for kind in ("Q4_0", "Q4_K_M")]
    files = {path.stem: path for path in theirs} | {
        "fast": _build(bench, "quant=fast", budget_mb=92),
        "best, 92 MB": _build(bench, "quant=best", budget_mb=92),
        "best, 103.7 MB": _build(bench, "quant=best", budget_mb=103.7),
        "8da4w": _build(bench, "quant=8da4w"),
        "default": _build(bench),
    }
    speeds = race(bench, files, 4096, (0, 896, 3968))
    kind = "VNNI" if torch.cpu.get_capabilities().get("avx512_vnni") else "no VNNI"
    for what, least in zip(_MEASURES, _FAST[kind], strict=True):
        found = speeds[what]
        bench.target(f"{what}, fast / Q4_0 ({kind})", found["fast"] / found["Q4_0"], least=least)
        bench.target(f"{what}, best / Q4_K_M", found["best, 103.7 MB"] / found["Q4_K_M"], least=1.2)
    _caches(bench)
    _larger(bench, "SmolLM2-360M", checkpoints.smollm2("360M"), 4096)
    _larger(bench, "TinyLlama's shape", bench.random_model("tinyllama"), 1024)
