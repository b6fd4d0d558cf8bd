"""`source.adapters`: a small NAME.pte for each LoRA, over one model.ptd. PEFT is the judge."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import tiny
from edgemake import api
from edgemake.errors import InputError, VerificationError
from edgemake.formats.pte.outline import read_outline
from logits import build, checked, expected_of, logits_of
from projects import commit, isolated_tools, run  # noqa: F401
from trainers import train_lora

SHORT = "export.context_length=256"
LORAS = {
    "wide": {"target_modules": "all-linear", "use_rslora": True},
    "narrow": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "r": 2},
}


def save_lora(base, folder, **config):
    model = train_lora(AutoModelForCausalLM.from_pretrained(base), **config)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    """The overrides that name two adapters, their folder, and PEFT's logits with each."""
    folder = tmp_path_factory.mktemp("adapters")
    logits = {n: expected_of(save_lora(tiny_llama, folder / n, **c)) for n, c in LORAS.items()}
    return [SHORT, *(f"source.adapters.{name}={folder / name}" for name in LORAS)], folder, logits


@pytest.fixture(scope="module")
def quantized(tiny_llama, trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    return build(tiny_llama, out, *trained[0], "eval=quick", "eval.tokens=256")


def logits_in(path):
    return logits_of(SimpleNamespace(model=path))


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["backend=portable"], marks=pytest.mark.slow),
        pytest.param(["backend.decode_path=false"], marks=pytest.mark.slow),
        pytest.param(["launcher.memory_gb=0.1"], marks=pytest.mark.slow),
        pytest.param(["export.min_runtime=1.0"], marks=pytest.mark.slow),
    ],
)
def test_each_float_file_gives_pefts_logits(tiny_llama, trained, tmp_path, more):
    words, _, expected = trained
    built = build(tiny_llama, tmp_path, "quant=none", *words, *more)
    base = expected_of(AutoModelForCausalLM.from_pretrained(tiny_llama))
    np.testing.assert_allclose(logits_of(built), base, atol=1e-3)
    for name, logits in expected.items():
        assert np.abs(logits - base).max() > 0.05
        np.testing.assert_allclose(logits_in(tmp_path / f"{name}.pte"), logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("phi3", {}),
        ("gpt2", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("gemma2", {"head_dim": 16}),
    ],
)
def test_fused_transposed_and_biased_matrices_take_an_adapter(tmp_path, family, config):
    if family == "gpt2":
        config |= dict.fromkeys(("intermediate_size", "num_key_value_heads", "rms_norm_eps"), ...)
    tiny.save_model(tmp_path / "base", family, **config)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    adapted = train_lora(model, target_modules="all-linear")
    adapted.save_pretrained(tmp_path / "a")
    build(
        tmp_path / "base", tmp_path / "out", "quant=none", SHORT, f"source.adapters.a={tmp_path}/a"
    )
    np.testing.assert_allclose(logits_in(tmp_path / "out/a.pte"), expected_of(adapted), atol=1e-3)


def test_the_weights_are_those_of_a_build_without_adapters(tiny_llama, quantized, tmp_path):
    build(tiny_llama, tmp_path, SHORT, "export.external_weights=true", "verify.enabled=false")
    assert (tmp_path / "model.ptd").read_bytes() == (quantized.out / "model.ptd").read_bytes()
    assert [path.name for path in quantized.out.glob("*.ptd")] == ["model.ptd"]
    own = read_outline(quantized.out / "narrow.pte").named_data.values()
    assert sum(size for _, size in own) == 4 * 2 * (64 + 32 + 64 + 128)


def test_each_is_verified_scored_and_listed(quantized):
    manifest = quantized.manifest
    for name in LORAS:
        assert manifest["adapters"][name]["model_file"] in manifest["outputs"]
        assert any("text runner" in c for c in manifest["adapters"][name]["verified"]["checks"])
        assert f"{name}.pte" in (quantized.out / "USAGE.md").read_text()
    wide = quantized.metrics["adapters"]["wide"]
    assert wide["float_perplexity"] != quantized.metrics["float_perplexity"]
    assert wide["kl"] < 2 * quantized.metrics["kl"]


def test_run_eval_and_inspect_take_an_adapters_file(tiny_llama, quantized):
    path = quantized.out / "wide.pte"
    answers = [api.run(file, "Once upon", max_new_tokens=8) for file in (path, quantized.out)]
    assert answers[0].text != answers[1].text
    assert not api.inspect(path, runtime="host").verdict.failures
    found = api.evaluate(path, reference=tiny_llama, tokens=64, speed=False)
    assert found.size_mb == quantized.metrics["adapters"]["wide"]["size_mb"]
    assert found.quality.kl > 2 * quantized.metrics["adapters"]["wide"]["kl"]  # not the base model


