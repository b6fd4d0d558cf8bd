"""Cold builds of today's families at their true shapes, against the peer that builds each."""

import shutil
from pathlib import Path

from depth import after, race
from harness import Bench
from scale import build

_PEERS = {
    "gemma3-1b": Bench.optimum,
    "qwen3_5-0_8b": Bench.export_llm,
    "lfm2-1_2b": Bench.export_llm,
}


def _race(bench: Bench, shape: str) -> None:
    checkpoint, store = bench.random_model(shape), bench.folder()
    ours = build(bench, checkpoint, store)
    shutil.rmtree(store)
    model = Path(ours.data["model"])
    bench.note(shape, f"{ours.seconds:.1f} s, {model.stat().st_size:,} bytes (one run)")
    bench.target(f"{shape}: GB", ours.peak_bytes / 1e9, most=2)
    if peer := _PEERS[shape](bench, checkpoint):
        bench.target(f"{shape}: times faster", peer.run.seconds / ours.seconds, least=10)
        files = {"edgemake": model, "peer": peer.model}
        mine, theirs = race(bench, files, 1024, [8], prefill=False)[after(8)].values()
        bench.target(f"{shape}: decode against the peer's", mine / theirs, least=1)
    shutil.rmtree(checkpoint)


def run(bench: Bench) -> None:
    for shape in _PEERS:
        _race(bench, shape)
