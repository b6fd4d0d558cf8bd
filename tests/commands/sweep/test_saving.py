"""The recipe that a sweep saves, and what it leaves in the work tree."""

import json

import pytest
import yaml

from edgemake import api
from edgemake.recipe.compose import compose
from projects import commit, isolated_tools, run  # noqa: F401

QUICK = ["eval.enabled=false", "sweep={speed_runs:0,sensitivity:0}"]


@pytest.fixture
def root(tmp_path, flat_model):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "base.yaml").write_text(
        "defaults: [override /backend: llama2c, override /quant: q8_0]\n"
        f"source: {{uri: {json.dumps(str(flat_model))}}}\n"
        "quant: {group_size: 16}\nexport: {context_length: 64}\n"
    )
    return tmp_path


def save(root, *words, name="small"):
    swept = api.sweep("base", [*words, *QUICK], root=root, best="size_mb", save=name)
    point = swept.points[swept.choice.point - 1]
    wanted = compose("base", point.overrides, root=root).recipe
    for file in (swept.recipe_file, swept.out / "best.yaml"):
        assert compose(file, root=root).recipe == wanted
    return yaml.safe_load(swept.recipe_file.read_text())


def test_the_saved_recipe_extends_the_swept_one_and_follows_its_edits(root):
    assert save(root, "quant.group_size=16,32") == {
        "defaults": ["base"],
        "quant": {"group_size": 32},
    }
    with (root / "recipes" / "base.yaml").open("a") as file:
        file.write("gates: {max_size_mb: 5}\n")
    assert compose("small", root=root).recipe.gates.max_size_mb == 5


@pytest.mark.parametrize(
    "words", [["quant=none,q8_0"], ["quant=none", "export.context_length=8,9"]]
)
def test_a_group_that_replaces_the_recipes_keys_is_saved_so(root, words):
    assert save(root, *words)["defaults"][0] == "base"


def test_a_recipe_that_the_base_extends_is_saved_whole(root):
    base = root / "recipes" / "base.yaml"
    save(root, "quant.group_size=16,32")
    mark = (root / "recipes" / "small.yaml").read_text().splitlines()[0]
    (root / "recipes" / "small.yaml").write_text(f"{mark}\n{base.read_text()}")
    base.write_text("defaults: [small]\n")
    assert "base" not in save(root, "quant.group_size=16,32")["defaults"]


def test_a_sweep_leaves_the_work_tree_clean(root):
    run(root, "git", "init", "--quiet")
    commit(root)
    api.sweep("base", ["quant.group_size=16,32", *QUICK], root=root, best="size_mb")
    assert (root / "sweeps/base/report.html").exists()
    assert run(root, "git", "status", "--porcelain") == ""
