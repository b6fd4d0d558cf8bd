"""The commands of the releases guide, as they stand there. They build an XNNPACK .pte."""

import os
import subprocess
from pathlib import Path

import pytest

from manual import blocks
from projects import isolated_tools, run, tags  # noqa: F401

PAGE = Path(__file__).parents[3] / "docs/guides/releases.md"


@pytest.fixture(scope="module")
def walked(tmp_path_factory, tiny_llama):
    """The folder that the walk-through ran in, and what its second part printed."""
    folder = tmp_path_factory.mktemp("walk")
    run(folder, "git", "init", "--quiet", "--bare", "origin.git")
    origin = (folder / "origin.git").as_uri()
    env = {"CHECKPOINT": tiny_llama, "STORAGE": folder / "storage", "ORIGIN": origin}
    first, second, app = (b.text for b in blocks(PAGE) if b.commands and b.runs)
    for script, more in ((first, {}), (app, {}), (second, {"EDGEMAKE_CACHE": folder / "empty"})):
        done = subprocess.run(
            ["bash", "-euc", script],
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in (env | more).items()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
    return folder, done.stdout


def test_the_walk_through_releases_fetches_compares_and_reproduces(walked):
    folder, said = walked
    assert tags(folder / "origin.git") == ["chat@v1.0.0", "chat@v1.1.0"]
    assert "quant.scheme: 8da8w -> 8da4w" in said
    assert "reproduced chat@1.1.0: the bytes match" in said
    checked = run(folder / "clone/artifacts/chat@1.0.0", "sha256sum", "--check", "SHA256SUMS")
    assert "model.pte: OK" in checked


def test_a_release_leaves_git_and_dvc_clean(walked):
    project = walked[0] / "models"
    assert run(project, "git", "status", "--porcelain") == ""
    assert run(project, "dvc", "status", "--json").strip() == "{}"


def test_dvcs_registry_serves_the_same_bytes(walked):
    folder, _ = walked
    origin = (folder / "origin.git").as_uri()
    run(folder, "dvc", "artifacts", "get", origin, "chat", "--rev", "v1.0.0", "--out", "by-dvc")
    ours = folder / "clone/artifacts/chat@1.0.0/model.pte"
    assert (folder / "by-dvc/model.pte").read_bytes() == ours.read_bytes()
