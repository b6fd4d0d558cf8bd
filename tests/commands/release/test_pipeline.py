"""init, track and the lock, and DVC's own commands on what they write."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from edgemake.commands.release import dvc_file, toolchain
from edgemake.commands.release.lock import lock
from edgemake.commands.release.project import init
from edgemake.commands.release.track import build_tracked, track
from edgemake.errors import InputError
from edgemake.recipe.compose import compose
from edgemake.sources import Fetched
from projects import FLAT, commit, dvc, isolated_tools, make_project, run  # noqa: F401

REPOSITORY = Path(__file__).resolve().parents[3]
OWN_STAGE = (
    "# Mine.\nstages:\n  greet:  # says hello\n    cmd: echo hello > hello\n    outs: [hello]\n"
)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        p: p.read_bytes() for p in files if not {".git", "tmp"} & set(p.relative_to(folder).parts)
    }


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_llama):
    """Two tracked recipes, of different groups, beside a stage of the user's."""
    root = tmp_path_factory.mktemp("built") / "project"
    root.mkdir()
    (root / "dvc.yaml").write_text(OWN_STAGE)
    make_project(root, tiny_llama)
    (root / "recipes/small.yaml").write_text(FLAT + "quant: q8_0\n")
    track("small", root=root)
    dvc(root, "reproduce")
    commit(root)
    return root


@pytest.fixture
def project(built, tmp_path):
    return shutil.copytree(built, tmp_path / "my project")


def test_init_overwrites_nothing_and_a_second_run_changes_nothing(tmp_path):
    mine = {
        ".gitignore": "*.log\n",
        "dvc.yaml": OWN_STAGE,
        "conf/quant/8da4w.yaml": "scheme: 8da4w\n",
    }
    for name, text in mine.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    first = init(tmp_path, remote="s3://one")
    assert set(first.kept) == set(mine)
    assert {".git", ".dvc", "edgemake.lock", "conf/quant/8da8w.yaml"} <= set(first.created)
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    before = contents(tmp_path)
    second = init(tmp_path, remote="s3://two")
    assert (second.created, contents(tmp_path)) == ((), before)
    assert "--remote was not applied" in second.problems[0].message


def test_a_folder_that_is_no_project_says_to_run_init(tmp_path):
    with pytest.raises(InputError, match="edgemake init"):
        track("chat", root=tmp_path)


def test_track_keeps_the_users_stages_and_declares_a_model(project):
    text = (project / "dvc.yaml").read_text()
    assert text.startswith(OWN_STAGE)
    assert yaml.safe_load(text)["artifacts"]["chat"] == {"path": "artifacts/chat", "type": "model"}
    assert not track("chat", root=project).changed
    assert run(project, "git", "ls-files", "checkpoint*", "artifacts").split() == [
        "artifacts/.gitignore",
        "artifacts/chat.metrics.json",
        "artifacts/small.metrics.json",
        "checkpoint.dvc",
    ]
    assert '"checkpoint.dvc" -> "build-chat"' in run(project, "dvc", "dag", "--dot")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("stages: {build-chat: {cmd: make}}\n", "edgemake did not write it"),
        ("stages: [\n", "not valid YAML"),
        ("- a\n", "not a DVC pipeline"),
    ],
)
def test_track_leaves_a_file_that_it_cannot_extend_as_it_is(project, text, said):
    (project / "dvc.yaml").write_text(text)
    with pytest.raises(InputError, match=said):
        track("chat", root=project)
    assert (project / "dvc.yaml").read_text() == text


@pytest.mark.parametrize("name", ["weights ", "w[1]*"])
def test_a_checkpoint_stays_out_of_git_whatever_its_name(project, tiny_llama, name):
    shutil.copytree(tiny_llama, project / name)
    (project / "recipes/odd.yaml").write_text(FLAT.replace("checkpoint", f"'{name}/'"))
    assert track("odd", root=project).added == (name,)
    commit(project)
    assert "safetensors" not in run(project, "git", "ls-files")


def test_a_lock_asks_a_mac_for_nothing_that_only_linux_has_and_pip_for_no_edgemake():
    versions = {"edgemake": "0.2.0+code12", "onnxruntime-qnn": "2.7.0", "torch": "2.15.0"}
    lines = [each for each in toolchain.lock_text(versions).splitlines() if each[0] != "#"]
    mac = {"sys_platform": "darwin", "platform_machine": "arm64"}
    needed = [r.name for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(mac)]
    assert needed == ["torch"]


def test_a_second_repro_does_nothing(project):
    assert dvc(project, "reproduce") == []


