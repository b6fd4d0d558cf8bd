"""Families, tasks, methods and backends from outside, through every command."""

import ast
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import encoders
import tiny
from edgemake import api
from edgemake.extend import check_family
from edgemake.plugins.code import read_code
from edgemake.recipe.project import bundled_folder
from projects import add_origin, commit, isolated_tools, run  # noqa: F401

EXAMPLES = bundled_folder() / "examples" / "plugins"
RECIPE = """\
plugins: [plugins/stablelm.py, plugins/similarity.py]
task: sentence-similarity
source: {uri: checkpoint}
quant: 8da8w
eval: {examples: pairs.jsonl}
gates: {require: [similarity_shift<=0.1]}
"""
OTHERS = """\
import json
from dataclasses import dataclass

import numpy as np

from edgemake.extend import *


class Floor(Method):
    NAME = "floor"

    def round(self, rows, form, costs):
        groups = rows.reshape(len(rows), form.groups(rows.shape[1]), -1)
        scale = round_scale(np.abs(groups).max(-1) / (form.limits[1] - 1), form.scale_dtype)
        q = np.floor(groups / scale[..., None])
        return Quantized(q.reshape(rows.shape).astype(np.int8), scale)


class Dump(Backend):
    NAME, file_name = "dump", "model.bin"

    @dataclass(frozen=True)
    class Options(PluginOptions):
        rows: int = 1

    def check(self, target):
        return []

    def estimate(self, target):
        return Estimate(1000, 1000)

    def plan(self, target, upstream):
        params, inputs = (target.spec, target.options), {"tensors": upstream.tensors}
        link = Step(Stage("link", f"{__name__}:link"), params, inputs)
        return Steps(link, Step(Stage("verify", f"{__name__}:verify"), None, {"model": link}))


def link(job):
    spec, options = job.params
    rows = open_tensors(job.files["tensors"], spec).read("layers.0.q", slice(options.rows))
    rows.tofile(job.out / "model.bin")
    return {"runtime": {"runner": "dump"}}


def verify(job):
    return {"ran_on": None, "checks": [], "not_checked": ["all"], "warnings": [], "figures": {}}
"""


@pytest.fixture(scope="module")
def stablelm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stablelm")
    model = tiny.save_model(folder, "stablelm", rms_norm_eps=..., num_hidden_layers=1)
    encoders.save_modules(folder, {"pooling_mode_mean_tokens": True})
    return folder, model


