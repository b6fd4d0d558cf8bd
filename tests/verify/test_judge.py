"""transformers judges what edgemake reads from a checkpoint, and every build states its loss."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import encoders
import media_models
import tiny
from edgemake import api
from edgemake.checkpoint.load import read_model
from edgemake.engine.step import File, Job
from edgemake.errors import VerificationError
from edgemake.families import FAMILIES
from edgemake.routes.family import model as family_route
from edgemake.runtime.open import open_runner
from edgemake.tokenizer.load import load_tokenizer, ship_step
from edgemake.verify import judge_text, transformers_model
from edgemake.verify.judge_steps import judge_step
from edgemake.verify.steps import PLAIN_ENGLISH

AGREES = "are those of transformers"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def judge(tmp_path):
    """Runs the stage here. `misread` changes what edgemake took from the checkpoint."""

    def run(folder, params=None, misread=lambda spec: spec, adapter=None):
        paths = {path.name: path for path in folder.iterdir()}
        paths |= {f"adapter/{path.name}": path for path in adapter.glob("ad*")} if adapter else {}
        files = {name: File(path, "", 0) for name, path in paths.items()}
        found = read_model(paths, params or {})
        found, ship = replace(found, spec=misread(found.spec)), ship_step(found.tokenizer, files)
        step = judge_step("", ship.params, found, files, params or {}, ship.inputs, None)
        given = {n: {name: f.path for name, f in each.items()} for n, each in step.inputs.items()}
        return judge_text.judge(Job(step.params, given, {}, tmp_path, lambda done, total: None))

    return run


@pytest.fixture
def copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def build(tmp_path):
    return lambda folder, *words: api.build(
        None, [f"source.uri={folder}", *words], out=tmp_path / "out"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_can_judge_every_family(judge, tmp_path, name):
    tiny.save_model(tmp_path / "model", name, **next(iter(FAMILIES[name].TINY.values())))
    verdict = judge(tmp_path / "model")
    assert verdict["not_checked"] == [] and AGREES in verdict["checks"][-1]


def with_theta(spec):
    return replace(spec, rope=replace(spec.rope, theta=spec.rope.theta * 1.1))


@pytest.mark.parametrize("misread", [with_theta, lambda spec: replace(spec, norm_eps=1e-3)])
@pytest.mark.parametrize("params", [{}, {"max_seq_len": 512}])
def test_a_misread_setting_fails(judge, tiny_llama, misread, params):
    with pytest.raises(VerificationError, match="otherwise than transformers: the logits differ"):
        judge(tiny_llama, params, misread)


def test_a_dropped_window_fails_though_the_probe_is_shorter(judge, tmp_path):
    tiny.save_model(tmp_path / "model", "mistral", sliding_window=200)
    with pytest.raises(VerificationError, match="past position 200"):
        judge(tmp_path / "model", misread=lambda spec: replace(spec, windows=()))


def test_a_misread_tokenizer_fails(judge, copy, monkeypatch):
    monkeypatch.setattr(judge_text.Tokenizer, "opened", lambda self, ids: [1, *ids])
    with pytest.raises(VerificationError, match="the ids differ"):
        judge(copy)


@pytest.mark.parametrize(
    "params",
    [
        {"rope_theta": 5e5, "norm_eps": 1e-2},
        {"rms_norm_eps": "0.01", "eos_ids": [3]},
        {"rope_scaling": {"rope_type": "linear", "factor": 4}},
    ],
)
def test_transformers_is_given_the_recipes_params(judge, tiny_llama, params):
    verdict = judge(tiny_llama, params)
    assert verdict["not_checked"] == [] and AGREES in verdict["checks"][-1]


@pytest.mark.parametrize("name", ["sliding_window", "partial_rotary_factor"])
def test_a_param_that_transformers_lacks_wins_and_is_told(judge, tiny_llama, name):
    (left,) = judge(tiny_llama, {name: 8 if "window" in name else 0.5})["not_checked"]
    assert f"params.{name}" in left


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_peft_judges_a_merged_adapter(judge, copy, tmp_path, monkeypatch, options):
    import peft

    from edgemake.checkpoint import lora

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    peft.get_peft_model(tiny.make_model(), config).save_pretrained(tmp_path / "lora")
    assert judge(copy, adapter=tmp_path / "lora")["not_checked"] == []
    read = lora.Merged.read
    monkeypatch.setattr(lora.Merged, "read", lambda m, *rows: read(replace(m, scale=1), *rows))
    with pytest.raises(VerificationError, match="the logits differ"):
        judge(copy, adapter=tmp_path / "lora")


def test_the_judge_runs_none_of_a_checkpoints_code(judge, copy, tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    named = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), f"{tmp_path}--own.Own")
    edit(copy / "config.json", auto_map=named, _attn_implementation="nobody/kernel")
    edit(copy / "tokenizer_config.json", auto_map={"AutoTokenizer": [named["AutoConfig"]] * 2})
    assert judge(copy)["not_checked"] == [] and not ran.exists()


def test_transformers_holds_no_matrix_even_of_those_that_it_cannot_find(copy):
    from safetensors.torch import load_file, save_file

    def held():
        files = {name: copy / name for name in ("config.json", "model.safetensors")}
        loaded = transformers_model.load_model(files, (), "AutoModelForCausalLM")
        return loaded, max(p.untyped_storage().nbytes() for p in loaded.model.parameters())

    assert held()[1] == 4 * tiny.LLAMA["hidden_size"]
    tensors = {f"_orig_mod.{k}": v for k, v in load_file(copy / "model.safetensors").items()}
    save_file(tensors, copy / "renamed")
    (copy / "renamed").replace(copy / "model.safetensors")
    loaded, most = held()
    assert most == 4
    with pytest.raises(transformers_model.CannotJudgeError, match="finds no"):
        loaded.run(lambda model: model(torch.tensor([[1]])).logits)


def test_a_build_states_the_files_loss_from_transformers(tiny_llama, tmp_path, edgemake):
    done = edgemake("build", f"source.uri={tiny_llama}", "quant=8da4w", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    ids = load_tokenizer(tiny_llama).encode(PLAIN_ENGLISH)[: metrics["scored_tokens"]]
    ours = torch.from_numpy(open_runner(tmp_path / "model.pte").feed(ids, 0, every=True))
    theirs = tiny.make_model()(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours.log_softmax(-1))).sum(-1).mean().item()
    assert metrics["kl"] == pytest.approx(kl, rel=0.01) and kl > 1e-3
    assert metrics["top1"] == pytest.approx(
        np.mean((ours.argmax(1) == theirs.argmax(1)).tolist()), 1e-3
    )
    summary = done.stdout.splitlines()[0]
    assert "KL 0.0" in summary and f"{len(ids)} tokens" in summary and AGREES in done.stdout


def test_all_builds_of_a_checkpoint_share_one_judge(build, tiny_llama):
    build(tiny_llama)
    for words in (["quant=none", "export.context_length=64"], ["backend=llama2c"]):
        built = build(tiny_llama, *words)
        assert [s.status for s in built.stages if s.stage == "verify-source"] == ["cached"]
        assert built.metrics["kl"] == 0 and built.metrics["top1"] == 1


def test_a_full_evaluation_replaces_the_probe_and_a_gate_gets_it(build, tiny_llama):
    probed = build(tiny_llama).metrics
    gated = build(tiny_llama, "gates.max_kl=1", "eval.tokens=400").metrics
    assert (probed["scored_tokens"], probed["probe"]) == (128, True)
    assert gated["scored_tokens"] == 399 and "probe" not in gated


def test_a_build_says_where_transformers_cannot_run(build, tiny_llama):
    whole, short = (build(tiny_llama, *words) for words in ([], ["launcher.memory_gb=0.1"]))
    left = " ".join(short.manifest["verified"]["not_checked"])
    assert "against transformers, as it would take more than launcher.memory_gb" in left
    assert short.metrics["kl"] == pytest.approx(whole.metrics["kl"], rel=0.3)


def test_long_rope_factors_show_in_the_loss_and_fail_a_gate(build, tmp_path):
    tiny.save_model(folder := tmp_path / "phi", "phi3", **FAMILIES["phi3"].TINY["long-factors"])
    assert build(folder, "quant=none", "export.context_length=128").metrics["kl"] == 0
    long = folder, "quant=none", "export.context_length=256"
    assert build(*long).metrics["kl"] > 0.01
    with pytest.raises(VerificationError, match="gates.max_kl"):
        build(*long, "gates.max_kl=0.0001", "eval.window=64", "eval.tokens=128")


@pytest.mark.parametrize("more", [[], ["launcher.memory_gb=0.1"]])
def test_an_int8_cache_that_large_key_biases_ruin_shows_in_the_loss(build, tmp_path, more):
    model = tiny.make_model("qwen2")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[7::16] = 300
    model.save_pretrained(tmp_path / "model")
    built = build(tmp_path / "model", "quant=none", "backend.kv_cache_bits=8", *more)
    assert built.metrics["top1"] < 0.9 and built.metrics["kl"] > 0.01


def test_a_large_loss_warns_and_names_the_next_scheme(build, tmp_path):
    model = tiny.make_model()
    with torch.no_grad():
        model.lm_head.weight *= 4
    model.save_pretrained(tmp_path / "model")

    def fixes(*words):
        return [p.fix for p in build(tmp_path / "model", *words).problems if "loss" in p.message]

    assert "quant=8da8w" in fixes("quant=8da4w")[0] and not fixes()


def test_a_metadata_change_proves_no_logits_again(build, tiny_llama, tmp_path):
    def ran(*words):
        return {each.stage for each in build(tiny_llama, *words).stages if each.status == "ran"}

    ran()
    unique = f"metadata.extra={{place: {tmp_path.parent.name!r}}}"
    assert ran(unique, "metadata.eos_ids=[0]") <= {"link", "fingerprint", "verify", "usage"}


def save_embedder(folder):
    encoders.save_bert(folder)
    encoders.save_modules(folder, {"pooling_mode_mean_tokens": True})


def save_reranker(folder):
    encoders.save_bert(folder, "BertForSequenceClassification")


def fewer_heads(spec):
    return replace(spec, n_heads=1)


TASKS = {
    "cosine": (save_embedder, fewer_heads),
    "score_shift": (save_reranker, fewer_heads),
    "wer_to_float": (media_models.save_whisper, fewer_heads),
    "answer_kl": (media_models.save_smolvlm, lambda s: replace(s, decoder=with_theta(s.decoder))),
}


@pytest.mark.parametrize("metric", TASKS)
def test_every_task_is_judged_and_states_its_loss(build, tmp_path, monkeypatch, metric):
    save, misread = TASKS[metric]
    (folder := tmp_path / "model").mkdir()
    save(folder)
    built = build(folder)
    verified = built.manifest["verified"]
    assert [line for line in verified["not_checked"] if "transformers" in line] == []
    assert sum("transformers" in line for line in verified["checks"]) >= 2
    assert metric in built.metrics and built.metrics["probe"] and built.metrics["scored_tokens"]

    def misreading(*arguments, **options):
        found = read_model(*arguments, **options)
        return replace(found, spec=misread(found.spec))

    monkeypatch.setattr(family_route, "read_model", misreading)
    with pytest.raises(VerificationError, match="otherwise than transformers"):
        build(folder)


@pytest.mark.slow
@pytest.mark.real_model
def test_a_misread_rope_theta_fails_the_build_of_a_real_model(tmp_path, monkeypatch):
    def misreading(*arguments, **options):
        found = read_model(*arguments, **options)
        return replace(found, spec=with_theta(found.spec))

    monkeypatch.setattr(family_route, "read_model", misreading)
    with pytest.raises(VerificationError, match="otherwise than transformers"):
        api.build("smollm2", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
