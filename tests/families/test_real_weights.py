"""Families whose real checkpoints can be downloaded."""

import numpy as np
import pytest
import torch

import tiny
from edgemake import api
from edgemake.runtime.open import open_runner
from logits import largest_error

pytestmark = [pytest.mark.real_model, pytest.mark.slow]


@pytest.mark.parametrize("recipe", ["gpt2", "granite4-350m", "olmo2-1b"])
def test_a_float_file_matches_transformers_on_two_texts(recipe, tmp_path, record_property):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    built = api.build(recipe, ["quant=none"], out=tmp_path / "out")
    source = built.manifest["recipe"]["source"]
    name, revision = source["uri"].removeprefix("hf://"), source["revision"]
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name, revision=revision).encode(tiny.TEXT * 5)
    texts = [ids[:200], ids[37:237]]
    with torch.no_grad():
        expected = model(torch.tensor(texts), use_cache=False).logits.numpy()
    assert expected.shape[1] == 200
    record_property("error", error := largest_error(open_runner(built.model), expected, texts))
    assert error < max(1e-3, 1e-5 * np.abs(expected).max())  # GPT-2's logits reach hundreds


@pytest.mark.parametrize("recipe", ["gpt2", "granite4-350m", "olmo2-1b"])
def test_the_default_build_knows_a_capital(recipe, tmp_path):
    built = api.build(recipe, out=tmp_path / "out")
    prompt = (
        "Rome is the capital of Italy. Berlin is the capital of Germany. Paris is the capital of"
    )
    assert "France" in api.run(built.out, prompt, max_new_tokens=4).text
