"""Cold builds of today's families at their true shapes, against the peer that builds each."""

import shutil
import statistics
from pathlib import Path

import runtime
from harness import Bench, spread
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
        speeds = runtime.decode_speeds({"edgemake": model, "peer": peer.model}, depth=8, runs=7)
        for name, values in speeds.items():
            bench.note(f"{shape}: decode, {name}", spread(values, "tok/s"))
        mine, theirs = map(statistics.median, speeds.values())
        bench.target(f"{shape}: decode against the peer's", mine / theirs, least=1)
    shutil.rmtree(checkpoint)


def run(bench: Bench) -> None:
    for shape in _PEERS:
        _race(bench, shape)
