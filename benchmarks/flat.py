"""Writing llama2.c's v0 and v2 from a TinyLlama-shaped checkpoint, against transformers.

Each side is a process of its own, timed with its imports. "Writing" goes from the checkpoint to the
file, as the peer does. A whole build also hashes its input and output, verifies, and publishes.
"""

import os
import shutil
import statistics
import sys
from pathlib import Path
from typing import BinaryIO

from harness import Bench, Run, measure, spread

_RUNS, _GROUP, _CONTEXT = 3, 32, 2048
_OVERRIDES = {"v0": ["quant=none"], "v2": ["quant=q8_0", f"quant.group_size={_GROUP}"]}
_ATTENTION = [f"self_attn.{kind}_proj" for kind in "qkvo"]
_FFN = [f"mlp.{kind}_proj" for kind in ("gate", "down", "up")]


def _overrides(checkpoint: Path, version: str) -> list[str]:
    common = [f"source.uri={checkpoint}", "backend=llama2c", f"export.context_length={_CONTEXT}"]
    return common + _OVERRIDES[version]


def _quiet(done: int, total: int) -> None:
    """Takes a stage's progress."""


def by_edgemake(checkpoint: Path, version: str, out: Path) -> None:
    """The functions of the quantize and link stages, without the store around them."""
    from edgemake.backends.flat.link import link
    from edgemake.backends.flat.steps import FlatTarget
    from edgemake.checkpoint.load import read_model
    from edgemake.engine.step import Job
    from edgemake.formats.flat.constants import STOCK
    from edgemake.formats.flat.layout import V0, V2, Header
    from edgemake.graph.layout import Format
    from edgemake.quant.stage import quantize, rounding_step

    files = {path.name: path for path in checkpoint.iterdir()}
    s, threads = read_model(files, {}).spec, os.cpu_count() or 1
    sizes = (s.dim, s.hidden_dim, s.n_layers, s.n_heads, s.n_kv_heads, s.vocab_size, _CONTEXT)
    header = Header(V0, *sizes, s.tied)
    if version == "v2":
        header = Header(V2, *sizes, s.tied, _GROUP)
        layout = {name: Format(8, _GROUP) for name, shape in s.shapes().items() if shape[1:]}
        quantize(
            Job(
                rounding_step(s, layout, "rtn", {}).params,
                {"weights": files},
                {},
                out,
                _quiet,
                threads,
            )
        )
        files = {path.name: path for path in out.iterdir()}
    link(Job(FlatTarget(s, header, dict(STOCK)), {"tensors": files}, {}, out, _quiet, threads))


def by_transformers(checkpoint: Path, version: str, out: Path) -> None:
    """Loads the model in float32 and writes whole buffers, with no Python loop over values."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    state, config = model.state_dict(), model.config
    half = config.hidden_size // config.num_attention_heads // 2

    def write(file: BinaryIO, *names: str) -> None:
        for name in names:
            layers = [f"model.layers.{i}.{name}" for i in range(config.num_hidden_layers)]
            for key in [name] if f"{name}.weight" in state else layers:
                tensor = state[f"{key}.weight"]
                if key.endswith(("q_proj", "k_proj")):
                    tensor = tensor.view(-1, 2, half, tensor.shape[1]).transpose(1, 2)
                if version == "v0" or key.endswith("norm"):
                    file.write(tensor.contiguous().numpy().data)
                    continue
                groups = tensor.reshape(-1, _GROUP)
                scale = groups.abs().amax(1, keepdim=True) / 127
                file.write((groups / scale).round_().to(torch.int8).numpy().data)
                file.write(scale.numpy().data)

    before, after, table = "input_layernorm", "post_attention_layernorm", "model.embed_tokens"
    with (out / "model.bin").open("wb") as file:  # the header and the unused tables are left zero
        file.write(bytes(28 if version == "v0" else 256))
        if version == "v0":
            write(file, table, before, *_ATTENTION, after, *_FFN, "model.norm")
            file.write(bytes(2 * _CONTEXT * half * 4))
        else:
            write(file, before, after, "model.norm", table, *_ATTENTION, *_FFN)
        write(file, "lm_head")


def _side(bench: Bench, side: str, checkpoint: Path, version: str, size: int) -> Run:
    out = bench.folder()
    done = measure([sys.executable, __file__, side, checkpoint, version, out])
    if (written := (out / "model.bin").stat().st_size) != size:
        raise RuntimeError(f"{side} wrote {written} bytes, and a build {size}")
    shutil.rmtree(out)
    return done


def _build(bench: Bench, checkpoint: Path, version: str) -> tuple[Run, int]:
    folder = bench.folder()
    arguments = [*_overrides(checkpoint, version), "--out", folder / "out"]
    done = bench.edgemake("build", *arguments, store=folder / "store")
    size = (folder / "out/model.bin").stat().st_size
    shutil.rmtree(folder)
    return done, size


def run(bench: Bench) -> None:
    checkpoint = bench.random_model("tinyllama")
    for version in _OVERRIDES:
        runs: dict[str, list[Run]] = {"transformers": [], "writing": [], "whole build": []}
        for _ in range(_RUNS):
            built, size = _build(bench, checkpoint, version)
            runs["whole build"].append(built)
            runs["writing"].append(_side(bench, "edgemake", checkpoint, version, size))
            runs["transformers"].append(_side(bench, "transformers", checkpoint, version, size))
        seconds = {name: [each.seconds for each in found] for name, found in runs.items()}
        peaks = {name: max(each.peak_bytes for each in found) / 1e9 for name, found in runs.items()}
        for name in runs:
            bench.note(f"{version}, {name}", f"{spread(seconds[name], 's')}, {peaks[name]:.2f} GB")
        peer, writing, whole = map(statistics.median, seconds.values())
        bench.target(f"{version}: transformers / writing, in time", peer / writing, least=3)
        bench.note(f"{version}: transformers / whole build, in time", f"{peer / whole:.4g}")
        bench.target(f"{version}: whole build, peak GB", peaks["whole build"], most=1)


if __name__ == "__main__":
    write = by_edgemake if sys.argv[1] == "edgemake" else by_transformers
    write(Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
