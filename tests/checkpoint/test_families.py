"""Each family, and LoRA, from transformers or peft to a float .pte."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from edgemake.errors import InputError
from edgemake.interpreter import reference
from edgemake.runtime.open import open_runner

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 200).tolist()
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PHI4 = {"rope_parameters": LONGROPE, "tie_word_embeddings": True, "max_position_embeddings": 8192}
FAMILIES = {
    "llama2": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 48}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 48}),
    "phi4-mini": ("phi3", PHI4 | {"original_max_position_embeddings": 1024}),
    "phi4-mini-long": ("phi3", PHI4 | {"original_max_position_embeddings": 128}),
}


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def largest_error(built, model):
    """Over a prefill longer than any window, then one token at a time."""
    runner = open_runner(built.model)
    rows = [runner.feed([token], i) for i, token in enumerate(TOKENS)]
    expected, prefilled = logits_of(model), runner.feed(TOKENS[:100], 0)[-1]
    return max(
        np.abs(np.concatenate(rows) - expected).max(), np.abs(prefilled - expected[99]).max()
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_transformers(name, tmp_path, build, record_property):
    family, config = FAMILIES[name]
    model = tiny.save_model(tmp_path, family, **config)
    built = build(tmp_path, "quant=none")
    record_property("error", float(error := largest_error(built, model)))
    assert error < 1e-3
    said = [p.message for p in built.problems if "chance" not in p.message]
    assert ["long factors" in message for message in said] == [True] * name.endswith("-long")
    assert (48 in built.manifest["model"]["windows"]) == ("sliding_window" in config)


def adapt(model, **config):
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | config))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return adapted.eval()


EVERYTHING = {
    "target_modules": ["q_proj", "k_proj", "o_proj", "down_proj"],
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, "layers.1.mlp.down_proj": 8},
    "alpha_pattern": {"o_proj": 3},
    "modules_to_save": ["lm_head", "input_layernorm"],
}


def test_lora_matches_peft(tiny_llama, tmp_path, build, record_property):
    adapted = adapt(tiny.make_model(), **EVERYTHING)
    adapted.save_pretrained(tmp_path)
    built = build(tiny_llama, f"source.adapter={tmp_path}", "quant=none")
    record_property("error", float(error := largest_error(built, adapted)))
    assert error < 1e-3 < 0.1 < largest_error(built, tiny.make_model())


class Held(dict):
    def read(self, name, rows=slice(None)):
        return self[name][rows]


def computed(spec, tensors):
    hidden = reference.hidden_states(spec, Held(tensors), torch.tensor([TOKENS]), 1024)[0]
    normed = reference.rms_norm(hidden, torch.from_numpy(tensors["norm"]), spec.norm_eps)
    return normed.numpy() @ tensors["classifier"].T


ADAPTERS = {
    "all-linear": ("llama", {}, {"target_modules": "all-linear"}),
    "dora": ("llama", {}, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "tables": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "bias": "all"}),
    "fused": ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_each_kind_of_adapter_is_merged(name, tmp_path, weights_of):
    family, config, lora = ADAPTERS[name]
    adapted = adapt(tiny.save_model(tmp_path / "base", family, **config), **lora)
    adapted.save_pretrained(tmp_path / "lora", safe_serialization=name != "dora")
    merged = weights_of(tmp_path / "base", f"source.adapter={tmp_path / 'lora'}")
    assert np.abs(computed(*merged) - logits_of(adapted)).max() < 1e-3


def test_an_adapter_fits_a_base_in_metas_order(tiny_llama, tmp_path, weights_of):
    from checkpoint_forms import Original

    adapted = adapt(tiny.make_model(), **EVERYTHING)
    adapted.save_pretrained(tmp_path / "lora")
    base = Original(tiny_llama).save("meta", tmp_path / "base")
    merged = weights_of(base, f"source.adapter={tmp_path / 'lora'}")
    assert np.abs(computed(*merged) - logits_of(adapted)).max() < 1e-3


def test_a_peft_model_saved_whole_is_merged(copy, weights_of):
    adapted = adapt(tiny.make_model(), **EVERYTHING)
    adapted.peft_config["default"].save_pretrained(copy)
    torch.save(adapted.state_dict(), copy / "whole.pt")
    assert np.abs(computed(*weights_of(copy / "whole.pt")) - logits_of(adapted)).max() < 1e-3


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ({"hidden_size": 32}, {}, r"but the model's is \[64, 64\]"),
        ({"num_hidden_layers": 4}, {}, "no place for the adapter's .*layers.3"),
        ({}, {"r": 16}, "the rank 16, but it has 4"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({}, {"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({}, {"lora_alpha": ...}, "no positive number for lora_alpha"),
    ],
)
def test_a_wrong_adapter_is_refused(tiny_llama, tmp_path, check, edit, model, changes, message):
    adapt(tiny.make_model(**model)).save_pretrained(tmp_path)
    edit(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        check(tiny_llama, f"source.adapter={tmp_path}")
