"""A recipe's targets are one stage and one release."""

import pytest

from edgemake import api
from projects import (  # noqa: F401
    FLAT,
    add_origin,
    commit,
    dvc,
    isolated_tools,
    make_project,
    rebuild,
    run,
)

CHEAP = FLAT + "targets:\n  full: {}\n  small: {quant: q8_0, export: {context_length: 64}}\n"
PHONES = """source: {uri: checkpoint}
export: {context_length: 64}
targets:
  android: {}
  s23: {backend: {name: qnn, soc: SM8550}, quant: {calibration: {tokens: 256}}}
  pc: {backend: openvino}
  small: {backend: coreml, export: {context_length: 64}}
"""


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(CHEAP, id="flat"), pytest.param(PHONES, id="pte", marks=pytest.mark.slow)],
)
def test_targets_are_released_fetched_one_by_one_compared_and_reproduced(
    recipe, tmp_path, tiny_llama, edgemake
):
    root = make_project(tmp_path / "project", tiny_llama, tmp_path / "remote", recipe)
    origin = add_origin(root)
    api.release("chat", "1.0.0", root=root, allow_unrun=True)
    (root / "recipes/chat.yaml").write_text("32".join(recipe.rsplit("64", 1)))
    commit(root)
    with pytest.raises(api.InputError, match="target small: .* is stale"):
        api.release("chat", "1.1.0", root=root, allow_unrun=True)
    built = api.build_tracked("chat", root=root)
    ran = {name for name, t in built.targets.items() if any(s.status == "ran" for s in t.stages)}
    assert ran <= {"small"}
    run(root, "git", "commit", "--quiet", "--all", "--allow-empty", "-m", "Build")
    api.release("chat", "1.1.0", push=True, root=root, allow_unrun=True)
    assert dvc(root, "status") == {}

    run(tmp_path, "git", "clone", "--quiet", origin, "clone")
    clone = tmp_path / "clone"
    for name, target in built.targets.items():
        got = api.get("chat@1.1.0", repo=clone, target=name, out=tmp_path / name)
        assert got.model.read_bytes() == target.model.read_bytes()
        assert got.metrics == target.metrics
        run(got.out, "sha256sum", "--check", "SHA256SUMS")
    edgemake("get", "chat@1.1.0", "--target", "small", cwd=clone)
    edgemake("get", "chat@1.1.0", cwd=clone)
    whole = clone / "artifacts/chat@1.1.0"
    assert "small/model." in run(whole, "sha256sum", "--check", "SHA256SUMS")
    assert "get chat@1.1.0 --target small" in (whole / "MODEL_CARD.md").read_text()
    assert "small 0." in edgemake("release", "--list", cwd=clone).stdout
    with pytest.raises(api.InputError, match="did you mean small"):
        api.get("chat@1.1.0", repo=clone, target="smal")

    found = api.diff("chat@1.0.0", whole, repo=clone)
    assert list(map(str, found.recipe)) == ["small/export.context_length: 64 -> 32"]
    assert [change.key for change in found.outputs] == [
        f"small/{built.targets['small'].model.name}"
    ]
    files = api.reproduce("chat@1.1.0", repo=clone).files
    assert files.keys() >= {f"{name}/{each.model.name}" for name, each in built.targets.items()}
