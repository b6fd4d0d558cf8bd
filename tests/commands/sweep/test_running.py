"""What a sweep runs and what it survives, on .bin files and from an empty store."""

import cProfile
import json
import pstats
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from edgemake.build import stages
from edgemake.commands.sweep.sweeping import sweep
from edgemake.engine.pool import Worker
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError

UNMEASURED = ("eval=none", "sweep.speed_runs=0", "sweep.best=size_mb")

QUANTIZED_ONCE = {"quantize": 1, "verify-weights": 1}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def run(flat_model, tmp_path, store):
    def run(*words, base=UNMEASURED, **options):
        model = [f"source.uri={flat_model}", "backend=llama2c", "quant=q8_0"]
        named = {word.partition("=")[0] for word in words}
        fixed = [word for word in (*model, *base) if word.partition("=")[0] not in named]
        options = {"out": tmp_path / "out", "root": tmp_path, "store": store} | options
        return sweep(None, [*fixed, *words], **options)

    return run


def statuses(swept):
    return [point.status for point in swept.points]


def at_start_of(title, action, monkeypatch):
    original = Worker.run

    def run(worker, call, report):
        if call.title == title:
            action(worker)
        return original(worker, call, report)

    monkeypatch.setattr(Worker, "run", run)


def test_shared_stages_run_once_and_an_added_value_builds_only_its_points(run, capsys):
    measured = ("eval.tokens=64", "sweep.sensitivity=0", "launcher.workers=1")
    first = run("quant.group_size=16,32", "export.context_length=64,128", base=measured)
    assert statuses(first) == ["built"] * 4
    counts = {"quantize": 2, "link": 4, "verify": 4, "eval": 4, "speed": 4, "eval-float": 1}
    assert {name: first.stages[name] for name in counts} == counts
    assert first.disk_bytes > sum(point.metrics["size_mb"] for point in first.points) * 1e6

    events = re.findall(r"^\[\d+/\d+\] (\S+).*: (started|done)", capsys.readouterr().err, re.M)
    assert events[-8:] == [("speed", "started"), ("speed", "done")] * 4

    more = run("quant.group_size=16,32,64", "export.context_length=64,128", base=measured)
    assert more.stages == QUANTIZED_ONCE | {"link": 2, "verify": 2, "eval": 2, "speed": 2}
    assert [point.sha256 for point in more.points[:4]] == [point.sha256 for point in first.points]


def test_points_that_come_to_one_artifact_are_built_once(run):
    swept = run("quant.group_size=32", "gates.max_size_mb=0.01,5,6")
    assert (swept.stages["link"], swept.stages["verify"]) == (1, 1)
    assert [point.same_as for point in swept.points] == [None, 1, 1]
    assert [point.excluded for point in swept.points] == [("gates.max_size_mb",), (), ()]
    assert (swept.choice.point, swept.exit_status) == (2, 0)


def test_a_killed_point_stops_no_other_and_is_built_next_time(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        at_start_of("quantize (point 2)", Worker.kill, patch)
        swept = run("quant.group_size=16,32,64")
    assert (statuses(swept), swept.exit_status) == (["built", "failed", "built"], 1)
    assert swept.choice.point == 3
    written = json.loads((tmp_path / "out" / "results.json").read_text())["points"][1]
    assert written["status"] == "failed" and "was killed" in written["problems"][-1]["message"]
    assert "was killed" in (tmp_path / "out" / "results.csv").read_text()

    again = run("quant.group_size=16,32,64")
    assert (again.exit_status, again.stages) == (
        0,
        QUANTIZED_ONCE | {"link": 1, "verify": 1, "loss": 1},
    )


def test_an_interrupted_sweep_resumes(run, tmp_path, monkeypatch):
    def interrupt(worker):
        raise KeyboardInterrupt

    words = ("quant.group_size=8,16,32,64", "launcher.workers=1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_start_of("quantize (point 3)", interrupt, patch)
        run(*words)
    assert not (tmp_path / "out").exists()
    resumed = run(*words)
    assert statuses(resumed) == ["built"] * 4 and resumed.stages["quantize"] == 2


def test_groups_and_sources_are_swept_and_each_points_overrides_build_it(
    run, flat_model, tmp_path, store
):
    swept = run("quant=none,q8_0,8da4w", f"source.uri={flat_model},{tmp_path / 'absent'}")
    assert statuses(swept) == ["built", "invalid", "built", "invalid", "invalid", "invalid"]
    assert (swept.choice.point, swept.exit_status) == (3, 0)
    point = swept.points[0]
    built = stages.build(None, point.overrides, out=tmp_path / "one", root=tmp_path, store=store)
    ran = {(stage.stage, stage.label) for stage in built.stages if stage.status != "cached"}
    assert ran == {("usage", ""), ("reference", "reply"), ("usage", "reply")}  # only for USAGE.md
    assert built.manifest["outputs"]["model.bin"]["sha256"] == point.sha256


def test_when_nothing_meets_the_constraints_no_recipe_is_left(run, tmp_path):
    assert run("quant.group_size=32,64").recipe_file.exists()
    swept = run("quant.group_size=32,64", where=["size_mb<0.01"])
    assert (swept.exit_status, swept.choice.point, swept.recipe_file) == (3, None, None)
    assert not (tmp_path / "out" / "best.yaml").exists()
    assert "skipped have at least 0.1" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "options", "says"),
    [
        (["quant.group_sise=32,64"], {}, "quant.group_size"),
        (["quant.group_size=48,40"], {}, "quant.group_size is 40"),
        (["quant.group_size=32,64"], {"best": "size"}, "size_mb"),
        (["quant.group_size=32,64"], {"best": "kl"}, "scoring is turned off"),
        (["quant.group_size=32,64"], {"where": ["size_mb<=100MB"]}, "no unit"),
        (["quant.group_size=32,64"], {"where": "decode_tokens_per_s>5"}, "speed_runs is 0"),
        (["quant.group_size=32,64"], {"save": "../up"}, "cannot name a recipe"),
        (["quant.group_size=32,64"], {"save": "mine"}, "which it did not write"),
        (["quant.group_size=range(1,2002)"], {}, "2,001 points, and the limit is 2,000"),
    ],
)
def test_a_sweep_that_cannot_succeed_is_refused_before_it_starts(
    run, tmp_path, store, words, options, says
):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "mine.yaml").write_text("quant: none\n")
    with pytest.raises(InputError) as caught:
        run(*words, **options)
    assert says in str(caught.value)
    assert not (tmp_path / "out").exists() and not list(store.home.glob("entries/*"))


