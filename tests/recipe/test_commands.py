"""What a Hydra user types first."""

import json

import pytest
import yaml
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from edgemake.cli.main import main
from edgemake.recipe.compose import compose


def run(*words, status=0):
    done = CliRunner().invoke(main, [*map(str, words), "--verbose"], env={"EDGEMAKE_VERBOSE": ""})
    assert done.exit_code == status, done.output
    return done


def test_cfg_job_prints_a_recipe_and_resolve_fills_in_its_references(project, tmp_path):
    project(
        "m", "source: {uri: absent, revision: '1e5'}\neval:\n  window: ${export.context_length}"
    )
    words = ["m", "export.context_length=64", "launcher.workers=3"]
    for flags, window in (([], "${export.context_length}"), (["--resolve"], 64)):
        text = run("build", *words, "--cfg", "job", *flags).stdout
        assert yaml.safe_load(text)["eval"]["window"] == window
        project("again", text)
        assert compose("again").recipe == compose(words[0], words[1:]).recipe
    assert json.loads(run("build", "m", "-c", "job", "--json").stdout)["eval"]["tokens"] == 2048
    assert "add --cfg job" in run("build", "m", "--resolve", status=2).stderr
    assert not (tmp_path / "artifacts").exists()


@pytest.fixture
def flat(project, tiny_llama):
    text = f"backend: llama2c\nsource.uri: {tiny_llama}\nsweep.over: {{eval.tokens: [8, 16]}}\n"
    project("m", text + "backend.allow_constants: [bos_id, eos_ids]\nverify.enabled: false\n")


def test_multirun_builds_each_combination_as_a_single_build_would(flat, tmp_path):
    axes = ["quant=none,q8_0", "export.context_length=32,64"]
    assert "#3: quant=q8_0 export" in run("build", "m", "-m", *axes, "--dry-run").stdout
    assert not (tmp_path / "multirun").exists()
    jobs = json.loads(run("build", "m", "-m", *axes, "--json").stdout)["jobs"]
    folders = [f"quant={q},export.context_length={n}" for q in ("none", "q8_0") for n in (32, 64)]
    assert [job["built"]["out"] for job in jobs] == [f"{tmp_path}/multirun/m/{f}" for f in folders]
    assert not any("kl" in job["built"]["metrics"] for job in jobs)
    run("build", "m", "quant=q8_0", "export.context_length=32")
    for path in (tmp_path / "artifacts" / "m").iterdir():
        assert path.read_bytes() == (tmp_path / "multirun/m" / folders[2] / path.name).read_bytes()


def test_multirun_builds_every_target_of_each_combination(flat, project, tmp_path):
    project("both", "defaults: [m]\ntargets: {wide: {}, small: {quant: q8_0}}\n")
    run("build", "both", "-m", "export.context_length=32,64")
    for length in (32, 64):
        folder = tmp_path / f"multirun/both/export.context_length={length}"
        sizes = [(folder / name / "model.bin").stat().st_size for name in ("small", "wide")]
        assert sizes[0] < sizes[1] / 2
    assert "leaves the recipe's targets out" in run("sweep", "both", "--dry-run").stderr


def test_a_combination_that_fails_stops_no_other_and_sets_the_status(flat, tmp_path):
    done = run("build", "m", "-m", "quant=8da4w,none", "--out", "a", status=2)
    assert "#0: quant=8da4w failed" in done.stdout and "command line: quant=" in done.stderr
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["quant=none"]
    run("build", "m", "-m", "gates.max_size_mb=0.001,9", "--out", "b", status=3)
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["gates.max_size_mb=9"]


def test_no_value_leads_out_of_the_multiruns_folder_or_into_anothers(flat, tmp_path):
    for name in ("x/a.txt", "x_a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    done = run("build", "m", "-m", "eval.text=x/a.txt,x_a.txt", "--dry-run", "--json", "--out", "o")
    folders = [job["built"]["out"] for job in json.loads(done.stdout)["jobs"]]
    assert folders == [f"{tmp_path}/o/{number},eval.text=x_a.txt" for number in (0, 1)]


def test_list_shows_the_projects_recipes_and_groups_with_the_bundled_ones(project):
    project("mine", "")
    project("conf/quant/house.yaml", "")
    project("conf/trial/short.yaml", "")
    found = json.loads(run("list", "--json").stdout)
    assert {"mine", "smollm2"} <= set(found["recipes"])
    assert {"house", "8da4w"} <= set(found["groups"]["quant"])
    assert found["groups"]["trial"] == ["short"]
    assert {"llama", "qwen3"} <= set(found["families"])
    assert found["backends"] == found["groups"]["backend"]
    assert all(word in run("list").stdout for word in ("recipes/mine.yaml", "house", "qwen3"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("bui", ["build"]),
        *(
            (f"{name} mistr", ["mistral-7b", "mistral-own"])
            for name in ("build", "check", "sweep", "track")
        ),
        ("build mine quant=8d", ["quant=8da4w", "quant=8da8w"]),
        ("build mine quant = 8d", ["8da4w", "8da8w"]),
        ("check mine export.con", ["export.context_length="]),
    ],
)
def test_commands_recipes_and_overrides_complete(project, words, expected):
    project("mistral-own", "")
    project("mine", "")
    *before, start = words.split()
    found = ShellComplete(main, {}, "edgemake", "_EDGEMAKE_COMPLETE").get_completions(before, start)
    assert [item.value for item in found] == expected
