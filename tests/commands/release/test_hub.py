"""`publish`, through huggingface_hub, against a server on loopback."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import HfApi, ModelCard

import hub_server
from edgemake import api
from edgemake.commands.release import hub as publishing
from edgemake.commands.release import registry
from edgemake.commands.release.local_paths import public_text
from projects import FLAT, isolated_tools, make_project, rebuild  # noqa: F401

LOCAL = {
    "config.json": {
        "_name_or_path": "secret-client/checkpoint-500",
        "notes": {"data": ["/home/secret-client/a.jsonl", "c4"], "base": "C:\\secret-client"},
    },
    "tokenizer_config.json": {"tokenizer_file": "~/secret-client/t.json", "mask_token": "/a/"},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_llama):
    checkpoint = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("hub") / "checkpoint")
    for name, change in LOCAL.items():
        stated = json.loads((checkpoint / name).read_text()) if (checkpoint / name).exists() else {}
        (checkpoint / name).write_text(json.dumps(stated | change))
    root = make_project(checkpoint.with_name("project"), checkpoint)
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
    def run(version, *options, to="hf://acme/chat", status=0, **env):
        words = ("publish", f"chat@{version}", to, "--json", *options)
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
        f"{name} ({target})": sizes[target][name]
        for target in ("full", "small")
        for name in ("size_mb", "kl", "top1")
    }


def test_the_users_files_are_never_overwritten_and_a_folder_goes_beside_them(publish, hub):
    hub.files |= (mine := {"README.md": b"a", "config.json": b"{}", "model.bin": bytes(60_000)})
    (problem,) = publish("1.0.0", status=2)["problems"]
    assert "README.md, config.json, model.bin" in problem["message"]
    assert (hub.files, hub.commits) == (mine, [])

    done = publish("1.0.0", to=problem["fix"].split()[-1])
    assert hub.files.keys() == {*mine, *done["files"]} and "executorch/model.bin" in hub.files
    assert mine.items() <= hub.files.items() and [*hub.tags] == ["executorch-v1.0.0"]

    hub.files["executorch/README.md"] += b"My own words."
    said = publish("2.0.0", to="hf://acme/chat/executorch", status=2)
    assert "overwrite executorch/README.md in" in str(said)


def test_a_card_that_was_published_without_its_checksum_is_replaced(publish, hub):
    hub.files["manifest.json"], hub.files["README.md"] = b"{}", b"# chat\n\nBuilt with edgemake. "
    hub.files["SHA256SUMS"] = hashlib.sha256(b"{}").hexdigest().encode() + b"  manifest.json\n"
    publish("1.0.0")
    assert b"chat 1.0.0" in hub.files["README.md"]


def test_an_older_version_is_tagged_and_main_stays(publish, hub):
    publish("2.0.0")
    newer, hub.branches["publishing-v1.0.0"] = dict(hub.files), {"stale": b""}
    done = publish("1.0.0")
    assert (hub.files, hub.branches) == (newer, {}) and "main branch stays" in str(done["problems"])
    assert hub.trees[hub.tags["v1.0.0"]].keys() == done["files"].keys()


def test_no_local_path_is_uploaded_and_every_digest_holds(publish, hub, project):
    publish("1.0.0")
    for secret in (b"secret-client", bytes(project.parent)):
        assert [name for name, data in hub.files.items() if secret in data] == []
    assert json.loads(hub.files["config.json"])["notes"] == {"data": ["c4"]}
    assert json.loads(hub.files["tokenizer_config.json"])["mask_token"] == "/a/"
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in hub.files.items()}
    listed = {line[66:]: line[:64] for line in hub.files["SHA256SUMS"].decode().splitlines()}
    assert listed | {"SHA256SUMS": digests["SHA256SUMS"]} == digests
    for name, file in json.loads(hub.files["manifest.json"])["outputs"].items():
        assert file["sha256"] == digests[name] and digests[name] in hub.files["README.md"].decode()


def test_a_local_repository_keeps_only_its_name():
    text = "uri: dvc+file:///home/my name/models@x/y#a/b\nuri: dvc+https://host.invalid/a/b#c"
    assert public_text(text) == text.replace("/home/my name", "")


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
