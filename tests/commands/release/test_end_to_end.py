"""Two releases, from a project to a fresh clone, through a folder and through a real S3 server."""

import hashlib
import shutil
from types import SimpleNamespace

import pytest

from edgemake.commands.release import objects
from edgemake.commands.release.create import release
from edgemake.commands.release.diff import diff
from edgemake.commands.release.get import get
from edgemake.commands.release.project import init
from edgemake.commands.release.push import push_releases, verify_releases
from edgemake.commands.release.registry import list_releases
from edgemake.commands.release.reproduce import reproduce
from edgemake.commands.release.track import track
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, VerificationError
from projects import (  # noqa: F401
    add_origin,
    commit,
    dvc,
    isolated_tools,
    make_project,
    run,
    tags,
)
from s3_server import S3Server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        (server.folder / "aws-config").touch()  # DVC wants a regular file
        patch.setenv("AWS_CONFIG_FILE", str(server.folder / "aws-config"))
        yield server


def point_at(root, s3):
    run(root, "dvc", "remote", "modify", "storage", "endpointurl", s3.endpoint)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module", params=["folder", "s3"])
def team(request, tmp_path_factory, tiny_llama):
    """Versions 1.0.0 and 1.1.0 are pushed, and the checkpoint's first home is gone."""
    top = tmp_path_factory.mktemp(request.param)
    home = shutil.copytree(tiny_llama, top / "first home")
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        root = init(top / "project", remote=f"{s3.url}/team").root
        point_at(root, s3)

        def put(name, data):
            s3.write(f"team/{name}", data)
    else:
        root = init(top / "project", remote=str(top / "remote")).root

        def put(name, data):
            (top / "remote" / name).unlink()
            (top / "remote" / name).write_bytes(data)

    origin, built = add_origin(root), {}
    for version, quant in (("1.0.0", "none"), ("1.1.0", "q8_0")):
        recipe = f"backend: llama2c\nquant: {quant}\nsource: {{uri: {home}}}\n"
        (root / "recipes/chat.yaml").write_text(recipe)
        track("chat", root=root)
        dvc(root, "reproduce")
        commit(root)
        release("chat", version, root=root)
        built[version] = files_of(root / "artifacts/chat")
    assert push_releases(root=root).tags == ("chat@v1.0.0", "chat@v1.1.0")
    shutil.rmtree(home)
    run(top, "git", "clone", "--quiet", origin, "clone")
    return SimpleNamespace(root=root, origin=origin, clone=top / "clone", built=built, put=put)


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "store")


def test_get_gives_each_versions_bytes(team, empty, tmp_path):
    assert team.built["1.0.0"]["model.bin"] != team.built["1.1.0"]["model.bin"]
    for version, repo in (("1.0.0", team.clone), ("1.1.0", team.origin.as_uri())):
        got = files_of(get(f"chat@{version}", repo=repo, out=tmp_path / "out", store=empty).out)
        assert got.pop("MODEL_CARD.md").startswith(f"# chat {version}\n".encode())
        assert b"  model.bin\n" in got.pop("SHA256SUMS")
        assert got == team.built[version]


def test_diff_names_the_change(team):
    assert [each.version for each in list_releases(repo=team.clone)] == ["1.0.0", "1.1.0"]
    found = diff("chat@1.0.0", "chat@latest", repo=team.clone)
    assert "quant.scheme: none -> q8_0" in map(str, found.recipe)
    assert (found.same_bytes, found.inputs, found.toolchain) == (False, (), ())
    sizes = [len(team.built[version]["model.bin"]) for version in ("1.0.0", "1.1.0")]
    assert [[change.before, change.after] for change in found.size] == [sizes]
    assert [change.key for change in found.metrics][:2] == ["size_mb", "kl"]
    assert diff("chat@1.1.0", team.root / "artifacts/chat", repo=team.clone).same_bytes


@pytest.mark.parametrize("version", ["1.0.0", "1.1.0"])
def test_reproduce_matches_without_the_checkpoints_first_home(team, empty, version):
    done = reproduce(f"chat@{version}", repo=team.clone, store=empty)
    assert done.files["model.bin"] == hashlib.sha256(team.built[version]["model.bin"]).hexdigest()
    assert any(title.startswith("link") for title in done.rebuilt)
    assert done.kept == []


def test_dvc_pull_gives_the_newest_artifact(team, tmp_path):
    run(tmp_path, "git", "clone", "--quiet", team.origin, "clone")
    dvc(tmp_path / "clone", "pull")
    assert files_of(tmp_path / "clone/artifacts/chat") == team.built["1.1.0"]


def test_a_damaged_object_is_detected_and_repaired(team, empty, tmp_path, tiny_llama):
    def damage(data):
        oid = hashlib.md5(data).hexdigest()
        team.put(f"files/md5/{oid[:2]}/{oid[2:]}", data[:-1] + bytes([data[-1] ^ 1]))

    damage(team.built["1.0.0"]["model.bin"])
    damage((tiny_llama / "model.safetensors").read_bytes())
    try:
        with pytest.raises(VerificationError, match="model.bin of chat@1.0.0 is damaged"):
            get("chat@1.0.0", repo=team.clone, out=tmp_path / "out", store=empty)
        assert not (tmp_path / "out").exists()
        with pytest.raises(VerificationError, match="model.safetensors of chat@1.1.0 is damaged"):
            reproduce("chat@1.1.0", repo=team.clone, store=empty)
        with pytest.raises(VerificationError) as raised:
            verify_releases(root=team.clone)
        assert len(raised.value.problems) == 2
        with pytest.raises(VerificationError, match="has a good copy"):
            push_releases(verify=True, root=team.clone)
    finally:
        assert push_releases(verify=True, root=team.root).uploaded == 2
    verify_releases(root=team.clone)


def test_a_server_killed_in_mid_push_leaves_no_tag_and_the_same_command_completes(
    s3, tmp_path, tiny_llama, monkeypatch, empty
):
    root = make_project(tmp_path / "project", tiny_llama, f"{s3.url}/killed")
    point_at(root, s3)
    commit(root)
    origin, upload = add_origin(root), objects._upload

    def upload_until_killed(*arguments):
        if len(s3.keys("killed/")) == 3:
            s3.kill()
        upload(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(objects, "_upload", upload_until_killed)
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        try:
            with pytest.raises(EdgemakeError, match="(?s)could not be pushed.*is not tagged"):
                release("chat", "1.0.0", push=True, root=root)
        finally:
            s3.kill()
            s3.start()
    assert len(s3.keys("killed/")) == 3
    assert tags(root) == tags(origin) == []
    with pytest.raises(InputError, match="no release chat@1.0.0"):
        get("chat@1.0.0", repo=root)

    done = release("chat", "1.0.0", push=True, root=root)
    assert done.pushed.uploaded == len(s3.keys("killed/")) - 3
    assert run(root, "git", "log", "--format=%s").count("Release chat 1.0.0") == 1
    got = get("chat@1.0.0", repo=origin.as_uri(), out=tmp_path / "out", store=empty)
    assert got.model.read_bytes() == (root / "artifacts/chat/model.bin").read_bytes()
