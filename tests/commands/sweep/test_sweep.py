"""What a sweep of real .pte files promises."""

import csv
import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest

from edgemake.build import checking, stages
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.evaluate.steps import score_step
from edgemake.recipe.compose import compose
from edgemake.runtime.open import open_runner
from projects import isolated_tools, run  # noqa: F401


def test_every_valid_point_is_built_scored_timed_and_compared(swept):
    points = swept.results["points"]
    assert [point["status"] for point in points] == ["built", "built", "invalid", "invalid"]
    rtn, mse = points[:2]
    assert mse["values"] == {"quant.group_size": 32, "quant.method": "mse"}
    assert rtn["sha256"] != mse["sha256"]
    for point in (rtn, mse):
        metrics = point["metrics"]
        assert metrics["scored_tokens"] == 254
        assert 0 < metrics["kl_error"] < metrics["kl"] < 1
        assert metrics["decode_tokens_per_s"] > 0
        assert "ExecuTorch" in point["scored_on"] and "ExecuTorch" in point["timed_on"]
        assert point["prompt"] and isinstance(point["sample"], str)
    best = min(rtn, mse, key=lambda point: point["metrics"]["kl"])
    assert best["front"] and swept.results["choice"]["point"] == best["number"]
    assert f"Best kl with size_mb<=1: point {best['number']}," in swept.done.stdout
    row = swept.done.stdout.splitlines()[best["number"]].split()
    assert row[:2] == [str(best["number"]), "*"] and row[-1] == "chosen"
    with (swept.out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["kl"]) for row in rows[:2]] == [p["metrics"]["kl"] for p in (rtn, mse)]


def test_invalid_points_and_the_disk_are_told_before_any_work(swept):
    before_work = swept.done.stderr.partition(": started")[0]
    assert "points 3, 4 invalid: quant.group_size is 48" in before_work
    assert "recipes/tiny.yaml:4" in before_work
    assert "2 of 4 points are valid" in before_work


def test_the_parts_of_the_chosen_point_account_for_its_kl(swept):
    chosen = swept.results["points"][swept.results["choice"]["point"] - 1]
    parts = chosen["sensitivity"]
    assert list(parts) == ["embedding", "layers.0", "layers.1", "layers.2", "classifier"]
    assert parts["embedding"] < min(parts["layers.0"], parts["classifier"]) / 10  # 8 bits, not 4
    assert sum(parts.values()) == pytest.approx(chosen["metrics"]["kl"], rel=0.3)


@pytest.mark.parametrize("recipe", ["chosen", "sweeps/tiny/best.yaml"])
def test_the_chosen_recipe_builds_from_the_cache(swept, edgemake, recipe):
    built = json.loads(edgemake("build", recipe, "--json", cwd=swept.root).stdout)
    assert {stage["status"] for stage in built["stages"]} == {"cached"}
    chosen = swept.results["points"][swept.results["choice"]["point"] - 1]
    assert (
        hashlib.sha256((swept.root / built["model"]).read_bytes()).hexdigest() == chosen["sha256"]
    )


def test_a_repeat_runs_nothing_imports_no_torch_and_writes_the_same_files(swept):
    def files():
        return {path: path.read_bytes() for path in swept.out.rglob("*") if path.is_file()}

    before = files()
    command = [sys.executable, "-X", "importtime", "-m", "edgemake", *swept.arguments, "--json"]
    done = subprocess.run(command, cwd=swept.root, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "edgemake.build.stages" in imported and not imported & {"torch", "executorch", "plotly"}
    assert json.loads(done.stdout)["stages"] == {}
    assert files() == before


def test_the_twin_scores_as_the_shipped_file_does(swept):
    composed, store = compose("tiny", ["eval=quick", "eval.tokens=256"], root=swept.root), Store()
    checked = checking.check_recipe(composed, checking.load_model(composed, store))
    with Engine(store, workers=1) as engine:
        plan = stages.plan(checked, engine)
        steps = replace(plan.program.steps, twin=None)
        slow = score_step(checked.target, plan.program.upstream, steps, composed.recipe.eval, None)
        assert plan.steps.evaluation.inputs["model"] is plan.program.steps.twin
        assert slow.inputs["model"] is plan.program.link
        outputs = engine.run([plan.steps.evaluation, slow])
    twin, shipped = outputs[plan.steps.evaluation], outputs[slow]
    for name in ("kl", "perplexity"):
        assert twin.result[name] == pytest.approx(shipped.result[name], rel=2e-3)
    one, other = (np.load(output.files["kl.npy"].path) for output in (twin, shipped))
    assert np.median(np.abs(one - other) / other) < 1e-2

    links = (plan.program.steps.twin, plan.program.link)
    every, last = (open_runner(outputs[task].files["model.pte"].path) for task in links)
    for length in (1, 7, 128):
        tokens = list(range(3, 3 + length))
        assert np.array_equal(every.feed(tokens, 0, every=True)[-1:], last.feed(tokens, 0))


def test_dvc_draws_the_plots(swept, tmp_path):
    from dvc.render.match import match_defs_renderers
    from dvc.repo import Repo

    run(tmp_path, "git", "init", "--quiet")
    Repo.init(str(tmp_path)).close()
    shutil.copytree(swept.out, tmp_path / "sweeps" / "tiny")

    with chdir(tmp_path), Repo() as repo:
        drawn = match_defs_renderers(repo.plots.show())
    assert not any(each.source_errors or each.definition_errors for each in drawn)
    charts = {each.renderer.name.rpartition("/")[2]: each.renderer for each in drawn}
    assert {name: len(chart.datapoints) for name, chart in charts.items()} == {
        "kl_by_size.json": 2,
        "kl_by_speed.json": 2,
        "kl_by_layer.json": 5,
    }
    assert all("vega" in chart.generate_html() for chart in charts.values())
