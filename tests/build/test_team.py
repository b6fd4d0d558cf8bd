"""The shared store serves a whole build, to a machine that has never seen the checkpoint."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import hub_server
from edgemake import api
from edgemake.sources import hub
from projects import damage

RECIPE = f"""\
source: {{uri: "hf://acme/tiny", revision: {"a" * 40}}}
eval: {{enabled: true, tokens: 32}}
export: {{context_length: 32}}
"""


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def team(tmp_path, tiny_llama, monkeypatch):
    """Each member has a clone and a store. `fetched` has those who went for the checkpoint."""
    fetched = []

    def fetch(address, commit, downloads, vet):
        fetched.append(downloads.parent.parent.name)
        return {path.name: path for path in tiny_llama.iterdir()}

    def build(member, *words, text="It was a dark night. " * 20, recipe=RECIPE):
        root = tmp_path / member
        (root / "recipes").mkdir(parents=True, exist_ok=True)
        (root / "recipes/m.yaml").write_text(recipe)
        (root / "text.txt").write_text(text)
        store = api.Store(root / "store", tmp_path / "team")
        return api.build("m", [f"eval.text={root}/text.txt", *words], root=root, store=store)

    monkeypatch.setattr(hub, "fetch", fetch)
    return SimpleNamespace(build=build, fetched=fetched, shared=tmp_path / "team")


def test_a_teammate_gets_the_artifact_and_downloads_nothing(tmp_path, tiny_llama, edgemake):
    with hub_server.serving(tmp_path / "unused") as server:
        server.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
        tree = tmp_path / "ann/hf/hub/models--acme--tiny/trees" / f"{'0' * 40}.json"
        tree.parent.mkdir(parents=True)
        tree.write_text(json.dumps({"format_version": 1, "files": [*server.files]}))

        def build(member):
            (root := tmp_path / member).mkdir(exist_ok=True)
            env = server.env | {"HF_HUB_CACHE": root / "hf/hub", "EDGEMAKE_CACHE": root / "store"}
            words = ("source.uri=hf://acme/tiny", "backend=llama2c", "verify.enabled=false")
            words += ("backend.allow_constants=[bos_id,eos_ids]", f"store.shared={tmp_path}/team")
            done = edgemake("build", *words, "--out=out", "--json", cwd=root, env=env)
            return done.stderr, json.loads(done.stdout), contents(root / "out")

        first, second = build("ann"), build("bob")
    assert "downloading model.safetensors" in first[0] and "downloading" not in second[0]
    assert not (tmp_path / "bob/hf").exists() and second[2] == first[2]
    assert all(second[1][key] == first[1][key] for key in ("manifest", "metrics", "problems"))
    assert {stage["status"] for stage in second[1]["stages"]} == {"cached"}


def test_only_the_same_recipe_files_and_libraries_are_served(team, monkeypatch):
    first = team.build("ann")
    assert contents(team.build("bob", "launcher.workers=1").out) == contents(first.out)
    shutil.move(team.shared, away := team.shared.with_name("away"))
    assert team.build("bob").metrics == first.metrics
    shutil.move(away, team.shared)
    assert team.fetched == ["ann"]

    assert team.build("text", text="Another text is scored. " * 20).metrics != first.metrics
    assert team.build("ids", "metadata.eos_ids=[3]").manifest["metadata"]["eos_ids"] == [3]
    team.build("commit", f"source.revision={'b' * 40}")
    team.build("memory", "launcher.memory_gb=4")
    monkeypatch.setattr("edgemake.build.team.library_version", lambda name: "0")
    team.build("library")
    assert team.fetched == ["ann", "text", "ids", "commit", "memory", "library"]


def test_targets_are_served_together_and_a_damaged_file_is_built_again(team):
    recipe = RECIPE + "targets: {a: {metadata: {bos_id: 3}}, b: {metadata: {bos_id: 4}}}\n"
    first, second = (team.build(member, recipe=recipe) for member in ("ann", "bob"))
    assert contents(second.out) == contents(first.out) and team.fetched == ["ann"]
    assert second.targets["b"].model == second.out / "b/model.pte"
    digest = first.targets["b"].manifest["outputs"]["model.pte"]["sha256"]
    damage(team.shared / "v1/files" / digest)
    assert contents(team.build("eve", recipe=recipe).out) == contents(first.out)
    assert team.fetched == ["ann", "eve"]
