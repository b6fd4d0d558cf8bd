import json
import shutil

import pytest

from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import InputError
from s3_server import free_ports


class Folder:
    """A shared folder, with the part of S3Server's interface that these tests use."""

    def __init__(self, path):
        self.path = path

    def keys(self, prefix):
        return [str(p.relative_to(self.path)) for p in self.path.glob(f"{prefix}/*")]

    def read(self, key):
        return (self.path / key).read_bytes()

    def write(self, key, data):
        (self.path / key).write_bytes(data)


class Team:
    def __init__(self, server, url, folder):
        self.server, self.url, self.folder = server, f"{url}/{folder.name}", folder

    def store(self, name):
        return Store(self.folder / name, self.url)

    def keys(self, kind):
        return self.server.keys(f"{self.folder.name}/v1/{kind}")


@pytest.fixture(params=["folder", "s3"])
def team(request, tmp_path):
    if request.param == "folder":
        (tmp_path / "a shäre").mkdir()
        return Team(Folder(tmp_path / "a shäre"), tmp_path / "a shäre", tmp_path)
    s3 = request.getfixturevalue("s3")
    return Team(s3, s3.url, tmp_path)


def test_a_teammate_fetches_what_was_built(team, toys, build, explain, capsys):
    step = toys("b", toys("a"))
    mine = build(step, store=team.store("mine"))
    assert explain(step, store=team.store("theirs"))["b"] == ("cached", "it is in the shared store")
    theirs = build(step, store=team.store("theirs"))
    assert toys.started == ["a", "b"] and theirs.cached and theirs.digest == mine.digest
    assert theirs.files["text"].path.read_text() == "ab"
    assert "b: fetched from the shared store" in capsys.readouterr().err


def test_what_was_built_before_sharing_is_shared_by_the_next_build(team, toys, build):
    build(toys.light("a"), store=Store(team.folder / "mine"))
    build(toys.light("a"), store=team.store("mine"))
    assert build(toys.light("a"), store=team.store("theirs")).cached


def test_a_measurement_of_speed_is_not_shared(team, toys, build):
    for name in ("mine", "theirs"):
        build(toys.light("a", exclusive=True), store=team.store(name))
    assert toys.started == ["a", "a"] and not team.keys("records")


@pytest.mark.parametrize("kind", ["files", "records"])
def test_damage_in_the_shared_store_is_noticed_and_repaired(kind, team, toys, build, capsys):
    build(toys.light("a"), store=team.store("first"))
    (key,) = team.keys(kind)
    wrong = b"X"
    if kind == "records":
        wrong = json.dumps(json.loads(team.server.read(key)) | {"result": {}}).encode()
    team.server.write(key, wrong)
    output = build(toys.light("a"), store=team.store("second"))
    assert (output.cached, output.files["text"].path.read_text()) == (False, "a")
    assert "warning: the shared store's output of a is damaged" in capsys.readouterr().err
    assert build(toys.light("a"), store=team.store("third")).cached


def test_a_build_with_nothing_to_do_leaves_the_shared_store_alone(toys, build, tmp_path, capsys):
    (tmp_path / "mount").mkdir()
    store = Store(tmp_path / "mine", tmp_path / "mount/share")
    build(toys.light("a"), store=store)
    shutil.rmtree(tmp_path / "mount")
    capsys.readouterr()
    assert build(toys.light("a"), store=store).cached
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("fault", ["not mounted", "no server", "no credentials"])
def test_a_build_warns_once_and_goes_on_without_it(
    fault, s3, toys, build, root, capsys, monkeypatch
):
    url = root / "mount/share" if fault == "not mounted" else s3.url
    if fault == "no credentials":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if fault == "no server":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    output = build(toys.light("c", toys.light("a"), toys.light("b")), store=Store(root, url))
    assert output.files["text"].path.read_text() == "abc"
    said = capsys.readouterr().err
    assert said.count("warning:") == 1 and f"the shared store {url}; going on without it" in said


@pytest.mark.parametrize("url", ["s4://bucket", "s3://key:secret@bucket/x"])
def test_a_url_of_another_kind_is_refused_without_repeating_it(url, root):
    with pytest.raises(InputError, match="neither a folder nor an S3 URL") as caught:
        Engine(Store(root, url))
    assert "secret" not in str(caught.value)
