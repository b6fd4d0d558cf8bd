"""The families as they are published: at their true shapes, inside multimodal models, adapted."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from edgemake import api
from edgemake.checkpoint.weights import open_weights
from edgemake.errors import InputError
from edgemake.families import FAMILIES, MEDIA
from edgemake.graph.state import states
from edgemake.interpreter.reference import ReferenceRunner
from logits import TOKENS, checked
from published import SHAPES, describe


def hollow(name, folder):
    """A checkpoint of the true shapes, whose tensors are a hole in a sparse file."""
    (config, shapes), header, end = describe(name), {}, 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    config.save_pretrained(folder)
    with Path(folder, "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(file.tell() + end - 2)
        file.write(b"\x80\x3f")  # so that a classifier differs from the embedding
    return [f"source.uri={folder}", "source.revision=null"]


# A check hashes the whole checkpoint, so every run has only the smallest of three families.
_QUICK = ("gemma3-270m", "qwen3_5-0_8b", "lfm2-350m")
RECIPES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK))
    for name, (kind, _) in SHAPES.items()
    if kind != "llama"
]


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_passes_check_at_its_true_shapes(name, tmp_path):
    report = api.check(name, [*hollow(name, tmp_path), "params.tie_word_embeddings=null"])
    assert report.family == SHAPES[name][0]
    assert [p.key for p in report.problems if p.severity == "warning"] == ["source.tokenizer"]


def test_ring_caches_take_under_a_third_of_full_ones(tmp_path):
    hollow("gemma3-1b", tmp_path)
    parts = checked(tmp_path).target.spec.parts
    rings, full = (sum(s.size for s in states(parts, 8192, chunk)) for chunk in (512, 8192))
    assert full == 26 * 2 * 8192 * 256
    assert rings <= full / 3


def first(name):
    return next(iter(FAMILIES[name].TINY.values()))


def computed(folder, *overrides):
    found = checked(folder, *overrides)
    spec, files = found.target.spec, {n: f.path for n, f in found.model.fetched.files.items()}
    return found, ReferenceRunner(spec, open_weights(files, spec), 1024).feed(TOKENS, 0, every=True)


@pytest.mark.parametrize("layout", ["language_model.model.", "model.language_model."])
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.WRAPPERS])
def test_the_text_model_inside_a_multimodal_one_builds(name, layout, tmp_path):
    tiny.save_model(tmp_path, name, **first(name))
    _, alone = computed(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {key.replace("model.", layout, 1): tensor for key, tensor in tensors.items()}
    tensors["model.vision_tower.layers.0.mlp.up_proj.weight"] = torch.ones(3, 3)
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": FAMILIES[name].WRAPPERS[0], "eos_token_id": [0, 2], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"vision_config": {"depth": 1}}))
    (tmp_path / "generation_config.json").unlink()
    is_built_whole = any(outer["model_type"] in family.TYPES for family in MEDIA.values())
    found, inside = computed(tmp_path, *[f"params.model_type={name}"] * is_built_whole)
    np.testing.assert_array_equal(inside, alone)
    assert found.target.eos_ids == (0, 2)
    assert any("left out: vision_tower" in problem.message for problem in found.problems)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_on_every_matrix_is_merged_as_peft_applies_it(name, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = tiny.save_model(tmp_path / "base", name, **first(name))
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
        expected = adapted(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    adapted.save_pretrained(tmp_path / "lora")
    _, merged = computed(tmp_path / "base", f"source.adapter={tmp_path / 'lora'}")
    assert (
        np.abs(merged - expected).max()
        < 1e-3
        < np.abs(computed(tmp_path / "base")[1] - expected).max()
    )


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"]}, "Mamba layers"),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 3}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "mixtures of experts"),
        ("gemma4_text", {"enable_moe_block": True}, "mixtures of experts"),
        ("qwen3_5_text", {"model_type": "qwen3_5_moe_text"}, "mixtures of experts"),
        ("llama", {"model_type": "mamba2"}, "Mamba layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_what_is_not_built_is_refused_by_name(name, changes, named, tmp_path):
    tiny.save_model(tmp_path, name, **first(name))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InputError, match=named):
        checked(tmp_path)


@pytest.mark.parametrize("classes", ["FSDPLlamaForCausalLM", "LlamaModel"])
def test_a_trainers_class_name_is_known(classes, tmp_path):
    tiny.save_model(tmp_path, tie_word_embeddings=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [classes]}))
    assert not checked(tmp_path).problems


def test_a_small_gate_stays_float_until_a_rule_names_it(tmp_path):
    tiny.save_model(tmp_path, "qwen3_5_text", **first("qwen3_5_text"))
    found = checked(tmp_path)
    assert "layers.0.in_proj_a" not in found.target.layout
    assert any("in_proj_b, in_proj_a stays float" in p.message for p in found.problems)
    ruled = checked(tmp_path, "quant.rules=[{match: '*.in_proj_?', bits: 8}]")
    assert ruled.target.layout["layers.0.in_proj_a"].bits == 8
    with pytest.raises(InputError, match="layers.N.in_proj_qkv, in_proj_z"):
        checked(tmp_path, "quant.rules=[{match: '*.conv', bits: 8}]")
