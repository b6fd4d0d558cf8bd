import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from dvc.utils.hydra import apply_overrides
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from edgemake.errors import Problem
from edgemake.recipe.compose import compose
from edgemake.recipe.project import bundled_folder, list_recipes, list_yaml

RECIPE = """\
defaults:
  - override /quant: 8da4w
  - override /backend: portable
source:
  uri: models/tiny
quant:
  group_size: 96
  embedding: {bits: 4}
"""


def test_without_a_recipe_the_groups_are_auto_and_xnnpack(project):
    composed = compose(None, ["source.uri=hf://Owner/Small.v2"])
    quant = composed.recipe.quant
    assert (quant.scheme, quant.group_size, quant.method) == ("auto", None, "rtn")
    assert composed.recipe.backend.name == "xnnpack"
    assert composed.name == "Small-v2"
    assert compose("source.uri=hf://Owner/Small.v2").recipe == composed.recipe


def test_the_recipe_beats_its_group_and_the_command_line_beats_the_recipe(project):
    project("m", RECIPE)
    assert compose("m").recipe.quant.group_size == 96
    for word in ("quant.group_size=64", "+quant.group_size=64", "++quant.group_size='64'"):
        assert compose("m", [word]).recipe.quant.group_size == 64
    assert compose("m", ["~quant.group_size"]).recipe.quant.group_size is None


def test_a_group_on_the_command_line_replaces_the_recipes_keys_and_says_so(project):
    project("m", RECIPE)
    composed = compose("m", ["quant=none"])
    quant = composed.recipe.quant
    assert (quant.scheme, quant.group_size, quant.embedding.bits) == ("none", None, None)
    (note,) = composed.notes
    assert note.message == "quant=none replaces the recipe's quant.group_size, quant.embedding.bits"
    assert (note.severity, note.where) == ("note", "recipes/m.yaml:7")
    assert compose("m", ["backend=xnnpack"]).notes == ()


def test_a_group_and_dotted_keys_compose_in_any_order_and_place(project):
    project("m", "quant: 8da8w\nquant.method: mse\n")
    words = ["quant.method=mse", "quant=8da8w"]
    for composed in (compose("m"), compose(None, words), compose(None, words[::-1])):
        quant = composed.recipe.quant
        assert (quant.scheme, quant.method, quant.group_size) == ("8da8w", "mse", None)


def test_a_scheme_alone_brings_its_own_group(project):
    project("m", "quant: {scheme: none}\n")
    assert compose("m").recipe.quant == compose(None, ["quant=none"]).recipe.quant


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("quant=8da8w", ("8da8w", None, "rtn")),
        ("+quant.method=rtn", ("8da4w", 96, "rtn")),
        ("quant.group_size=64", ("8da4w", 64, "mse")),
    ],
)
def test_a_recipe_that_dvc_has_edited_composes(project, edit, expected):
    apply_overrides(project("m", RECIPE), [edit])
    quant = compose("m").recipe.quant
    assert (quant.scheme, quant.group_size, quant.method) == expected


def test_a_recipe_extends_another(project):
    base = project("base", RECIPE)
    project("longer", "defaults: [base, _self_]\nexport: {context_length: 2048}\n")
    project("wide", "defaults:\n  - /recipes/longer\n  - override /quant: 8da8w\n")
    longer, wide = compose("longer"), compose("wide")
    assert (longer.recipe.quant.group_size, longer.recipe.backend.name) == (96, "portable")
    assert (wide.recipe.quant.group_size, wide.recipe.export.context_length) == (None, 2048)
    assert wide.notes[0].where == "recipes/base.yaml:7"
    assert base in wide.files


def test_a_dict_is_a_recipe_whose_paths_start_here(project, tmp_path, monkeypatch):
    project("m", RECIPE)
    assert compose(yaml.safe_load(RECIPE)).recipe == compose("m").recipe
    assert compose(OmegaConf.create(RECIPE), root=str(tmp_path)).recipe == compose("m").recipe
    monkeypatch.chdir(tmp_path / "recipes")
    keys = {"defaults": ["m"], "source.uri": Path("tuned"), "metadata": {"eos_ids": np.arange(2)}}
    composed = compose(keys, ["quant.method=rtn"])
    assert (composed.name, composed.recipe.source.uri) == ("tuned", str(Path.cwd() / "tuned"))
    assert (composed.recipe.quant.group_size, composed.recipe.metadata.eos_ids) == (96, (0, 1))


def test_keys_merge_as_in_hydra_itself(project, tmp_path):
    project("a", "export: {context_length: 64, logits: all}\nmetadata: {eos_ids: [1, 2]}\n")
    project("b", "export: {context_length: 128}\nparams: {rope_scaling: {factor: 8}}\n")
    project("conf/gates/phone.yaml", "defaults: [small]\nmax_kl: 0.5\n")
    project("conf/gates/small.yaml", "max_size_mb: 100\nmax_kl: 1\n")
    project(
        "c",
        """\
        defaults: [a, _self_, b, {/gates: phone}]
        export: {context_length: 256, prefill_chunk: "${.context_length}"}
        metadata: {eos_ids: [3, 4]}
        params: {rope_scaling: {type: linear}}
        """,
    )
    project("conf/top.yaml", "{}")
    words = ["metadata.eos_ids.1=7", "+params.rope_theta=1e4"]
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base=None):
        search = f"hydra.searchpath=['file://{tmp_path}']"
        theirs = hydra.compose("top", [search, "+recipes@_global_=c", *words])
    ours = compose("c", words).portable()
    assert len(theirs) == 4
    for section, keys in OmegaConf.to_container(theirs, resolve=True).items():
        assert {name: ours[section][name] for name in keys} == keys


