"""Calibration may come out differently on another CPU, so `reproduce` must never run it."""

import hashlib

import pytest

import tiny
from edgemake.commands.release.create import release
from edgemake.commands.release.reproduce import reproduce
from edgemake.engine.store import Store
from projects import isolated_tools, make_project, run  # noqa: F401

GPTQ = """\
backend: llama2rs
source: {uri: checkpoint}
export: {context_length: 256}
quant: {group_size: 32, calibration: {tokens: 256}}
"""
BUDGET = """\
source: {uri: checkpoint}
quant: {method: gptq, budget_mb: 0.42, calibration: {tokens: 256, text: ../text.txt}}
"""


@pytest.mark.parametrize(
    ("recipe", "model", "kept"),
    [
        pytest.param(GPTQ, "model.bin", ["quantize"], id="gptq"),
        pytest.param(
            BUDGET, "model.pte", ["allocate", "quantize"], id="budget", marks=pytest.mark.slow
        ),
    ],
)
def test_a_calibrated_release_is_relinked_from_what_it_kept(
    tmp_path, tiny_llama, recipe, model, kept
):
    (tmp_path / "text.txt").write_text(tiny.TEXT * 8)
    root = make_project(tmp_path / "project", tiny_llama, tmp_path / "remote", recipe)
    release("chat", "1.0.0", push=True, root=root)
    (folder,) = (root / "releases/chat/kept/stages").iterdir()  # no statistics, no tokens
    assert folder.name.startswith("quantize-")
    (tmp_path / "text.txt").unlink()
    run(tmp_path, "git", "clone", "--quiet", root, "clone")

    done = reproduce("chat@1.0.0", repo=tmp_path / "clone", store=Store(tmp_path / "store"))
    built = (root / "artifacts/chat" / model).read_bytes()
    assert done.files[model] == hashlib.sha256(built).hexdigest()
    assert [title.split()[0] for title in done.kept] == kept
    assert {title.split()[0] for title in done.rebuilt} - {"compile"} == {"tokenizer", "link"}
