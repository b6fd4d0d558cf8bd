import contextlib
import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake.commands.release.lock import move_pins
from edgemake.commands.release.project import init
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError
from edgemake.recipe.schema.source import Source, without_secrets
from edgemake.sources import fetch, url
from edgemake.sources.address import addresses
from projects import commit, damage, dvc, isolated_tools, run  # noqa: F401

OLD, NEW = "a" * 40, "b" * 40
DATA = bytes(range(256)) * 2000
DIGEST = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def get(tmp_path):
    store = Store(tmp_path / "store")
    return lambda uri, root=tmp_path, **keys: fetch(Source(uri and str(uri), **keys), store, root)


def write(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(name)
    return folder


@contextlib.contextmanager
def serving(answer):
    """`answer(request)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_folder_gives_one_form_of_the_weights_and_what_describes_them(get, tmp_path):
    names = ("model.safetensors", "pytorch_model.bin", "config.json", "README.md")
    files = get(write(tmp_path / "m", *names)).files
    assert list(files) == ["config.json", "model.safetensors"]
    assert files["config.json"].digest == hashlib.sha256(b"config.json").hexdigest()


def test_a_file_brings_its_shards_and_side_files_but_no_other_model(get, tmp_path):
    wanted = ["consolidated.00.pth", "consolidated.01.pth", "params.json", "tokenizer.model"]
    folder = write(tmp_path / "m", *wanted, "other.pth", "model.safetensors")
    assert list(get(folder / "consolidated.00.pth").files) == wanted


def test_params_tokenizer_and_adapter_take_only_their_own_files(get, tmp_path):
    names = ("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "7B.json")
    other = write(tmp_path / "other", *names, "model.safetensors")
    keys = {"params": str(other / "7B.json"), "tokenizer": str(other), "adapter": str(other)}
    assert list(get(write(tmp_path / "m", "a.pth"), **keys).files) == [
        "params/7B.json",
        "a.pth",
        "tokenizer/tokenizer.json",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "adapter/tokenizer.json",
    ]


def test_a_repository_that_holds_a_run_gives_its_last_step(get, data_repository):
    for step in ("checkpoint-9", "checkpoint-10"):
        write(data_repository / "run" / step, "config.json", f"{step}.pth")
    dvc(data_repository, "add", str(data_repository / "run" / "checkpoint-10"))
    dvc(data_repository, "push")
    run(data_repository, "git", "add", "run")
    run(data_repository, "git", "commit", "-m", "Add a run")
    for _ in ("downloaded", "cached"):
        fetched = get(f"dvc+{data_repository.as_uri()}#run")
        assert list(fetched.files) == ["checkpoint-10.pth", "config.json"]
        assert "is taken: checkpoint-10" in fetched.notes[-1].message


def test_every_missing_path_is_named_at_once_with_the_nearest(get, tmp_path):
    write(tmp_path / "model", "a.pth")
    with pytest.raises(InputError) as raised:
        get(tmp_path / "modle", tokenizer=str(tmp_path / "model"))
    assert [problem.key for problem in raised.value.problems] == ["source.uri", "source.tokenizer"]
    assert f"did you mean {tmp_path / 'model'}?" in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"uri": None}, "source.uri is not set"),
        ({"uri": "ftp://example.invalid/a.pth"}, "no known kind of source"),
        ({"uri": "hf://no-owner"}, "no known kind of source"),
        ({"uri": "hf://a/b/../c"}, "outside its repository"),
        ({"uri": "hf://a/b@one", "revision": "two"}, "keep one of them"),
        ({"uri": "https://example.invalid/a.pth"}, "set source.sha256"),
        ({"uri": "https://example.invalid/", "sha256": DIGEST}, "not the URL of a file"),
        ({"uri": "https://example.invalid/a.pth", "sha256": "abc"}, "64 hex digits"),
        ({"uri": "m", "tokenizer": "https://example.invalid/t.json"}, "#sha256=DIGEST"),
    ],
)
def test_a_malformed_source_is_refused_before_any_request(keys, said):
    with pytest.raises(InputError, match=said):
        addresses(Source(**keys))


@given(st.sampled_from(["hf://", "http://", "dvc+file://", ""]), st.text("ab/@#.:[?% ", min_size=1))
def test_any_text_is_an_address_or_a_clear_error(scheme, rest):
    with contextlib.suppress(InputError):
        (address,) = addresses(Source(scheme + rest, sha256=DIGEST))
        assert ".." not in address.inside.split("/")


def test_secrets_are_taken_out_of_urls():
    text = "see dvc+https://me:p@ss@host/r.git@v1#m and https://host/a?sig=x#sha256=1"
    assert without_secrets(text) == "see dvc+https://host/r.git@v1#m and https://host/a#sha256=1"


def test_a_local_file_is_held_to_its_stated_digest(get, tmp_path):
    (tmp_path / "a.pth").write_bytes(DATA)
    assert get(tmp_path / "a.pth", sha256=DIGEST.upper()).files["a.pth"].size == len(DATA)
    damage(tmp_path / "a.pth")
    with pytest.raises(InputError, match=f"not {DIGEST}"):
        get(tmp_path / "a.pth", sha256=DIGEST)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(url, "WAITS", (0, 0))


def test_a_broken_download_is_retried_resumed_and_then_needs_no_server(get, no_waiting):
    def answer(request):
        if len(server.seen) == 1:
            return 503, {}, b""
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        rest = DATA[start:]
        return 206 if start else 200, {"Content-Length": len(rest)}, rest[: 2 << 16]

    with serving(answer) as server:
        assert get(f"{server.url}/a%20b.pth", sha256=DIGEST).files["a b.pth"].digest == DIGEST
    ranges = [request.headers.get("Range") for request in server.seen]
    assert ranges == [None, None, "bytes=131072-", "bytes=262144-", "bytes=393216-"]
    assert get(f"{server.url}/a%20b.pth#sha256={DIGEST}").files["a b.pth"].size == len(DATA)


def test_a_server_that_cannot_resume_starts_again(get, no_waiting):
    def answer(_):
        return 200, {"Content-Length": len(DATA)}, DATA if server.seen[1:] else DATA[:200_000]

    with serving(answer) as server:
        assert get(f"{server.url}/a.pth", sha256=DIGEST).files["a.pth"].digest == DIGEST


@pytest.mark.parametrize(
    ("status", "said"),
    [(200, "has SHA-256"), (403, "refused access"), (404, "does not exist"), (500, "unreachable")],
)
def test_a_failed_download_says_why_and_shows_no_token(get, no_waiting, capfd, status, said):
    with serving(lambda _: (status, {}, b"<html>")) as server:  # noqa: SIM117
        with pytest.raises(EdgemakeError, match=said) as raised:
            get(server.url.replace("//", "//me:secret@") + "/a.pth?token=secret", sha256=DIGEST)
    assert "secret" not in str(raised.value) + capfd.readouterr().err


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the hub's HTTP API, for the real client to talk to."""
    names = ["README.md", "config.json", "model.safetensors", "original/consolidated.00.pth"]

    def answer(request):
        path = request.path.partition("?")[0]
        if "/missing" in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "/down" in path:
            return 502, {}, b""
        if path.startswith("/api/"):
            revision = path.rpartition("/")[2].replace("main", server.main)
            if revision not in (OLD, NEW):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            info = {"id": "o/m", "sha": revision, "siblings": [{"rfilename": n} for n in names]}
            return 200, {}, json.dumps(info).encode()
        if "/gated" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        body = (name := path.partition("/resolve/")[2]).encode()
        body = json.dumps(server.config).encode() if server.config and "config" in name else body
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": name[:40]}
        return 200, headers, body

    with serving(answer) as server:
        server.main, server.config = OLD, None
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        yield server


def test_a_branch_is_pinned_at_first_use_and_moves_only_on_request(get, hub, tmp_path):
    root = write(tmp_path / "project", "edgemake.lock")
    first = get("hf://o/m", root)
    assert (first.revision, list(first.files)) == (OLD, ["config.json", "model.safetensors"])
    assert f"pinned hf://o/m at main to {OLD}" in first.notes[0].message
    assert json.loads(next((root / "pins").iterdir()).read_text())["commit"] == OLD
    hub.main = NEW
    assert get("hf://o/m", root).revision == OLD
    (change,) = move_pins("source.uri=hf://o/m", root=root).changes
    assert (change.before, change.after) == (OLD, NEW)
    assert get("hf://o/m", root).files["config.json"].path.read_text() == f"{NEW}/config.json"


@pytest.mark.parametrize(
    ("kind", "name", "more", "said"),
    [
        (
            "t5",
            "T5ForConditionalGeneration",
            {"is_encoder_decoder": True},
            "an encoder-decoder, T5",
        ),
        ("falcon", "FalconForCausalLM", {}, "a text generator, FalconForCausalLM, that has no"),
        ("granitemoehybrid", "GraniteMoeHybridForCausalLM", {"num_local_experts": 8}, "experts"),
        ("llama", "LlamaForCausalLM", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("vit", "ViTForImageClassification", {}, None),
        ("llama", "LlamaForCausalLM", {}, None),
    ],
)
def test_a_hub_model_that_cannot_be_built_is_refused_before_its_weights_come(
    hub, tmp_path, monkeypatch, kind, name, more, said
):
    from edgemake import api

    monkeypatch.setenv("EDGEMAKE_CACHE", str(tmp_path / "store"))
    hub.config = {"model_type": kind, "architectures": [name], **more}
    with pytest.raises(InputError, match=said) as caught:  # the weights are no checkpoint either
        api.check(None, [f"source.uri=hf://o/m@{OLD}"])
    assert bool([*(tmp_path / "hub").rglob("*.safetensors")]) == (said is None)
    assert len(caught.value.problems) == 1 or said is None


def test_a_cached_hub_model_needs_no_request_no_client_and_no_copy(get, hub, tmp_path, monkeypatch):
    first = get("hf://o/m/original")
    hub.seen.clear()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert get("hf://o/m/original").files == first.files
    assert not hub.seen
    assert first.files["consolidated.00.pth"].path.is_relative_to(tmp_path / "hub")


def test_a_damaged_file_in_the_hubs_cache_is_noticed(get, hub):
    damage(get("hf://o/m").files["model.safetensors"].path.resolve())
    with pytest.raises(InputError, match="cached copy of hf://o/m is damaged"):
        get("hf://o/m")


@pytest.mark.parametrize(
    ("uri", "said", "status"),
    [
        ("hf://o/gated", "is gated.*\n.*hf auth login", 2),
        ("hf://o/missing", "does not exist, or is private", 2),
        ("hf://o/m@nope", "has no revision nope", 2),
        ("hf://o/m/nope", "has no nope at this revision", 2),
        ("hf://o/down", "hub is unreachable", 1),
    ],
)
def test_a_hub_failure_says_which_kind_it_is(get, hub, uri, said, status):
    with pytest.raises(EdgemakeError, match=said) as raised:
        get(uri)
    assert raised.value.exit_status == status
    assert "hf_secret" not in str(raised.value)


@pytest.fixture
def data_repository(tmp_path):
    root = init(tmp_path / "data", remote=str(tmp_path / "remote")).root
    write(root / "models" / "m", "config.json", "model.safetensors", "notes.txt")
    dvc(root, "add", "models/m")
    commit(root)
    run(root, "git", "tag", "-am", "First", "v1")
    dvc(root, "push")
    shutil.rmtree(root / ".dvc" / "cache")
    return root


def test_a_tracked_path_is_pulled_when_missing_and_edits_are_kept(get, data_repository):
    folder = data_repository / "models" / "m"
    (folder / "model.safetensors").unlink()
    (folder / "config.json").unlink()
    (folder / "config.json").write_text("edited")
    assert get(folder).files["model.safetensors"].path.read_text() == "model.safetensors"
    assert (folder / "config.json").read_text() == "edited"
    remote = data_repository.with_name("remote")
    (folder / "model.safetensors").unlink()
    remote.rename(remote.with_name("away"))
    with pytest.raises(EdgemakeError, match="tracked by DVC, but could not be pulled"):
        get(folder)
    assert (folder / "config.json").read_text() == "edited"
    shutil.rmtree(remote, ignore_errors=True)
    remote.with_name("away").rename(remote)
    shutil.rmtree(folder)
    assert list(get(folder / "model.safetensors").files) == ["config.json", "model.safetensors"]
    for gone in (folder, data_repository / ".dvc" / "cache", data_repository.with_name("remote")):
        shutil.rmtree(gone)
    with pytest.raises(EdgemakeError, match="tracked by DVC, but could not be pulled"):
        get(folder)


def test_the_output_of_a_users_stage_is_pulled_when_missing(get, data_repository):
    stage = "stages: {train: {cmd: mkdir tuned && echo 1 > tuned/a.pth, outs: [tuned]}}"
    (data_repository / "dvc.yaml").write_text(stage)
    dvc(data_repository, "reproduce", "train")
    dvc(data_repository, "push", "train")
    for gone in ("tuned", ".dvc/cache"):
        shutil.rmtree(data_repository / gone)
    assert get(data_repository / "tuned").files["a.pth"].path.read_text() == "1\n"


def test_another_repository_is_read_at_a_revision_and_only_once(get, data_repository):
    uri = f"dvc+{data_repository.as_uri()}#models/m"
    tagged = run(data_repository, "git", "rev-parse", "HEAD").strip()
    run(data_repository, "git", "rm", "--quiet", "models/m.dvc")
    run(data_repository, "git", "commit", "-m", "Drop the model")
    with pytest.raises(InputError, match="has no branch or tag v2"):
        get(uri, revision="v2")
    with pytest.raises(InputError, match="has no models/m at this revision"):
        get(uri)
    first = get(uri, revision="v1")
    assert first.revision == tagged
    assert {name: file.path.read_text() for name, file in first.files.items()} == {
        name: name for name in ("config.json", "model.safetensors")
    }
    shutil.rmtree(data_repository)
    assert get(uri, revision="v1").files == first.files
    with pytest.raises(EdgemakeError, match="unreachable, missing or private"):
        get(uri, revision="v3")


def test_a_damaged_object_of_another_repository_is_noticed(get, data_repository):
    oid = hashlib.md5(b"model.safetensors").hexdigest()
    damage(data_repository.with_name("remote") / "files" / "md5" / oid[:2] / oid[2:])
    with pytest.raises(EdgemakeError, match="model.safetensors is damaged"):
        get(f"dvc+{data_repository.as_uri()}#models/m/model.safetensors")
