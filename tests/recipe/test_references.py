import json

import hydra
import pytest
from omegaconf import OmegaConf

from edgemake.errors import InputError
from edgemake.recipe import defaults_list
from edgemake.recipe.compose import compose


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.setenv("JOBS", "3")
    monkeypatch.delenv("UNSET", raising=False)


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        compose(*arguments)
    assert "hunter2" not in str(caught.value)
    return caught.value.problems[0]


def test_select_and_decode_work(project):
    project(
        "m",
        """\
        params: {ids: "[2, 7]", key: context_length}
        metadata:
          eos_ids: ${oc.decode:${params.ids}}
          bos_id: ${oc.select:params.bos,5}
        eval:
          window: ${oc.select:export.context_length,8}
          tokens: ${export.${params.key}}
        """,
    )
    recipe = compose("m").recipe
    assert (recipe.metadata.eos_ids, recipe.metadata.bos_id) == ((2, 7), 5)
    assert (recipe.eval.window, recipe.eval.tokens) == (1024, 1024)
    assert compose("m", ["params.bos=1"]).recipe.metadata.bos_id == 1


def test_a_list_is_written_into_a_text_with_its_references_filled_in(project):
    project("m", "params: {a: '???', b: ['${..a}', '${eval.tokens}'], c: 'is ${.b}'}")
    assert compose("m").recipe.params["c"] == "is ['???', 2048]"


def test_local_paths_the_store_and_the_launcher_read_the_environment(project, monkeypatch):
    monkeypatch.setenv("MODELS", "/data/hunter2")
    project(
        "m",
        """\
        source:
          uri: ${oc.env:MODELS,/models}
          tokenizer: ${.uri}/tokenizer.json
        eval: {text: "${oc.env:UNSET,null}"}
        store: {shared: "${oc.env:UNSET,s3://team/store}"}
        launcher: {workers: "${oc.env:JOBS}"}
        """,
    )
    composed = compose("m", ["source.params=${oc.env:MODELS}/p.json"])
    recipe = composed.recipe
    assert (recipe.source.uri, recipe.eval.text) == ("/data/hunter2", None)
    assert recipe.source.tokenizer == "/data/hunter2/tokenizer.json"
    assert recipe.source.params == "/data/hunter2/p.json"
    assert (recipe.store.shared, recipe.launcher.workers) == ("s3://team/store", 3)
    for form in (composed.portable(), composed.standalone()):
        assert "hunter2" not in json.dumps(form)
        project("again", json.dumps(form))
        assert compose("again").recipe.source == recipe.source


def test_a_variable_is_published_only_as_the_name_of_a_file_of_the_project(project):
    project("m", "eval:\n  text: ${oc.env:SECRET}.txt\n")
    assert compose("m").portable()["eval"]["text"] == "${oc.env:SECRET}.txt"
    project("hunter2.txt", "text")
    assert compose("m").portable()["eval"]["text"] == "hunter2.txt"


@pytest.mark.parametrize(
    "line",
    [
        "metadata.extra.note: ${oc.env:SECRET}",
        "source.revision: ${oc.env:SECRET,main}",
        "source.uri: https://example.com/${oc.env:SECRET}",
        "source.uri: hf://${store.shared}",
        "source.uri: ${oc.env:UNSET,'hf://a/b'}",
        "export.context_length: ${oc.env:JOBS}",
        "params.note: ${launcher.address}",
        "params.note: ${store}",
        "params.note: in ${store}",
        "params.note: ${oc.select:store.shared}",
        "params.note: ${params.${oc.env:SECRET}}",
        "params.note: ${oc.decode:'\\${oc.env:SECRET}'}",
        "quant.method: ${eval.text}",
        "sweep.over.quant: ['${launcher.address}']",
        "defaults: [{override /quant: '${oc.env:SECRET}'}]",
    ],
)
def test_the_environment_reaches_nothing_that_is_published(project, line):
    allowed = "".join(
        f"{key}: ${{oc.env:SECRET}}\n" for key in ("store.shared", "launcher.address", "eval.text")
    )
    project("m", f"{allowed}{line}\n")
    problem = refusal("m")
    assert problem.where == "recipes/m.yaml:4"
    assert any(name in str(problem) for name in ("SECRET", "JOBS", "UNSET"))


def test_a_variable_that_is_not_set_is_named(project):
    project("m", "source:\n  uri: ${oc.env:UNSET}/model\n")
    problem = refusal("m")
    assert problem.message == "source.uri needs the environment variable UNSET"
    assert problem.where == "recipes/m.yaml:2"


@pytest.mark.parametrize(
    "text",
    [
        "params: {a: '${run:1}'}",
        "params: {a: '${${.b}:1}', b: run}",
        r"""params: {a: "${oc.decode:'\\${run:1}'}"}""",
        "defaults: ['${run:1}']",
        "params: {a: '${run:1}'}\nparams.a.b: ${run:2}",
    ],
)
def test_a_calling_programs_resolvers_do_not_run(project, text):
    project("m", text)
    ran = []
    OmegaConf.register_new_resolver("run", ran.append)
    try:
        assert "resolvers do not run" in refusal("m").message
        assert not ran
        assert OmegaConf.has_resolver("run") and OmegaConf.has_resolver("oc.create")
    finally:
        OmegaConf.clear_resolver("run")


def test_a_program_under_hydra_keeps_its_own_configs(project, tmp_path):
    project("theirs/train.yaml", "rate: 3\n")
    project("m", "defaults: [smollm2]")
    defaults_list._loader.cache_clear()
    with hydra.initialize_config_dir(str(tmp_path / "theirs"), "training", version_base="1.2"):
        assert compose("m").recipe == compose("smollm2").recipe
        theirs = hydra.compose("train", return_hydra_config=True).hydra
        assert (theirs.job.name, theirs.runtime.version_base) == ("training", "1.2")
        assert hydra.compose("train").rate == 3


def test_a_defaults_list_follows_the_groups_that_are_chosen(project):
    for name, length in (("xnnpack_auto", 64), ("xnnpack_8da8w", 96), ("portable_none", 128)):
        project(f"conf/tune/{name}.yaml", f"# @package export\ncontext_length: {length}\n")
    project("m", "defaults:\n  - /tune: ${backend}_${quant}\n")
    words = ([], ["quant=8da8w"], ["backend=portable"])
    assert [compose("m", each).recipe.export.context_length for each in words] == [64, 96, 128]
    problem = refusal("m", ["quant=4w"])
    assert (problem.message, problem.where) == ("conf/tune/ has no xnnpack_4w", "recipes/m.yaml:2")


def test_a_projects_own_group_chooses_a_section_by_reference(project):
    for name, scheme in (("phone", "8da4w"), ("watch", "4w")):
        project(f"conf/device/{name}.yaml", "# @package _global_\n")
        project(f"conf/quant/{name}.yaml", f"defaults: [{scheme}]\n")
    project("m", "defaults:\n  - /device: phone\n  - override /quant: ${device}\n")
    assert compose("m").recipe.quant.scheme == "8da4w"
    assert compose("m", ["device=watch"]).recipe.quant.scheme == "4w"
    project("wrong", "defaults:\n  - _self_\n  - /device: ${devise}\n")
    assert refusal("wrong").where == "recipes/wrong.yaml:3"
