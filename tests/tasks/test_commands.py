"""Each command applies to an embedding model and a reranker, or refuses by name."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import encoders
from edgemake import api
from edgemake.tasks import get_task
from edgemake.tasks.common.whole_text import Corpus
from projects import add_origin, isolated_tools, make_project, run  # noqa: F401

BOTH = ["embedder", pytest.param("reranker", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def built(embedder, build):
    return build(embedder[0])


def test_the_checkpoint_settles_the_defaults_without_torch(embedder):
    script = (
        "import sys; from edgemake import api\n"
        f"recipe = api.check(None, ['source.uri={embedder[0]}']).recipe\n"
        "print(recipe['quant']['scheme'], recipe['export']['context_length'], end=' ')\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "8da8w 48 False\n"
    stated = api.check(
        None, [f"source.uri={embedder[0]}", "quant=8da4w", "export.context_length=9"]
    )
    assert (stated.recipe["quant"]["scheme"], stated.recipe["export"]["context_length"]) == (
        "8da4w",
        9,
    )


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("backend=llama2c", "the llama2c backend cannot"),
        ("quant.method=gptq", "quant.method needs text to calibrate on"),
        ("quant=4w", "no kernels for quant=4w"),
        ("quant.budget_mb=1", "quant.budget_mb needs text to calibrate on"),
        ("quant.classifier.bits=8", "quant.classifier.bits does not apply"),
        ("export.link=false", "export.link does not apply"),
        ("export.context_length=65", "the model has 64 positions"),
        ("backend.kv_cache_bits=8", "backend.kv_cache_bits does not apply"),
        ("metadata.eos_ids=[1]", "metadata.eos_ids does not apply"),
        ("eval.tasks=[arc_easy]", "eval.tasks does not apply"),
        ("eval.examples=absent.jsonl", "cannot read the examples"),
        ("gates.max_kl=1", "kl is not measured on an embedding model"),
        ("gates.min_recall=0.5", "recall is measured on your examples"),
        ("params.pooling=median", 'params.pooling is "median"'),
        ("params.rope_theta=5", "no such parameter"),
    ],
)
def test_check_refuses_what_does_not_apply(embedder, word, said):
    with pytest.raises(api.InputError, match=re.escape(said)):
        api.check(None, [f"source.uri={embedder[0]}", word])


def test_a_text_model_refuses_the_tasks_gates(tiny_llama):
    with pytest.raises(api.InputError, match="cosine is not measured on a text model"):
        api.check(None, [f"source.uri={tiny_llama}", "gates.min_cosine=0.9"])


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "lists Dense"),
        ("modules.json", [1], "modules.json is damaged"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pools by cls and mean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves the prompt out"),
        ("1_Pooling/config.json", None, "there is no 1_Pooling/config.json"),
        ("tokenizer.json", None, "needs a tokenizer.json"),
        ("config.json", {"position_embedding_type": "relative_key"}, "does not implement"),
        ("config.json", {"hidden_act": "mish"}, "does not implement"),
        ("config.json", {"num_hidden_layers": 4}, "the tensors say 3"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "no family builds"),
        ("config.json", {"model_type": "acme"}, "no family builds"),
    ],
)
def test_a_checkpoint_that_would_be_computed_wrongly_is_refused(
    embedder, tmp_path, name, change, said
):
    path = shutil.copytree(embedder[0], tmp_path / "model") / name
    if isinstance(change, dict):
        change = json.loads(path.read_text()) | change
    path.unlink() if change is None else path.write_text(json.dumps(change))
    with pytest.raises(api.InputError, match=said):
        api.check(None, [f"source.uri={tmp_path / 'model'}", "export.route=family"])


def test_run_gives_the_embedding_and_takes_the_checkpoints_prompts(built, edgemake):
    said = json.loads(edgemake("run", built.out, "--prompt", "what a fox", "--json").stdout)
    assert said["embedding"] == list(api.run(built.out, "a fox", role="query").embedding)
    assert said["embedding"] != list(api.run(built.out, "a fox").embedding)


def test_a_session_and_a_list_give_what_single_runs_do(built):
    texts, session = ["a fox", "the dog"], api.Session(built.out)
    single = [api.run(built.out, text) for text in texts]
    assert single == api.run(built.out, texts) == [session.run(text) for text in texts]
    assert single[0] != single[1] and len(repr(single[0])) < 400 > len(repr(built)) / 4


def test_what_is_for_text_models_is_refused(built, tmp_path):
    alone = shutil.copy(built.model, tmp_path)
    for call, said in [
        (lambda: api.run(built.out, "a", temperature=0.5), "--temperature does not apply"),
        (lambda: api.run(built.out, "a", documents=["b"]), "--document does not apply"),
        (lambda: api.run(built.out, 5), "prompt cannot be of type int"),
        (lambda: api.run(built.out, "a", colour="red"), "run has no argument colour"),
        (lambda: api.run(built.out, "a", role="title"), "no prompt for the role title"),
        (lambda: api.Session(built.out).generate("a"), "not a text model"),
        (lambda: api.evaluate(built.out, tasks=["arc_easy"]), "--tasks does not apply"),
        (lambda: api.evaluate(alone), "not a language model"),
    ]:
        with pytest.raises(api.InputError, match=said):
            call()


def test_inspect_finds_that_react_native_loads_it(built):
    found = api.inspect(built.out, runtime="react-native")
    assert (found.verdict.failures, found.verdict.warnings) == ((), ())
    (forward,) = found.program.methods
    assert [(v.dtype, v.shape) for v in (*forward.inputs, *forward.outputs)] == [
        *[("int64", (1, encoders.LIMIT))] * 2,
        ("float32", (1, 64)),
    ]


def test_the_metrics_on_outputs_whose_answers_are_known():
    corpus = Corpus(list("abcd"), [["q", "x"], ["r", "y"]])
    angles = np.radians([[0, 10, 80, 90, 0, 90, 5, 85], [0, 10, 80, 30, 0, 20, 5, 85]])
    exact, got = np.stack([np.cos(angles), np.sin(angles)], -1)
    found = get_task("embedding").compare(corpus, 3 * got, exact, "cosine")
    wanted = {"cosine": 0.875, "neighbours": 0.75, "recall": 0.5, "float_recall": 1}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)

    exact = np.array([4, 3, 2, 1, 4, 3, 2, 1, 1, 0, 1, 0.0])[:, None]
    got = np.array([4, 1, 2, 1, 4, 3, 2, 1, 1, 0, 1, 2.0])[:, None]
    found = get_task("reranking").compare(corpus, got, exact, "cosine")
    wanted = {"score_shift": 0.25, "neighbours": 0.75, "recall": 0.5, "float_recall": 1}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("model", BOTH)
def test_eval_and_the_gates_agree(request, model, build, tmp_path):
    source, pairs = request.getfixturevalue(model)[0], encoders.write_pairs(tmp_path / "p.jsonl")
    words = [f"eval.examples={pairs}", "eval.tokens=400"]
    built = build(source, *words, "gates.require=['neighbours>0.5']")
    done = api.evaluate(built.out, examples=pairs, tokens=400, reference=source)
    assert {"size_mb": done.size_mb, **done.quality} == built.metrics
    assert done.quality["examples"] == len(encoders.PAIRS) and done.speed.prefill_tokens_per_s > 0
    gate = "gates.min_cosine=1" if model == "embedder" else "gates.require=['score_shift<=0']"
    with pytest.raises(api.VerificationError, match="give the model more bits"):
        build(source, *words, gate)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["embedder", "reranker"])
def test_a_sweeps_choice_is_released_with_targets_and_reproduced(
    request, model, tmp_path, edgemake
):
    recipe = "source: {uri: checkpoint}\neval: {enabled: true, tokens: 400}\n"
    recipe += "targets: {phone: {}, core: {backend: portable}}\n"
    root = make_project(tmp_path / "p", request.getfixturevalue(model)[0], tmp_path / "dvc", recipe)
    origin = add_origin(root)
    api.release("chat", "1.0.0", push=True, root=root)
    run(tmp_path, "git", "clone", "--quiet", origin, "clone")
    assert "phone/model.pte" in api.reproduce("chat@1.0.0", repo=tmp_path / "clone").files
    got = api.get("chat@1.0.0", repo=tmp_path / "clone", target="phone", out=tmp_path / "got")
    assert "| neighbours |" in (got.out / "MODEL_CARD.md").read_text()
    edgemake("run", got.out, "--prompt", "a", *["--document", "b"] * (model == "reranker"))
    assert "neighbours kept" in edgemake("eval", "artifacts/chat/phone", cwd=root).stdout

    swept = api.sweep("chat", ["quant=8da4w,8da8w,best"], root=root)
    assert [point.status for point in swept.points] == ["built", "built", "invalid"]
    best = "cosine" if model == "embedder" else "score_shift"
    assert (swept.choice.best, swept.choice.point, swept.exit_status) == (best, 2, 0)
    assert "override /quant: 8da8w" in swept.recipe_file.read_text()
    with pytest.raises(api.InputError, match="kl is not measured"):
        api.sweep("chat", ["quant=8da4w,8da8w"], best="kl", root=root)