@pytest.mark.parametrize(
    ("file", "text", "stale"),
    [
        ("recipes/chat.yaml", "export: {context_length: 64}\n", {"build-chat"}),
        ("recipes/chat.yaml", "# Only a comment.\n", set()),
        ("conf/quant/q8_0.yaml", "requantize: true\n", {"build-small"}),
        ("conf/quant/8da8w.yaml", "requantize: true\n", set()),
        ("conf/config.yaml", "export: {context_length: 64}\n", {"build-chat", "build-small"}),
        ("edgemake.lock", "psutil==1.0\n", {"build-chat", "build-small"}),
    ],
)
def test_an_edit_makes_just_the_affected_builds_stale(project, file, text, stale):
    append(project / file, text)
    assert set(dvc(project, "status")) == stale


def test_params_diff_and_metrics_diff_show_an_edit(project):
    append(project / "recipes/chat.yaml", "quant: q8_0\n")
    dvc(project, "reproduce")
    assert (
        json.loads(run(project, "dvc", "params", "diff", "--json"))["recipes/chat.yaml"]["quant"][
            "new"
        ]
        == "q8_0"
    )
    changed = json.loads(run(project, "dvc", "metrics", "diff", "--json"))
    assert changed["artifacts/chat.metrics.json"]["size_mb"]["diff"] < 0
    dvc(project, "reproduce")  # records the group that the recipe reads now
    append(project / "conf/quant/q8_0.yaml", "requantize: true\n")
    assert set(dvc(project, "status")) == {"build-chat", "build-small"}


def test_a_failed_gate_under_repro_leaves_the_last_artifact_whole(project):
    before = contents(project / "artifacts")
    append(project / "recipes/chat.yaml", "quant: q8_0\ngates: {max_size_mb: 0.01}\n")
    assert "over gates.max_size_mb" in run(project, "dvc", "repro", status=255)
    assert contents(project / "artifacts") == before


def test_a_tracked_build_under_another_toolchain_stops_until_the_lock_moves(project):
    path, now = project / "edgemake.lock", toolchain.installed()["numpy"]
    path.write_text(path.read_text().replace(f"numpy=={now}", "numpy==1.0"))
    with pytest.raises(InputError) as raised:
        build_tracked("chat", root=project)
    for words in (f"numpy: 1.0 is locked, and {now} is", "pip install", "`edgemake lock`"):
        assert words in str(raised.value)
    assert list(map(str, lock(root=project).changes)) == [f"numpy: 1.0 -> {now}"]
    assert build_tracked("chat", root=project).manifest["toolchain"]["numpy"] == now


def test_a_lock_is_read_as_an_editor_may_save_it(tmp_path):
    path = tmp_path / "edgemake.lock"
    path.write_bytes(b"\xef\xbb\xbfedgemake == 1.0 # ours\r\n\r\nHydra_Core==1.3+cpu\r\n")
    assert toolchain.read_lock(tmp_path) == {"edgemake": "1.0", "hydra-core": "1.3"}
    path.write_text("edgemake==1.0\n<<<<<<< HEAD\n")
    with pytest.raises(InputError, match=r"not NAME==VERSION\n.*edgemake.lock:2"):
        toolchain.read_lock(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "settings", "metric"),
    [
        pytest.param(
            "backend: {name: llama2c}\nquant: {scheme: none}\nexport: {context_length: 128}\n",
            ("export.context_length=64", "+backend.version=1", "quant=q8_0"),
            "size_mb",
            id="bin",
        ),
        pytest.param(
            "defaults: [override /quant: 8da4w]\nquant: {method: mse}\n"
            "eval: {enabled: true, tokens: 128}\n",
            ("quant.method=rtn", "+quant.group_size=64", "quant=8da8w"),
            "kl",
            id="pte",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_experiments_vary_a_stated_key_an_inherited_key_and_a_group(
    tmp_path, tiny_llama, recipe, settings, metric
):
    root = make_project(tmp_path / "p", tiny_llama, recipe=recipe + "source: {uri: checkpoint}\n")
    for setting, options in zip(settings, ([], ["--temp"], []), strict=True):
        run(root, "dvc", "exp", "run", *options, "-S", f"recipes/chat.yaml:{setting}")
        run(root, "git", "reset", "--quiet", "--hard")
    _, head = json.loads(run(root, "dvc", "exp", "show", "--json"))
    rows = [head, *(each["revs"][0] for each in head["experiments"])]
    figures = {
        row["data"]["metrics"]["artifacts/chat.metrics.json"]["data"][metric] for row in rows
    }
    assert len(rows) == len(figures) == 4


def test_this_repositorys_pipeline_is_current_and_tracks_only_the_open_model(tmp_path):
    """If this fails, run `edgemake track smollm2`, or set the new versions in edgemake.lock."""
    for name in ("conf", "recipes"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    shutil.copy(REPOSITORY / "dvc.yaml", tmp_path)
    (tmp_path / "pipeline/edgemake").mkdir(parents=True)
    assert list(yaml.safe_load((tmp_path / "dvc.yaml").read_text())["stages"]) == ["build-smollm2"]
    assert not dvc_file.write_stage(compose("smollm2", root=tmp_path), Fetched({}, None, ()))
    assert toolchain.differences(toolchain.read_lock(REPOSITORY)) == []
