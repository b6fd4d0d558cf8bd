"""A sweep of 24 points against one export_llm run, and how planning grows with the points."""

import contextlib
import io
import shutil
import statistics
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from edgemake.build import checking, stages
from edgemake.commands.sweep.sweeping import sweep
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Output
from edgemake.engine.store import Store
from edgemake.evaluate.steps import score_step
from edgemake.recipe.compose import compose
from edgemake.runtime.open import open_runner
from harness import Bench, Run, spread

GROUPS = "quant.group_size=32,64,96,192"
METHODS = "quant.method=rtn,mse"
WIDTHS = "quant.embedding.bits=4,8,32"
_REPEATS = 3


def _twin(bench: Bench, source: list[str], store: Store) -> None:
    """Score one point on the shipped file too, a token a call."""
    composed = compose("smollm2", [*source, "eval=quick", "quant.method=mse"], root=bench.work)
    checked = checking.check_recipe(composed, checking.load_model(composed, store))
    with Engine(store) as engine:
        plan = stages.plan(checked, engine)
        steps = replace(plan.program.steps, twin=None)
        slow = score_step(checked.target, plan.program.upstream, steps, composed.recipe.eval, None)
        assert plan.steps.evaluation
        outputs = engine.run([plan.steps.evaluation, slow])
    for name, task in (("the twin", plan.steps.evaluation), ("the shipped file", slow)):
        output = outputs[task]
        assert isinstance(output, Output)
        figures = "KL {kl} ± {kl_error}, perplexity {perplexity}".format(**output.result)
        bench.note(f"scored on {name}", figures)
    links = (outputs[task] for task in (plan.program.steps.twin, plan.program.link) if task)
    paths = [link.files["model.pte"].path for link in links if isinstance(link, Output)]
    every, last = map(open_runner, paths)
    tokens = list(range(100, 356))
    gap = abs(every.feed(tokens, 0, every=True)[-1:] - last.feed(tokens, 0)).max()
    bench.target("their logits after one prompt differ by", float(gap), most=0)


def _planning(bench: Bench, source: list[str]) -> None:
    """Dry runs in this process, so that start-up hides nothing. Each point is another program."""
    store = Store(bench.folder())

    def seconds(count: int) -> float:
        lengths = f"export.context_length=range(64,{64 + count // 4})"
        words = [*source, METHODS, "quant.group_size=32,64", lengths]
        start = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            planned = sweep("smollm2", words, dry_run=True, root=bench.work, store=store)
        assert planned.stages["verify"] == count
        return time.perf_counter() - start

    seconds(4)  # hashes the checkpoint
    times = {count: [seconds(count) for _ in range(_REPEATS)] for count in (100, 1000)}
    for count, runs in times.items():
        bench.note(f"planning {count:,} points", spread(runs, "s"))
    ratio = statistics.median(times[1000]) / statistics.median(times[100])
    bench.target("planning 1,000 points / 100", ratio, most=13)


def _last(run: Run, stage: str) -> float:
    return max(seconds for seconds, line in run.log if f"] {stage} " in line)


def run(bench: Bench) -> None:
    checkpoint = bench.smollm2()
    source = [f"source.uri={checkpoint}", "source.revision=null"]
    _planning(bench, source)
    peer, store = bench.export_llm(checkpoint).run.seconds, bench.folder()

    def swept(out: Path, *axes: str) -> Run:
        words = ["smollm2", *source, *axes, "eval.tokens=2048", "--where", "size_mb<=100"]
        return bench.edgemake("sweep", *words, "--all", "--out", out, store=store)

    out = bench.keep / "sweep"
    cold = swept(out, GROUPS, METHODS, WIDTHS)
    points, ran = cold.data["points"], Counter(cold.data["stages"])
    assert len({point["sha256"] for point in points}) == 24 == ran["verify"] == ran["eval"]
    stored = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    bench.note("24 points, empty cache", f"{cold.seconds:.0f} s, {cold.peak_bytes / 1e9:.2f} GB")
    phases = (f"{name} at {_last(cold, name):.0f} s" for name in ("compile", "eval", "speed"))
    bench.note("the last", ", ".join(phases))
    bench.note("disk", f"{stored / 1e9:.1f} GB; estimated {cold.data['disk_bytes'] / 1e9:.1f} GB")
    bench.note("report", str(out / "report.html"))
    bench.target("24 points: times faster", peer / cold.seconds, least=3)

    repeats = [swept(out, GROUPS, METHODS, WIDTHS) for _ in range(_REPEATS)]
    assert not any(each.data["stages"] for each in repeats)
    again = [each.seconds for each in repeats]
    bench.note("again", spread(again, "s"))
    bench.target("again / one export_llm", statistics.median(again) / peer, most=0.01)
    bench.target("again / the first sweep", statistics.median(again) / cold.seconds, most=0.01)

    # No other group size fits this model, so a row of the grid is given a second classifier.
    row = ("quant.group_size=32", METHODS, "quant.embedding.bits=8")
    more = swept(bench.folder(), *row, "quant.classifier.bits=8,4", "sweep.sensitivity=0")
    bench.note("2 points, then a value that adds 2", f"{more.seconds:.0f} s, {more.data['stages']}")
    bench.target("points verified for it", more.data["stages"]["verify"], most=2)
    _twin(bench, source, Store(store))
    shutil.rmtree(store)
