"""Every way of saving one model gives that model."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from checkpoint_forms import EXACT, Original
from edgemake.build import checking, stages
from edgemake.checkpoint.load import read_model
from edgemake.checkpoint.weights import open_weights
from edgemake.engine.store import Store
from edgemake.runtime.open import open_runner


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = tiny.make_model(tie_word_embeddings=request.param)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return Original(folder)


@pytest.mark.parametrize("form", EXACT)
def test_each_form_gives_the_same_spec_and_tensors(original, form, tmp_path, weights_of):
    spec, tensors = weights_of(original.save(form, tmp_path / "model"))
    expected_spec, expected = weights_of(original.folder)
    assert spec == expected_spec
    assert spec.tied == original.config["tie_word_embeddings"]
    for name, tensor in expected.items():
        np.testing.assert_array_equal(tensors[name], tensor, name)
    stored = original.state["model.layers.1.self_attn.k_proj.weight"]
    np.testing.assert_array_equal(tensors["layers.1.k"], stored.float())


@pytest.mark.parametrize("form", ["safetensors-fp16", "torch-fp16"])
def test_fp16_is_read_exactly(original, form, tmp_path, weights_of):
    _, tensors = weights_of(original.save(form, tmp_path / "model"))
    stored = original.state["model.layers.2.mlp.down_proj.weight"]
    np.testing.assert_array_equal(tensors["layers.2.down"], stored.half().float())


def test_forms_build_the_same_bytes(tiny_llama, tmp_path, build):
    forms = ("torch-legacy", "meta-parallel-llama2", "llama2c", "torchtune")
    sources = [tiny_llama, *(Original(tiny_llama).save(form, tmp_path / form) for form in forms)]
    files = {build(source, "verify.enabled=false").model.read_bytes() for source in sources}
    assert len(files) == 1


def test_what_is_left_out_is_named(tiny_llama, tmp_path, check):
    def notes(form):
        return str(
            [p.message for p in check(Original(tiny_llama).save(form, tmp_path / form)).problems]
        )

    assert "dropped stored RoPE frequencies, which are not weights: rope.freqs" in notes("meta")
    assert "also holds epoch, optimizer" in notes("nested-model")


@pytest.mark.parametrize(
    ("family", "pairs"), [("qwen2", False), ("qwen3", False), ("mistral", True)]
)
def test_torchtune_has_each_familys_own_rope_order(family, pairs, tmp_path, weights_of):
    tiny.save_model(tmp_path, family, head_dim=16)
    _, expected = weights_of(tmp_path)
    torch.save(Original(tmp_path).torchtune(pairs), tmp_path / "model.pt")
    _, tensors = weights_of(tmp_path / "model.pt")
    assert all(np.array_equal(tensors[name], expected[name]) for name in expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(copy, tmp_path, weights_of, zipped):
    saved = {"model": Original(copy).state, "callback": Trap(tmp_path / "ran")}
    torch.save(saved, copy / "last.pt", _use_new_zipfile_serialization=zipped)
    assert weights_of(copy / "last.pt")[0].n_layers == 3
    assert not (tmp_path / "ran").exists()
    torch.load(copy / "last.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_reading_holds_only_the_rows_asked_for(tmp_path):
    tiny.save_model(tmp_path, tokenizer=False, vocab_size=60_000)  # two tables of 15 MB
    files = {name: tmp_path / name for name in ("config.json", "model.safetensors")}
    tracemalloc.start()
    try:
        weights = open_weights(files, read_model(files, {}).spec)
        for at in range(0, 60_000, 1000):
            weights.read("classifier", slice(at, at + 1000))
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def smollm2():
    composed = stages.compose("smollm2", [])
    files = checking.load_model(composed, Store()).fetched.files
    return Original(files["config.json"].path.parent)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("form", EXACT)
def test_the_real_model_in_each_form_gives_the_same_bytes(smollm2, form, tmp_path, build):
    options = ("quant=8da4w", "quant.method=rtn")
    built = build(smollm2.save(form, tmp_path / "model"), *options)
    expected = build(smollm2.folder, *options)
    assert built.model.read_bytes() == expected.model.read_bytes()
    for folder in (tmp_path / "model", built.out, expected.out):
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_real_model_in_fp16_gives_nearly_the_same_logits(smollm2, tmp_path, build):
    def logits(source):
        built = build(source, "quant=none", "verify.enabled=false")
        runner = open_runner(built.model)
        rows = [runner.feed([token], i) for i, token in enumerate(range(1000, 1200))]
        shutil.rmtree(built.out)
        return np.concatenate(rows)

    half = smollm2.save("safetensors-fp16", tmp_path / "model")
    difference = np.abs(logits(half) - logits(smollm2.folder)).max()
    print(f"largest difference: {difference:.2g}")
    assert difference < 0.01