def test_a_folder_of_other_results_is_not_written_over(run, tmp_path):
    (tmp_path / "results.json").write_text("[1]")
    with pytest.raises(InputError, match="results.json is in the way"):
        run("quant.group_size=32,64", out=tmp_path)
    assert (tmp_path / "results.json").read_text() == "[1]"


def test_results_hold_no_credentials_and_are_strict_json(run, tmp_path):
    url = "https://me:hunter2@host.invalid/a"
    swept = run(f"metadata.extra={{}},{{url:'{url}'}}", "gates.max_size_mb=inf,5")
    assert "built" in statuses(swept)
    for name in ("results.json", "results.csv", "report.html"):
        assert "hunter2" not in (tmp_path / "out" / name).read_text()
    json.loads((tmp_path / "out" / "results.json").read_text(), parse_constant=pytest.fail)


def test_a_sweep_too_large_for_the_disk_is_refused(run, store, monkeypatch):
    needed = run("quant.group_size=16,32,64", dry_run=True).disk_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(EdgemakeError, match="the disk is full"):
        run("quant.group_size=16,32,64")
    assert not list(store.home.glob("entries/*"))


def test_planning_ten_times_the_points_makes_ten_times_the_calls(run, tmp_path, store):
    def calls(count):
        with cProfile.Profile() as profile:
            swept = run(f"export.context_length=range(64,{64 + count})", dry_run=True)
        assert swept.stages["link"] == count and swept.stages["quantize"] == 1
        return pstats.Stats(profile).total_calls

    _, two, twenty, two_hundred = map(calls, (2, 2, 20, 200))
    assert (two_hundred - twenty) / 180 < 1.1 * (twenty - two) / 18
    assert not (tmp_path / "out").exists() and not list(store.home.glob("entries/*"))


def test_a_busy_machine_is_in_the_report_for_as_long_as_its_speeds_are(run, tmp_path):
    def warned():
        run("quant.group_size=16,32", base=("eval=none", "sweep.best=size_mb"))
        return "cores busy while speeds" in (tmp_path / "out" / "report.html").read_text()

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            assert warned()
        finally:
            other.kill()
    assert warned()


def test_a_share_is_not_limited_as_a_percentage(run):
    with pytest.raises(InputError, match="write 90% as 0.9"):
        run("quant.group_size=16,32", base=(), where=["top1<=90"])


def test_a_point_that_is_sure_to_be_too_large_is_not_built(run, tmp_path):
    every = run("quant=q8_0,none", store=Store(tmp_path / "other"))
    small, large = (point.metrics["size_mb"] for point in every.points)
    where = [f"size_mb<={small}"]
    swept = run("quant=q8_0,none", where=where)
    assert statuses(swept) == ["built", "skipped"] and swept.stages["link"] == 1
    assert (swept.choice.point, swept.exit_status) == (1, 0)
    stored = json.loads((tmp_path / "out/results.json").read_text())["points"][1]
    assert small < stored["least_size_mb"] <= large and stored["excluded"] == where
    assert "skipped: at least" in (tmp_path / "out/report.html").read_text()
    assert statuses(run("quant=q8_0,none", where=where, build_all=True)) == ["built", "built"]
    assert statuses(run("quant=q8_0,none", where=[f"size_mb<={large}"])) == ["built", "built"]


def test_a_file_that_stores_equal_layers_once_is_not_taken_for_too_large(run, tiny_llama, tmp_path):
    from safetensors.numpy import load_file, save_file

    path = shutil.copytree(tiny_llama, tmp_path / "repeated") / "model.safetensors"
    tensors = load_file(path)
    save_file({n: tensors[re.sub(r"layers\.\d", "layers.0", n)] for n in tensors}, path)
    words = (f"source.uri={path.parent}", "backend=xnnpack", "quant=none", "verify.enabled=false")
    size = run(*words, "export.context_length=8,16").points[1].metrics["size_mb"]
    swept = run(*words, "export.context_length=8,16", where=[f"size_mb<={size}"])
    assert size < path.stat().st_size / 1e6 and statuses(swept) == ["built", "built"]