@pytest.fixture
def project(tmp_path, monkeypatch, stablelm):
    root = api.init(tmp_path / "project", remote=str(tmp_path / "remote")).root
    shutil.copytree(EXAMPLES, root / "plugins")
    shutil.copytree(stablelm[0], root / "checkpoint")
    (root / "plugins/others.py").write_text(OTHERS)
    (root / "recipes/alike.yaml").write_text(RECIPE)
    texts = tiny.TEXT.split(". ")
    pairs = [{"sentence1": texts[0], "sentence2": t, "score": -i} for i, t in enumerate(texts)]
    (root / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    monkeypatch.chdir(root)
    return root


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def ran(built):
    return {each.stage for each in built.stages if each.status == "ran"}


def test_the_examples_import_only_the_public_module():
    for path in EXAMPLES.glob("*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        assert {n.module for n in nodes if "edgemake" in n.module} == {"edgemake.extend"}


def test_the_example_family_computes_what_transformers_does():
    family = read_code(EXAMPLES / "stablelm.py", EXAMPLES).member("StableLm")
    check_family(family)


def test_a_family_and_a_task_go_through_a_build_a_sweep_a_release_and_reproduce(
    project, stablelm, edgemake, tmp_path
):
    from tokenizers import Tokenizer

    api.track("alike")
    assert "- plugins/stablelm.py" in (project / "dvc.yaml").read_text()
    built = api.build_tracked("alike")
    assert built.manifest["verified"]["ran_on"] and 0 < built.metrics["similarity_shift"] < 0.1
    texts = "The quick brown fox", "a small model"
    tokenizer = Tokenizer.from_file("checkpoint/tokenizer.json")
    one, other = (encoders.embedding_of(stablelm[1], tokenizer.encode(t).ids) for t in texts)
    said = api.run("alike", texts[0], documents=texts[1:])
    assert said.similarities == pytest.approx([one @ other], abs=0.03)
    measured = api.evaluate("alike", examples="pairs.jsonl", speed=False).quality
    assert measured["pearson"] == built.metrics["pearson"] and "similarity_shift" in measured

    swept = api.sweep("alike", ["quant=8da8w,none", "sweep.speed_runs=0"])
    assert (swept.choice.best, swept.choice.point) == ("similarity_shift", 2)

    commit(project)
    origin = add_origin(project)
    api.release("alike", "1.0.0", push=True)
    (project / "plugins/stablelm.py").write_text("raise SystemExit('a later version')")
    commit(project)
    run(project, "git", "push", "--quiet", "origin", "HEAD")
    run(tmp_path, "git", "clone", "--quiet", origin, "clone")
    elsewhere = {"cwd": tmp_path, "env": {"EDGEMAKE_CACHE": tmp_path / "another-store"}}
    assert "bytes match" in edgemake("reproduce", "alike@1.0.0", cwd=tmp_path / "clone").stdout
    with pytest.raises(api.InputError, match="plugins/stablelm.py(.|\n)*--trust-code"):
        api.reproduce("alike@1.0.0", repo=origin)
    assert api.reproduce("alike@1.0.0", repo=origin, trust_code=True).rebuilt

    api.get("alike@1.0.0", repo=origin, out=tmp_path / "got")
    words = "run", "got", "--prompt", texts[0], "--document", texts[1], "--json"
    for command in (words, ("eval", "got")):
        assert "--trust-code" in edgemake(*command, status=2, **elsewhere).stderr
    again = json.loads(edgemake(*words, "--trust-code", **elsewhere).stdout)
    assert again["similarities"] == pytest.approx(said.similarities, abs=1e-4)


def test_editing_a_plugin_reruns_the_stages_that_it_affects_and_no_others(project):
    words = ["plugins=[plugins/stablelm.py,plugins/similarity.py,plugins/others.py]"]
    first = api.build("alike", words)
    edit(project / "plugins/others.py", "np.floor", "np.ceil")
    assert not ran(api.build("alike", words))

    edit(project / "plugins/similarity.py", "return float(one @", "return -float(one @")
    second = api.build("alike", words)
    assert ran(second) == {"reference", "verify-source", "verify", "eval-float", "eval"}
    assert second.metrics["pearson"] == pytest.approx(-first.metrics["pearson"])

    edit(project / "plugins/stablelm.py", "self.norm_eps)", "self.norm_eps) * 0.5")
    third = api.build("alike", words)
    assert {"compile", "link", "reference", "verify"} <= ran(third)
    assert "tokenizer" in {each.stage for each in third.stages} - ran(third)
    assert third.manifest["outputs"]["model.pte"] != first.manifest["outputs"]["model.pte"]


def test_an_artifact_cannot_have_a_file_of_the_project_run(project):
    out = api.build("alike").out
    (project / "plugins/stablelm.py").write_text("open('ran', 'w')")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["plugins"][0]["sha256"] = read_code(project / "plugins/stablelm.py", project).digest
    (out / "manifest.json").write_text(json.dumps(manifest))
    (note,) = api.evaluate(out, examples="pairs.jsonl", speed=False).problems
    assert "came from elsewhere" in note.message and not (project / "ran").exists()


def dumped(tiny_llama, *words):
    keys = {"plugins": "plugins/others.py", "source.uri": tiny_llama, "verify.enabled": False}
    return api.build(keys, ["backend=dump", "quant.method=floor", *words], out="dumped")


def test_a_method_and_a_backend_are_chosen_by_name(project, tiny_llama):
    built = dumped(tiny_llama, "backend.rows='3'")
    exact = load_file(tiny_llama / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    lost = exact[:3].ravel() - np.fromfile(built.model, np.float32)
    assert lost.min() >= -1e-6 and 0 < lost.max() < 0.1
    assert "task_code" not in built.manifest
    assert built.manifest["plugins"][0]["defines"] == {"backend": ["dump"], "method": ["floor"]}


@pytest.mark.parametrize(
    ("old", "new", "words", "says", "where"),
    [
        ("", "", ["quant.method=flor"], "did you mean floor", "command line: quant.method=flor"),
        ("", "", ["backend=dumb"], "did you mean dump", "command line: backend=dumb"),
        ("", "", ["backend.rows=many"], "not a whole number", "command line: backend.rows=many"),
        ("", "", ["task=absent"], "has no task", "command line: task=absent"),
        ("", "", ["task=speech"], "but the checkpoint is", "command line: task=speech"),
        ("", "", ["plugins=absent"], "no installed package", "command line: plugins=absent"),
        ("NAME", "TITLE", [], "defines no family", "the recipe's dict"),
        ("return []", "return {}[1]", [], "raised KeyError", "plugins/others.py:27"),
        ("q = np.floor", "q = np.flor", [], "raised AttributeError", "plugins/others.py:15"),
        ("[1] - 1)", "[1] + 9)", [], "integers from -", "command line: quant.method=floor"),
    ],
)
def test_a_mistake_is_named_with_its_place(project, tiny_llama, old, new, words, says, where):
    edit(project / "plugins/others.py", old, new)
    with pytest.raises(api.InputError, match=says) as caught:
        dumped(tiny_llama, *words)
    assert caught.value.problems[0].where == where


def test_a_plugin_serves_only_the_recipes_that_name_it(project):
    api.check("alike")
    with pytest.raises(api.InputError, match="stablelm"):
        api.check(None, ["source.uri=checkpoint"])


def test_an_installed_plugin_needs_no_line_in_the_recipe_and_its_code_is_in_the_keys(
    project, tmp_path, edgemake
):
    site = tmp_path / "site-packages"
    (info := site / "acme_models-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: acme-models\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[edgemake.plugins]\nacme = acme_models\n")
    shutil.copy(EXAMPLES / "stablelm.py", site / "acme_models.py")
    assert "acme_models" not in sys.modules

    def command(*words, status=0):
        return edgemake(*words, env={"PYTHONPATH": site}, status=status)

    assert "stablelm" in command("list").stdout
    build = "build", "source.uri=checkpoint", "verify.enabled=false"
    command(*build)
    edit(site / "acme_models.py", "FLAG, False", "FLAG, bool()")
    assert "the code of acme_models changed" in command(*build, "--dry-run").stdout
    edit(site / "acme_models.py", "x.layer_norm", "x.absent")
    assert "acme_models.py:25" in command(*build, "plugins=acme", status=2).stderr
