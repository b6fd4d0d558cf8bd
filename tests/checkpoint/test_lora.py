"""LoRA, from peft to a float .pte."""

import numpy as np
import pytest
import torch

import tiny
from edgemake.errors import InputError
from edgemake.interpreter import reference
from edgemake.runtime.open import open_runner
from trainers import train_lora

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 200).tolist()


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


EVERYTHING = {
    "target_modules": ["q_proj", "k_proj", "o_proj", "down_proj"],
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, "layers.1.mlp.down_proj": 8},
    "alpha_pattern": {"o_proj": 3},
    "modules_to_save": ["lm_head", "input_layernorm"],
}


def test_lora_matches_peft(tiny_llama, tmp_path, build, record_property):
    adapted = train_lora(tiny.make_model(), **EVERYTHING)
    adapted.save_pretrained(tmp_path)
    built = build(tiny_llama, f"source.adapter={tmp_path}", "quant=none")
    record_property("error", float(error := largest_error(built, adapted)))
    assert error < 1e-3 < 0.1 < largest_error(built, tiny.make_model())


class Held(dict):
    def read(self, name, rows=slice(None)):
        return self[name][rows]


def computed(spec, tensors):
    hidden = reference.hidden_states(spec, Held(tensors), torch.tensor([TOKENS]), 1024)[0]
    return reference.logits(spec, Held(tensors), hidden).numpy()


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
    adapted = train_lora(tiny.save_model(tmp_path / "base", family, **config), **lora)
    adapted.save_pretrained(tmp_path / "lora", safe_serialization=name != "dora")
    merged = weights_of(tmp_path / "base", f"source.adapter={tmp_path / 'lora'}")
    assert np.abs(computed(*merged) - logits_of(adapted)).max() < 1e-3


def test_an_adapter_fits_a_base_in_metas_order(tiny_llama, tmp_path, weights_of):
    from checkpoint_forms import Original

    adapted = train_lora(tiny.make_model(), **EVERYTHING)
    adapted.save_pretrained(tmp_path / "lora")
    base = Original(tiny_llama).save("meta", tmp_path / "base")
    merged = weights_of(base, f"source.adapter={tmp_path / 'lora'}")
    assert np.abs(computed(*merged) - logits_of(adapted)).max() < 1e-3


def test_a_peft_model_saved_whole_is_merged(copy, weights_of):
    adapted = train_lora(tiny.make_model(), **EVERYTHING)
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
    train_lora(tiny.make_model(**model)).save_pretrained(tmp_path)
    edit(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        check(tiny_llama, f"source.adapter={tmp_path}")
