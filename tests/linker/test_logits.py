"""A float .pte computes what transformers does, and a linked one what a whole one does."""

import numpy as np
import pytest
import torch

import tiny
from edgemake.build import stages
from logits import build, expected_of, logits_of

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ({}, []),
        ({"tie_word_embeddings": True}, []),
        ({"rope_parameters": LLAMA3}, []),
        ({"num_key_value_heads": 4}, []),
        ({}, ["export.logits=all"]),
        ({}, ["export.external_weights=true"]),
        ({}, ["export.dynamic_shape=false"]),
        ({}, ["backend=portable", "export.context_length=200"]),
    ],
    ids=["plain", "tied", "llama3", "no-gqa", "all-logits", "ptd", "static", "portable"],
)
def test_float_pte_matches_transformers(tmp_path, config, overrides):
    model = tiny.save_model(tmp_path / "model", **config)
    built = build(tmp_path / "model", tmp_path / "out", "quant=none", *overrides)
    assert np.abs(logits_of(built) - expected_of(model)).max() < 1e-3


@pytest.mark.parametrize(
    "scheme",
    [
        ["quant=none"],
        ["quant=8da8w"],
        ["quant=8da4w", "quant.embedding.bits=4"],
        ["quant.outlier_columns=32", "quant.group_size=32"],
    ],
    ids=lambda scheme: scheme[0],
)
def test_linked_program_equals_one_lowered_whole(tmp_path, scheme):
    tiny.save_model(tmp_path / "model", num_hidden_layers=2)
    plain = ("backend.decode_path=false", "backend.kv_cache_bits=32")
    linked = build(tmp_path / "model", tmp_path / "linked", *scheme, *plain)
    whole = build(tmp_path / "model", tmp_path / "whole", *scheme, "export.link=false")
    np.testing.assert_array_equal(logits_of(linked), logits_of(whole))
    memory = [built.manifest["runtime"]["planned_memory_bytes"] for built in (linked, whole)]
    assert memory[0] <= 1.1 * memory[1]


def test_layers_of_different_widths_link_into_one_program(tiny_llama, tmp_path):
    built = build(
        tiny_llama, tmp_path / "out", "quant=8da4w", "quant.rules=[{match: layers.1.*, bits: 8}]"
    )
    blocks = [s.label for s in built.stages if s.stage == "compile" and "block" in s.label]
    assert sorted(blocks) == ["block (4-bit/32)", "block (8-bit)", "last block (4-bit/32)"]
    assert built.manifest["verified"]["ran_on"]


@pytest.mark.slow
def test_bf16_on_the_portable_backend_is_close_to_transformers(tiny_llama, tmp_path):
    overrides = ("backend=portable", "export.dtype=bf16", "export.context_length=200")
    built = build(tiny_llama, tmp_path / "out", *overrides)
    assert np.abs(logits_of(built) - expected_of(tiny.make_model())).mean() < 0.05


def test_an_int8_cache_is_small_and_close_to_the_float_one(tiny_llama, tmp_path):
    small = build(tiny_llama, tmp_path / "small", "quant=none", "backend.kv_cache_bits=8")
    full = build(tiny_llama, tmp_path / "full", "quant=none")
    assert 0 < np.abs(logits_of(small) - logits_of(full)).mean() < 0.02
    saved = [built.manifest["runtime"]["planned_memory_bytes"] for built in (full, small)]
    assert saved[0] - saved[1] > 0.4 * (2 * 3 * 1024 * 32 * 4)  # k and v, layers, context, width


def test_fp16_is_close_to_transformers_and_half_the_size(tiny_llama, tmp_path):
    half = build(tiny_llama, tmp_path / "half", "quant=none", "export.dtype=fp16")
    full = build(tiny_llama, tmp_path / "full", "quant=none")
    assert np.abs(logits_of(half) - expected_of(tiny.make_model())).max() < 0.1
    assert half.metrics["size_mb"] < 0.6 * full.metrics["size_mb"]


@pytest.mark.real_model
def test_the_real_model_in_float_matches_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    built = stages.build("smollm2", ["quant=none"], out=tmp_path / "out")
    source = built.manifest["recipe"]["source"]
    name, revision = source["uri"].removeprefix("hf://"), source["revision"]
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name, revision=revision).encode(tiny.TEXT * 4)[:200]
    assert len(tokens) == 200
    assert np.abs(logits_of(built, tokens) - expected_of(model, tokens)).max() < 1e-3
