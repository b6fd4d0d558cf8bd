"""What `release` refuses and writes, and what `reproduce` says when it cannot match."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from gto.api import deprecate, deregister, show
from gto.versions import SemVer
from hypothesis import given
from hypothesis import strategies as st

import edgemake as package
from edgemake.build import stages
from edgemake.commands.release import card, registry
from edgemake.commands.release.create import release
from edgemake.commands.release.get import get
from edgemake.commands.release.reproduce import reproduce
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError
from projects import (  # noqa: F401
    FLAT,
    add_origin,
    commit,
    damage,
    dvc,
    isolated_tools,
    linked_files,
    make_project,
    run,
    tags,
)


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_llama):
    top = tmp_path_factory.mktemp("built")
    return make_project(top / "project", tiny_llama, top / "remote", FLAT + "quant: q8_0\n")


@pytest.fixture
def project(built, tmp_path):
    return shutil.copytree(built, tmp_path / "project")


def edit(project, text):
    (project / "recipes/chat.yaml").write_text(FLAT + text)
    commit(project)


def untracked_file(project):
    (project / "notes.txt").write_text("unsaved")


def other_recipe(project):
    edit(project, "quant: none\n")


def other_checkpoint(project):
    damage(project / "checkpoint/model.safetensors")


def other_bytes(project):
    damage(project / "artifacts/chat/model.bin")


def unverified(project):
    stages.build("chat", ["verify.enabled=false"], root=project)


def never_run(project):
    path = project / "artifacts/chat/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["verified"]["ran_on"] = None
    path.unlink()
    path.write_text(json.dumps(manifest))


def failed_gate(project):
    edit(project, "quant: q8_0\ngates: {max_size_mb: 0.01}\n")


def never_built(project):
    shutil.rmtree(project / "artifacts/chat")


def own_card(project):
    (project / "releases/chat").mkdir(parents=True)
    (project / "releases/chat/MODEL_CARD.md").write_text("mine")
    commit(project)


def version_in_use(project):
    run(project, "git", "tag", "chat@v1.0.0#1")


@pytest.mark.parametrize(
    ("spoil", "status", "said"),
    [
        (untracked_file, 2, "(?s)is dirty.*notes.txt"),
        (other_recipe, 2, "(?s)is stale.*quant.scheme: q8_0 -> none"),
        (other_checkpoint, 2, "(?s)is stale.*model.safetensors"),
        (other_bytes, 3, "not the file that was built"),
        (unverified, 3, "is unverified"),
        (never_run, 3, "--allow-unrun"),
        (failed_gate, 3, "over gates.max_size_mb"),
        (never_built, 2, "has not been built"),
        (own_card, 2, "MODEL_CARD.md is in the way"),
        (version_in_use, 2, "is in use"),
    ],
)
def test_release_refuses_and_changes_nothing(project, spoil, status, said):
    def state():
        return tags(project), run(project, "git", "status", "--porcelain=2", "--branch")

    spoil(project)
    before = state()
    with pytest.raises(EdgemakeError, match=said) as raised:
        release("chat", "1.0.0", root=project)
    assert (raised.value.exit_status, state()) == (status, before)


def test_a_version_that_a_teammate_pushed_is_in_use(project):
    add_origin(project)
    run(project, "git", "push", "--quiet", "origin", "HEAD:refs/tags/chat@v1.0.0")
    with pytest.raises(InputError, match="in use on the git remote"):
        release("chat", "1.0.0", push=True, root=project)


@pytest.mark.parametrize(
    ("name", "step"),
    [("project/.git/hooks/pre-commit", "commit"), ("origin.git/hooks/update", "push")],
)
def test_a_release_that_git_refused_is_completed_by_the_same_command(project, name, step):
    origin = add_origin(project)
    hook = project.parent / name
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    with pytest.raises(EdgemakeError, match=f"git {step} failed"):
        release("chat", "1.0.0", push=True, root=project)
    assert run(project, "git", "status", "--porcelain") == ""
    hook.unlink()
    assert release("chat", "1.0.0", push=True, root=project).pushed.tags == ("chat@v1.0.0",)
    assert tags(origin) == ["chat@v1.0.0"]


def test_the_commands_print_json_and_name_a_missing_release(project, edgemake):
    made = json.loads(edgemake("release", "chat", "v1.0.0", "--json", cwd=project).stdout)
    assert made["tag"] == "chat@v1.0.0"
    assert "| Quantization | q8_0 |" in Path(made["card"]).read_text()
    assert "There are: chat@1.0.0" in edgemake("get", "chat@2.0.0", cwd=project, status=2).stderr
    got = json.loads(edgemake("get", "chat@latest", "--json", cwd=project).stdout)
    assert Path(got["model"]) == project / "artifacts/chat@1.0.0/model.bin"
    assert run(project, "git", "status", "--porcelain") == ""


def test_get_replaces_no_file_of_the_users(project, tmp_path):
    release("chat", "1.0.0", root=project)
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(InputError, match="is in the way"):
        get("chat@1.0.0", repo=project, out=tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_a_project_below_the_top_of_its_repository_is_in_gtos_registry(tmp_path, tiny_llama):
    run(tmp_path, "git", "init", "--quiet", "app")
    root = make_project(tmp_path / "app/models", tiny_llama, tmp_path / "remote")
    assert release("chat", "1.0.0", push=True, root=root).tag == "models=chat@v1.0.0"
    assert show(str(tmp_path / "app"))["models:chat"]["version"] == "v1.0.0"
    run(tmp_path, "git", "clone", "--quiet", "app", "clone")
    got = get("chat@1.0.0", repo=tmp_path / "clone", out=tmp_path / "out")
    assert got.model.read_bytes() == (root / "artifacts/chat/model.bin").read_bytes()


def test_new_weights_written_in_place_leave_a_release_whole(tmp_path, tiny_llama):
    root = make_project(tmp_path / "project", tiny_llama)
    dvc(root, "reproduce")
    commit(root)
    release("chat", "1.0.0", root=root)
    assert (linked_files(root), dvc(root, "status")) == ([], {})
    with (root / "checkpoint/model.safetensors").open("r+b") as file:
        file.write(b"new weights")
    assert "model.bin" in reproduce("chat@1.0.0", repo=root).files


@pytest.mark.parametrize(
    ("name", "sent"), [("post-commit", signal.SIGINT), ("pre-commit", signal.SIGKILL)]
)
def test_a_release_stopped_in_a_hook_is_completed_by_the_same_command(project, name, sent):
    hook = project / ".git/hooks" / name
    hook.write_text(f"#!/bin/sh\nkill -{sent.value} 0\nsleep 60\n")  # its own group, as Ctrl-C does
    hook.chmod(0o755)
    stopped = subprocess.run(
        [sys.executable, "-m", "edgemake", "release", "chat", "1.0.0"],
        cwd=project,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert stopped.returncode and tags(project) == []
    hook.unlink()
    release("chat", "1.0.0", root=project)
    assert run(project, "git", "status", "--porcelain") == ""
    assert run(project, "git", "log", "--format=%s").count("Release chat 1.0.0") == 1
    assert get("chat@1.0.0", repo=project, out=project.parent / "out").model.exists()


def test_latest_passes_over_what_gto_has_withdrawn(project):
    for version in ("1.0.0", "1.1.0"):
        release("chat", version, root=project)
    deregister(str(project), "chat", version="v1.1.0")
    assert registry.find(project, "chat@latest").version == "1.0.0"
    assert registry.find(project, "chat@1.1.0").version == "1.1.0"
    deprecate(str(project), "chat", force=True, simple=False)
    with pytest.raises(InputError, match="every release of chat is deprecated"):
        registry.find(project, "chat@latest")


def test_a_release_copies_a_download_and_outlives_its_first_home(project, tmp_path):
    recipe = f"backend: llama2c\nsource: {{uri: 'dvc+{project.as_uri()}#checkpoint'}}\n"
    root = make_project(tmp_path / "other", None, recipe=recipe)
    (pin,) = (root / "pins").iterdir()
    assert f"- pins/{pin.name}" in (root / "dvc.yaml").read_text()
    store = Store(tmp_path / "store")
    release("chat", "1.0.0", root=root, store=store)
    (download,) = store.downloads.rglob("model.safetensors")
    assert download.stat().st_nlink == 1
    shutil.rmtree(project)
    shutil.rmtree(store.downloads)
    assert "model.bin" in reproduce("chat@1.0.0", repo=root, store=store).files


def test_other_code_is_recognised_and_told_which_edgemake_to_install(project, tmp_path, edgemake):
    release("chat", "1.0.0", root=project)
    source = Path(package.__file__).parent
    copy = shutil.copytree(source, tmp_path / "other/pipeline/edgemake")
    shutil.copytree(source.parents[1] / "conf", tmp_path / "other/conf")
    with (copy / "quant/rounding.py").open("a") as file:
        file.write("# Other code.\n")
    other = {"cwd": project, "env": {"PYTHONPATH": copy.parent}}
    said = edgemake("reproduce", "chat@1.0.0", status=2, **other).stderr
    assert f"edgemake: {package.__version__} is locked" in said
    source, *libraries = shlex.split(said.partition("pip install")[2])
    assert source.startswith(("git+file:///", "/path/to/")) and "edgemake" not in str(libraries)
    assert "not the locked one" in edgemake("release", "chat", "1.0.1", status=2, **other).stderr
    edgemake("lock", **other)
    commit(project)
    assert "is stale" in edgemake("release", "chat", "1.0.1", status=2, **other).stderr


def test_a_mismatch_names_the_first_stage_that_differs(project, monkeypatch):
    release("chat", "1.0.0", root=project)
    record = registry.read_record(project, registry.find(project, "chat@1.0.0"))
    record["manifest"]["outputs"]["model.bin"]["sha256"] = "0" * 64
    (stage,) = [each for each in record["stages"] if each["stage"] == "quantize"]
    stage["digest"] = stage["depends_on"]["code"]["edgemake.quant.rounding"] = "other"
    monkeypatch.setattr(registry, "read_record", lambda *_: record)
    with pytest.raises(EdgemakeError, match="(?s)is quantize.*edgemake.quant.rounding changed"):
        reproduce("chat@1.0.0", repo=project)


def test_reproduce_asks_for_the_releases_toolchain_and_then_uses_it(project, tmp_path, edgemake):
    older = tmp_path / "older/tiktoken-0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: tiktoken\nVersion: 0.1\n")
    path = f"{older.parent}:{Path(package.__file__).parents[1]}"
    edgemake("lock", cwd=project, env={"PYTHONPATH": path})
    edgemake("track", "chat", "--build", cwd=project, env={"PYTHONPATH": path})
    commit(project)
    edgemake("release", "chat", "1.0.0", cwd=project, env={"PYTHONPATH": path})

    store = Store(tmp_path / "store")
    with pytest.raises(InputError, match="tiktoken: 0.1 is locked") as raised:
        reproduce("chat@1.0.0", repo=project, store=store)
    words = shlex.split(raised.value.problems[0].fix.partition(": ")[2])
    assert "tiktoken==0.1" in words

    # As that command would, but with the libraries that are here already.
    folder = words[words.index("venv") + 1]
    venv.create(folder, symlinks=sys.platform != "win32")
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (libraries / "here.pth").write_text("\n".join([*path.split(":"), *sys.path]))
    assert "model.bin" in reproduce("chat@1.0.0", repo=project, store=store).files


def test_users_text_stays_text_in_the_card():
    assert card._table(["A"], [["<b>|*x*\n[y](z)"]]).endswith(r"| \<b\>\|\*x\* \[y\](z) |")
    assert card._block("```").startswith("````yaml\n")


VERSIONS = st.from_regex(r"[0-2]\.(9|10)\.0(-(rc|a|2|10)(\.(rc|2|10))?)?", fullmatch=True)


@given(VERSIONS, VERSIONS)
def test_versions_sort_as_in_dvcs_registry(a, b):
    first, second = (registry.Release("m", each, "", "", "", "") for each in (a, b))
    assert (first.precedence < second.precedence) == (SemVer(f"v{a}") < SemVer(f"v{b}"))


@pytest.mark.parametrize(
    "text", ["1.0", "01.0.0", "1.0.0-", "latest", "1.0.0 ", "1.0.0\n", "1.0.1٣", "1.0.0-a.lock"]
)
def test_a_version_that_the_registry_cannot_hold_is_refused(text):
    with pytest.raises(InputError, match="not a semantic version"):
        registry.parse_version(text)
