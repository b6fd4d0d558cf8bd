"""`publish`, through huggingface_hub, against a server on loopback."""

import json

import pytest
from huggingface_hub import HfApi, ModelCard

import hub_server
from edgemake import api
from edgemake.commands.release import hub as publishing
from edgemake.commands.release import registry
from projects import FLAT, isolated_tools, make_project, rebuild  # noqa: F401


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_llama):
    root = make_project(tmp_path_factory.mktemp("hub") / "project", tiny_llama)
    api.release("chat", "1.0.0", root=root)
    rebuild(root, FLAT + "targets: {full: {}, small: {quant: q8_0}}\n")
    api.release("chat", "2.0.0", root=root)
    return root


@pytest.fixture
def hub(tmp_path):
    with hub_server.serving(tmp_path / "hf") as server:
        yield server


@pytest.fixture
def publish(edgemake, project, hub):
    def run(version, *options, status=0, **env):
        words = ("publish", f"chat@{version}", "hf://acme/chat", "--json", *options)
        return json.loads(edgemake(*words, cwd=project, env=hub.env | env, status=status).stdout)

    return run


def test_each_release_is_one_tagged_commit_with_the_files_that_a_dry_run_lists(
    publish, hub, project
):
    listed = publish("1.0.0", "--dry-run", "--license", "mit")["files"]
    assert hub.commits == []
    done = publish("1.0.0", "--license", "mit")
    assert {name: len(data) for name, data in hub.files.items()} == listed
    assert {"model.bin", "tokenizer.json", "config.json", "README.md"} <= listed.keys()
    assert (hub.commits, hub.tags) == (["Release chat 1.0.0"], {"v1.0.0": done["commit"]})
    assert ModelCard(hub.files["README.md"].decode()).data.license == "mit"

    hub.files["notes.md"] = b"mine"
    assert "names no licence" in str(publish("2.0.0")["problems"])
    assert ("model.bin" in hub.files, hub.files["notes.md"]) == (False, b"mine")
    assert hub.files["small/model.bin"] == (project / "artifacts/chat/small/model.bin").read_bytes()
    results = ModelCard(hub.files["README.md"].decode()).data.eval_results
    sizes = json.loads(hub.files["metrics.json"])
    assert {each.metric_name: each.metric_value for each in results} == {
        f"size_mb ({target})": sizes[target]["size_mb"] for target in ("full", "small")
    }


def test_nothing_is_uploaded_over_a_tag_without_a_login_or_into_the_open(publish, hub):
    assert "hf auth login" in str(publish("1.0.0", status=1, HF_TOKEN="wrong"))
    assert "is public" in str(publish("1.0.0", "--private", status=2))
    hub.tags["v1.0.0"] = "0" * 40
    assert "has the tag v1.0.0 already" in str(publish("1.0.0", status=2))
    assert hub.commits == []


def test_a_model_from_the_hub_names_its_base_and_takes_its_licence(project, hub):
    record = registry.read_record(project, registry.find(project, "chat@1.0.0"))
    record["manifest"]["recipe"]["source"]["uri"] = "hf://acme/base"
    hub.card = {"license": "apache-2.0"}
    licence = publishing._licence(HfApi(endpoint=hub.url, token=False), record)
    front = ModelCard(publishing._readme(record, "", licence).decode()).data
    assert (front.base_model, front.license) == ("acme/base", "apache-2.0")