def test_a_gate_holds_for_each_adapter(tiny_llama, trained, quantized, tmp_path):
    limit = quantized.metrics["adapters"]["narrow"]["size_mb"]
    with pytest.raises(VerificationError) as raised:
        build(
            tiny_llama, tmp_path / "out", *trained[0], "quant=8da8w", f"gates.max_size_mb={limit}"
        )
    (failed,) = (each for each in raised.value.problems if each.severity == "error")
    assert failed.message.startswith("adapter wide: the model's size is")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_verify_catches_a_file_without_its_adapter(tiny_llama, trained, tmp_path, monkeypatch):
    from edgemake.linker import stage

    opened = stage.open_updates
    monkeypatch.setattr(stage, "open_updates", lambda f: {n: 0 * m for n, m in opened(f).items()})
    monkeypatch.setenv("EDGEMAKE_CACHE", str(tmp_path / "store"))
    with pytest.raises(VerificationError, match="not those of the same weights"):
        build(tiny_llama, tmp_path / "out", *trained[0])


def test_the_command_line_takes_them_as_a_mapping(tiny_llama, trained):
    found = checked(tiny_llama, f"source.adapters={{a:'{trained[1]}/narrow'}}").model.adapters
    assert found["a"].spec.ranks == (("layers.1.k", 2), ("layers.1.up", 2))


def refusal(base, *words):
    with pytest.raises(InputError) as raised:
        checked(base, *words)
    (problem,) = (each for each in raised.value.problems if each.severity == "error")
    return problem


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("backend=llama2c", "backend.name"),
        ("export.link=false", "export.link"),
        ("quant.method=guided", "quant.method"),
        ("quant.budget_mb=1", "quant.budget_mb"),
        ("source.adapter={}/wide", "source.adapter"),
        ("source.adapters.Model={}/wide", "source.adapters.Model"),
        ("source.adapters.WIDE={}/wide", "source.adapters.WIDE"),
        ("source.adapters.gone={}/gone", "source.adapters.gone"),
        ("eval.examples={}/examples.jsonl", "eval.examples"),
    ],
)
def test_check_names_what_cannot_go_with_them(tiny_llama, trained, word, key):
    words, folder, _ = trained
    (folder / "examples.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    assert refusal(tiny_llama, *words, word.format(folder)).key == key


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "norm"),
        ({"target_modules": ["q_proj", "lm_head"]}, "changes classifier"),
        ({"trainable_token_indices": [5]}, "changes embedding"),
    ],
)
def test_an_adapter_that_changes_shared_weights_is_refused(tiny_llama, tmp_path, config, said):
    save_lora(tiny_llama, tmp_path, **config)
    problem = refusal(tiny_llama, f"source.adapters.a={tmp_path}")
    assert problem.key == "source.adapters.a"
    assert said in problem.message


def test_an_adapter_with_its_own_template_or_eos_needs_them_stated(tiny_llama, trained, tmp_path):
    own = shutil.copytree(trained[1] / "narrow", tmp_path / "own")
    word = f"source.adapters.a={own}"
    (own / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    assert "metadata.eos_ids" in refusal(tiny_llama, word).fix
    (own / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "chat template" in refusal(tiny_llama, word, "metadata.eos_ids=[0,2]").message
    stated = checked(tiny_llama, word, "metadata.eos_ids=[0,2]", f"source.tokenizer={tiny_llama}")
    assert any("adapter's own chat_template" in each.message for each in stated.problems)


@pytest.mark.slow
def test_a_release_is_fetched_scored_and_reproduced(tiny_llama, trained, tmp_path, edgemake):
    root = tmp_path / "project"
    edgemake("init", root, "--remote", tmp_path / "remote")
    shutil.copytree(tiny_llama, root / "base")
    shutil.copytree(trained[1] / "wide", root / "runs/checkpoint-9")
    recipe = {"source": {"uri": "base", "adapters": {"support": "runs"}}, "gates": {"max_kl": 1}}
    (root / "recipes/bot.yaml").write_text(json.dumps(recipe))
    edgemake("track", "bot", cwd=root)
    run(root, "dvc", "repro")
    commit(root)
    edgemake("release", "bot", "1.0.0", cwd=root)
    assert "### support.pte" in (root / "releases/bot/MODEL_CARD.md").read_text()
    assert "the bytes match" in edgemake("reproduce", "bot@1.0.0", cwd=root).stdout
    edgemake("get", "bot@1.0.0", "--out", "got", cwd=root)
    metrics = json.loads((root / "got/metrics.json").read_text())["adapters"]["support"]
    found = json.loads(edgemake("eval", "got/support.pte", "--no-speed", "--json", cwd=root).stdout)
    assert found["quality"]["float_perplexity"] == metrics["float_perplexity"]
    assert found["quality"]["kl"] == pytest.approx(metrics["kl"], rel=0.1)
