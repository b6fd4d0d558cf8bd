"""The cost of composing: a build with nothing to do, planning a sweep, and refusing a recipe."""

import statistics
import subprocess
import sys
import time

from harness import Bench, measure, spread

_HOSTILE = {
    "size": "#" * 1_000_001,
    "nesting": "params: " + "[" * 900_000,
    "many aliases": "a0: &a0 [x, x]\n"
    + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
    "aliases of 10 GB": f"params:\n  a: &a {'x' * 500_000}\n  b: [{'*a,' * 20_000}]\n",
    "references": "params:\n  a0: xxxxxxxx\n"
    + "".join(f"  a{i + 1}: {f'${{params.a{i}}}' * 20}\n" for i in range(9)),
}


def _refusals(bench: Bench) -> None:
    capped = ["sh", "-c", 'ulimit -d 500000 && exec "$@"', "sh", sys.executable, "-m", "edgemake"]
    for name, text in _HOSTILE.items():
        (bench.work / "hostile.yaml").write_text(text)
        start = time.perf_counter()
        done = subprocess.run(
            [*capped, "check", "hostile.yaml"], cwd=bench.work, capture_output=True
        )
        seconds = time.perf_counter() - start
        assert done.returncode == 2 and b"hostile.yaml" in done.stderr, done.stderr
        bench.target(f"refusing {name} within 0.5 GB, s", seconds, most=1)


def run(bench: Bench) -> None:
    _refusals(bench)
    source, store = [f"source.uri={bench.smollm2()}", "source.revision=null"], bench.folder()

    def timed(what: str, *words: str, runs: int, most: float) -> list[dict]:
        command = [sys.executable, "-m", "edgemake", *words, *source, "--json"]
        done = [
            measure(command, {"EDGEMAKE_CACHE": store}, bench.work, sampled=False)
            for _ in range(runs + 1)  # the first fills the store
        ][1:]
        seconds = [each.seconds for each in done]
        bench.note(what, spread(seconds, "s"))
        bench.target(f"{what}, s", statistics.median(seconds), most=most)
        return [each.data for each in done]

    for built in timed("a build with nothing to do", "build", "smollm2", runs=9, most=1):
        assert {stage["status"] for stage in built["stages"]} == {"cached"}
    axes = "quant.method=rtn,mse", "quant.group_size=32,64", "export.context_length=range(64,314)"
    planning = "sweep", "smollm2", *axes, "--dry-run"
    for swept in timed("planning 1,000 points", *planning, runs=3, most=15):
        assert swept["stages"]["verify"] == 1000
