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
_TARGETS = {after(0): 1.3, after(896): 1.4, after(3968): 1.6, PREFILL: 1.25}
_WINDOW, _WINDOWS = 512, 8


def _gguf(bench: Bench, checkpoint: Path) -> Path:
    llama_cpp_peer.write_gguf(checkpoint, path := bench.folder() / "f16.gguf")
    return path


def _build(bench: Bench, checkpoint: Path, store: Path, *overrides: str) -> Path:
    """Other benchmarks verify these builds."""
    arguments = (f"source.uri={checkpoint}", "verify.enabled=false", "quant=8da4w", *overrides)
    done = bench.edgemake("build", *arguments, "--out", bench.folder(), store=store)
    return Path(done.data["model"])


def files(bench: Bench, checkpoint: Path, *overrides: str, half: bool = False) -> dict[str, Path]:
    store = bench.folder()
    found = {
        "llama.cpp": llama_cpp_peer.quantize(_gguf(bench, checkpoint), "Q4_0", {}),
        "edgemake": _build(bench, checkpoint, store, *overrides),
    }
    if half:
        small = (*overrides, "backend.kv_cache_bits=16")
        found["fp16 cache"] = _build(bench, checkpoint, store, *small)
    return found


def speed(bench: Bench, paths: dict[str, Path], context: int, *, held: bool = False) -> None:
    depths = [depth for depth in (0, 896, 3968) if depth < context]
    for what, speeds in race(bench, paths, context, depths).items():
        ratio, name = speeds["edgemake"] / speeds["llama.cpp"], f"{what}, against llama.cpp's"
        bench.target(name, ratio, least=_TARGETS[what]) if held else bench.note(
            name, f"{ratio:.2f}"
        )
        if small := speeds.get("fp16 cache"):
            bench.target("  the fp16 cache against ours", small / speeds["edgemake"], least=0.9)


@torch.inference_mode()
def quality(bench: Bench, checkpoint: Path, text: Path) -> None:
    """On the windows that `quality` scores. The importance matrix is from later ones."""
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


def run(bench: Bench) -> None:
    small = bench.smollm2()
    bench.note("SmolLM2-135M", "")
    speed(bench, files(bench, small, *_LONG, half=True), 4096, held=True)
    if bench.text:
        quality(bench, small, bench.text)
    bench.note("SmolLM2-360M", "")
    speed(bench, files(bench, checkpoints.smollm2("360M"), *_LONG), 4096)
    bench.note("TinyLlama's shape", "")
    speed(bench, files(bench, bench.random_model("tinyllama")), 1024)
