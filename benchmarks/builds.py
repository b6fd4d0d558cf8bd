"""Whole builds of the real model, verification included, against one run of each peer."""

import shutil
import statistics
from collections import defaultdict
from pathlib import Path

from harness import PEERS_SCHEME, Bench, spread

_ROUNDS = 3
_FASTER = {
    "empty cache": 55,
    "new weights": 30,
    "another method": 120,
    "only metadata changed": 200,
    "nothing changed": 1500,
}


def _fine_tuned(checkpoint: Path, folder: Path) -> Path:
    from safetensors.torch import load_file, save_file

    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tensors = {name: t * 1.01 for name, t in load_file(checkpoint / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def run(bench: Bench) -> None:
    checkpoint = bench.smollm2()
    peer, tuned = bench.export_llm(checkpoint), _fine_tuned(checkpoint, bench.folder())
    seconds, peaks = defaultdict(list), []
    defaults = []
    for _ in range(_ROUNDS):
        arguments = ("build", "smollm2", "--out", bench.folder())
        defaults.append(bench.edgemake(*arguments, store=bench.folder()))
        store, out = bench.folder(), bench.folder()
        cases = [
            ("empty cache", out, []),
            *[("nothing changed", out, [])] * 3,
            ("only metadata changed", out.with_suffix(".1"), ["metadata.eos_ids=[0,2]"]),
            ("another method", out.with_suffix(".2"), ["quant.method=rtn"]),
            (
                "new weights",
                out.with_suffix(".3"),
                [f"source.uri={tuned}", "source.revision=null"],
            ),
        ]
        for case, folder, change in cases:
            arguments = ("build", "smollm2", *PEERS_SCHEME, *change, "--out", folder)
            done = bench.edgemake(*arguments, store=store)
            seconds[case].append(done.seconds)
            peaks.append(done.peak_bytes)
    for case, least in _FASTER.items():
        bench.note(case, spread(seconds[case], "s"))
        ratio = peer.run.seconds / statistics.median(seconds[case])
        bench.target(f"{case}: times faster", ratio, least=least)
    bench.note("the default scheme, empty cache", spread([run.seconds for run in defaults], "s"))
    bench.note("  its memory", spread([run.peak_bytes / 1e9 for run in defaults], "GB"))
    if second := bench.optimum(checkpoint):
        ratio = second.run.seconds / statistics.median(seconds["empty cache"])
        bench.note("empty cache: times faster than optimum", f"{ratio:.1f}")
    bench.note("most memory of any build", f"{max(peaks) / 1e9:.2f} GB")

    ours = out / "model.pte"
    bench.note("file", f"{ours.stat().st_size:,} bytes")
    bench.target(
        "size against export_llm's", ours.stat().st_size / peer.model.stat().st_size, most=1
    )
    text = ["--text", bench.text, "--tokens", 4096, "--window", 512] if bench.text else []
    scoring = ("--reference", "smollm2", "--no-speed", *text)

    def kl(model: Path) -> float:
        return float(bench.edgemake("eval", model, *scoring, store=store).data["quality"]["kl"])

    mine, theirs = kl(ours), kl(peer.model)
    bench.note("KL, ours and export_llm's", f"{mine:.4f}, {theirs:.4f}")
    bench.target("KL against export_llm's", mine / theirs, most=1.03)
    if second:
        bench.note("KL, optimum-executorch's", f"{kl(second.model):.4f}")