def test_a_projects_conf_adds_to_the_bundled_one(project):
    project("conf/config.yaml", "defaults: [{backend: portable}]\nlauncher: {workers: 3}\n")
    project("conf/quant/mine.yaml", "defaults: [8da4w]\ngroup_size: 64\n")
    project("conf/trial/short.yaml", "# @package _global_\nexport: {context_length: 32}\n")
    recipe = compose(None, ["quant=mine", "+trial=short"]).recipe
    assert (recipe.quant.group_size, recipe.quant.method) == (64, "mse")
    assert (recipe.backend.name, recipe.launcher.workers) == ("portable", 3)
    assert recipe.export.context_length == 32


def test_a_projects_own_group_may_be_named_like_a_key_that_is_no_section(project):
    project("m", "export: {context_length: 64}\n")
    project("conf/task/short.yaml", "# @package _global_\nexport: {context_length: 32}\n")
    assert compose("m", ["+task=short"]).recipe.export.context_length == 32


def test_a_backends_file_may_name_the_default_scheme(project):
    text = "# @package _global_\ndefaults: [{override /quant: none}]\nbackend: {name: portable}\n"
    project("conf/backend/plain.yaml", text)
    assert compose(None, ["backend=plain"]).recipe.quant.scheme == "none"
    assert compose(None, ["backend=plain", "quant=8da8w"]).recipe.quant.scheme == "8da8w"


def test_paths_start_at_the_root_in_a_recipe_and_here_on_the_command_line(
    project, tmp_path, monkeypatch
):
    path = project("m", RECIPE)
    monkeypatch.chdir(tmp_path / "recipes")
    odd = "my módel [v2], (${copy})"
    source = compose("m", [f"source.tokenizer={odd}"]).recipe.source
    assert source.uri == str(tmp_path / "models" / "tiny")
    assert source.tokenizer == str(tmp_path / "recipes" / odd)
    monkeypatch.chdir(tmp_path.parent)
    assert compose(path).recipe.source.uri == source.uri


def test_a_revision_of_digits_keeps_its_spelling(project):
    project("m", "source: {revision: 0012e45}\n")
    assert compose("m").recipe.source.revision == "0012e45"
    assert compose("m", ["source.revision=1.10"]).recipe.source.revision == "1.10"


def test_a_problem_is_located_where_its_key_was_set(project):
    project("m", RECIPE + "  rules:\n    - match: x\n      bits: 8\n")
    composed = compose("m", ["metadata.bos_id=5"])
    keys = ["quant.rules[0].bits", "metadata.bos_id", "backend", "export.dtype"]
    assert [composed.locate(Problem("", key=key)).where for key in keys] == [
        "recipes/m.yaml:11",
        "command line: metadata.bos_id=5",
        "recipes/m.yaml:3",
        "recipes/m.yaml",
    ]
    assert composed.stated("quant.group_size")
    assert not composed.stated("quant.method")


def test_the_portable_form_has_nothing_of_this_machine(project):
    project("m", RECIPE)
    words = [
        "source.tokenizer=/elsewhere/tokenizer.json",
        "source.params=https://me:secret@example.com/p.json?token=secret",
        "store.shared=/mnt/store",
    ]
    portable = compose("m", words).portable()
    paths = [portable["source"][key] for key in ("uri", "tokenizer", "params")]
    assert paths == ["models/tiny", "tokenizer.json", "https://example.com/p.json"]
    assert not {"store", "launcher", "sweep"} & portable.keys()


WORDS = [
    *("quant=none", "quant=8da8w", "~quant", "quant.scheme=8da8w", "backend=xnnpack"),
    *("~quant.group_size", "~quant.embedding", "quant.method=rtn", "quant.rules=[{bits:8}]"),
    *("source.uri=a ${b}", "source.revision='007'", "metadata.eos_ids=2", "params.a.b=1e-05"),
    *("metadata.extra={on:'no',empty:{}}", "eval.window=${export.context_length}"),
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(WORDS), max_size=5))
def test_both_written_forms_compose_to_the_same_recipe(project, words):
    project("m", RECIPE)
    composed = compose("m", words)
    for form in (composed.portable(), composed.standalone()):
        project("again", yaml.safe_dump(form).encode())
        assert compose("again").recipe == composed.recipe


def test_every_bundled_recipe_and_group_composes(project):
    conf = bundled_folder() / "conf"
    words = [f"{path.parent.name}={path.stem}" for path in conf.glob("*/*.yaml")]
    assert "quant=8da4w" in words
    for word in words:
        assert list_yaml(conf / word.partition("=")[0])[word.partition("=")[2]] in (
            compose(None, [word]).files
        )
    for name in list_recipes():
        assert compose(name).recipe.source.uri


def test_a_plain_recipe_composes_without_any_heavy_import(project):
    project("m", RECIPE)
    script = (
        "import sys; from edgemake.recipe.compose import compose;"
        "compose('m', ['quant.method=rtn', 'metadata.eos_ids=[2,3]']);"
        "print({'numpy', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=Path.cwd())
    assert done.stdout.strip() == b"set()", done.stderr
