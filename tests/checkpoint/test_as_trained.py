"""A folder builds to the model that its publisher's library loads from it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import media_models
import tiny
from edgemake.checkpoint.weights import open_weights
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.runtime.open import open_runner
from logits import TOKENS, build, checked
from trainers import assert_same_tensors, said, train_lora

pytestmark = pytest.mark.filterwarnings("ignore")


def first(name):
    return next(iter(FAMILIES[name].TINY.values()))


def error_of(found, model):
    """From the files that a stage would be given."""
    files = {
        name: found.model.fetched.files[name].path for name in found.model.checkpoint.weight_files
    }
    spec = found.target.spec
    ours = ReferenceRunner(spec, open_weights(files, spec), 1024).feed(TOKENS, 0, every=True)
    with torch.no_grad():
        theirs = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    return np.abs(ours - theirs).max()


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3_text", {"use_sliding_window": False}),
        ("olmo3", {"rope_parameters": ..., "rope_theta": 1000.0}),
        ("gemma4_text", {"rope_parameters": ..., "rope_theta": 1000.0}),
        ("llama", {"use_scaled_rope": True}),
    ],
)
def test_a_field_that_transformers_ignores_is_noted_and_only_a_recipes_is_obeyed(
    name, changes, tmp_path, edit
):
    tiny.save_model(tmp_path, name, **first(name))
    edit(tmp_path / "config.json", **changes)
    key, value = list(changes.items())[-1]
    assert error_of(found := checked(tmp_path), model := loaded(tmp_path)) < 1e-3
    assert f"says {key} is" in said(found, "note")
    assert (
        error_of(
            checked(
                tmp_path, f"params.{key}={json.dumps(value / 2 if key == 'rope_theta' else value)}"
            ),
            model,
        )
        > 1e-2
    )


def test_params_name_the_family_of_an_unknown_model_type(copy, edit):
    model = loaded(copy)
    edit(copy / "config.json", model_type="acme", architectures=["AcmeForCausalLM"])
    with pytest.raises(InputError, match="a text generator, AcmeForCausalLM, that has no family"):
        checked(copy)
    assert error_of(checked(copy, "params.model_type=llama"), model) < 1e-3


def test_the_context_is_the_trained_length_and_a_longer_one_keeps_the_window(tmp_path):
    model = tiny.save_model(tmp_path, "mistral", max_position_embeddings=64, sliding_window=64)
    assert checked(tmp_path).target.export.context_length == 64
    assert error_of(checked(tmp_path, "export.context_length=256"), model) < 1e-3


def test_an_adapter_beside_its_base_is_merged_as_from_pretrained_does(copy, tmp_path):
    train_lora(tiny.make_model()).save_pretrained(copy)
    assert (
        error_of(found := checked(copy), loaded(copy)) < 1e-3 < error_of(found, tiny.make_model())
    )
    other = train_lora(tiny.make_model(), r=2)
    other.save_pretrained(tmp_path / "other")
    assert error_of(checked(copy, f"source.adapter={tmp_path / 'other'}"), other) < 1e-3
    shared = checked(copy, f"source.adapters.a={copy}")
    assert error_of(shared, tiny.make_model()) < 1e-3


def test_an_adapter_on_every_matrix_of_a_multimodal_model_is_merged_into_its_text_model(tmp_path):
    text = tiny.make_model("qwen3_5_text", **first("qwen3_5_text"))
    sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision = sizes | {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path / "base")
    (adapted := train_lora(model, target_modules="all-linear")).save_pretrained(tmp_path / "a")
    found = checked(tmp_path / "base", f"source.adapter={tmp_path / 'a'}")
    assert error_of(found, adapted) < 1e-3 < error_of(found, text)


@pytest.mark.parametrize("save", [media_models.save_whisper, media_models.save_smolvlm])
def test_an_adapter_is_merged_into_a_model_that_listens_or_looks(save, tmp_path, weights_of):
    (base := tmp_path / "base").mkdir()
    adapted = train_lora(save(base)[0], target_modules=["q_proj", "v_proj", "fc1"])
    adapted.save_pretrained(tmp_path / "a")
    adapted.merge_and_unload().save_pretrained(tmp_path / "weights")
    merged = shutil.copytree(base, tmp_path / "merged")
    shutil.copy(tmp_path / "weights" / "model.safetensors", merged)
    found = weights_of(base, f"source.adapter={tmp_path / 'a'}")
    assert_same_tensors(found, weights_of(merged), 1e-5)


def test_an_unmerged_adapter_follows_a_family_that_reorders_its_heads(tmp_path):
    model = tiny.save_model(tmp_path / "base", "cohere2", **first("cohere2"))
    (adapted := train_lora(model, target_modules=["q_proj", "k_proj"])).save_pretrained(
        tmp_path / "a"
    )
    words = ["quant=none", "verify.enabled=false", f"source.adapters.a={tmp_path / 'a'}"]
    built = build(tmp_path / "base", tmp_path / "out", *words)
    ours = open_runner(built.out / "a.pte").feed(TOKENS[:20], 0)[-1]
    with torch.no_grad():
        assert (
            np.abs(ours - adapted(torch.tensor([TOKENS[:20]])).logits[0, -1].numpy()).max() < 1e-3
        )


# What mlx_lm needs beside transformers' config. It has no LFM3.
FOR_MLX = {
    "gpt2": {"n_ctx": 1024},
    "gemma4_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["attention"] * 3, "intermediate_size": 96},
    "lfm2": {"block_dim": 64, "block_ff_dim": 128, "full_attn_idxs": [1]},
    "olmo3": {"rope_theta": 5e5},
    "qwen3_5_text": {"full_attention_interval": 2},
}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "lfm3"])
def test_what_mlx_converted_gives_the_originals_logits(name, tmp_path, edit):
    mlx_lm = pytest.importorskip("mlx_lm", reason="MLX has no build for this system")
    model = tiny.save_model(base := tmp_path / "base", name, **first(name))
    if name == "gpt2":  # as it is published
        model.base_model.save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    ropes = config.get("rope_parameters") or {}
    older = {key: ropes[key] for key in ("rope_theta",) if key in ropes}
    edit(base / "config.json", **older | FOR_MLX.get(name, {}))
    if name == "qwen3_5_text":  # it knows only the multimodal model's config
        text = json.loads((base / "config.json").read_text())
        (base / "config.json").write_text(
            json.dumps({"model_type": "qwen3_5", "text_config": text})
        )
    mlx_lm.convert(str(base), str(tmp_path / "mlx"), dtype="float32")
    assert error_of(checked(tmp_path / "mlx"), model) < 1e-3
