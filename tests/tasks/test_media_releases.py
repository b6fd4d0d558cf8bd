"""A model that listens or looks goes through a release, `reproduce` and a sweep."""

import shutil

import pytest

import media_models
from edgemake import api
from projects import add_origin, isolated_tools, rebuild, run  # noqa: F401

CASES = {
    "whisper": (media_models.write_clips, "wer_to_float", ["--audio", "data/0.wav"]),
    "smolvlm": (
        media_models.write_pictures,
        "answer_kl",
        ["--image", "data/0.png", "--prompt", "a"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("model", CASES)
def test_it_is_released_with_targets_reproduced_and_swept(request, model, tmp_path, edgemake):
    write, best, asked = CASES[model]
    recipe = "source: {uri: checkpoint}\neval: {examples: data/examples.jsonl}\n"
    recipe += "targets: {phone: {}, core: {backend: portable}}\n"
    root = api.init(tmp_path / "p", remote=str(tmp_path / "dvc")).root
    shutil.copytree(request.getfixturevalue(model)[0], root / "checkpoint")
    (root / "data").mkdir(exist_ok=True)
    write(root / "data").rename(root / "data/examples.jsonl")
    rebuild(root, recipe)
    origin = add_origin(root)
    api.release("chat", "1.0.0", push=True, root=root)
    assert f"- {asked[1]}\n" in (root / "dvc.yaml").read_text()
    run(tmp_path, "git", "clone", "--quiet", origin, "clone")
    files = api.reproduce("chat@1.0.0", repo=tmp_path / "clone").files
    assert {"phone/model.pte", "core/preprocessing.json"} <= files.keys()
    got = api.get("chat@1.0.0", repo=tmp_path / "clone", target="phone", out=tmp_path / "got")
    assert f"| {best} |" in (got.out / "MODEL_CARD.md").read_text()
    edgemake("run", got.out, *asked, cwd=root)
    assert "the bundled ones" in edgemake("eval", "artifacts/chat/phone", cwd=root).stdout

    swept = api.sweep("chat", ["quant=8da4w,8da8w,best"], root=root)
    assert [point.status for point in swept.points] == ["built", "built", "invalid"]
    assert (swept.choice.best, swept.exit_status) == (best, 0)
    assert all(point.metrics["decode_tokens_per_s"] for point in swept.points[:2])
