from dataclasses import replace

import pytest

import tiny
from edgemake import api
from edgemake.build.checking import check_recipe, load_model
from edgemake.checkpoint.packing import Packing
from edgemake.engine.store import Store
from edgemake.quant import auto
from edgemake.recipe.compose import compose


@pytest.fixture
def check(tiny_llama, tmp_path):
    return lambda *words: api.check(None, [f"source.uri={tiny_llama}", *words], root=tmp_path)


@pytest.mark.parametrize(
    ("words", "same_as", "reason"),
    [
        ("", "quant=8da8w", "loses far less"),
        ("quant.embedding.bits=4", "quant=8da8w", "loses far less"),
        ("quant.group_size=64", "quant=8da4w", "group_size"),
        ("quant.classifier.group_size=64", "quant=8da4w", "group_size"),
        ("quant.method=rtn", "quant=8da4w", "method"),
        ("quant.budget_mb=5", "quant=8da4w", "budget_mb"),
        ("gates.max_size_mb=100", "quant=8da8w", "loses far less"),
        ("gates.max_size_mb=0.1", "quant=8da4w", "size gate"),
        ("gates.require=['size_mb<0.1']", "quant=8da4w", "size gate"),
        ("backend=portable", "quant=none", "portable backend"),
        ("backend=llama2c", "quant=none", "llama2c backend"),
        ("backend=vulkan quant.group_size=64", "quant=4w", "vulkan backend"),
    ],
)
def test_auto_takes_the_first_scheme_that_applies(check, words, same_as, reason):
    chosen, named = check("quant=auto", *words.split()), check(same_as, *words.split())
    assert chosen.recipe == named.recipe
    assert reason in chosen.why_scheme and named.why_scheme is None


def test_check_says_what_the_default_chose_and_why(tiny_llama, tmp_path, edgemake):
    printed = edgemake("check", f"source.uri={tiny_llama}", cwd=tmp_path).stdout
    assert "auto chose 8da8w: it loses far less than 4 bits" in printed


def test_a_large_or_quantized_checkpoint_decides_the_width(tmp_path, monkeypatch):
    made = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    composed = compose(None, [f"source.uri={tmp_path / 'model'}"], root=tmp_path)
    model = load_model(composed, Store())
    for limit, scheme in ((made.num_parameters(), "8da4w"), (made.num_parameters() + 1, "8da8w")):
        monkeypatch.setattr(auto, "_MANY_WEIGHTS", limit)
        assert check_recipe(composed, model).quant.scheme == scheme
    monkeypatch.setattr(auto, "_MANY_WEIGHTS", 1)
    for bits, scheme in ((8, "8da8w"), (4, "8da4w")):
        packed = replace(model.checkpoint, packing=Packing("torchao", bits, None, True, False))
        assert auto.choose_scheme(composed, packed, lambda _: False)[0].groups["quant"] == scheme


def test_a_recipe_that_names_8da4w_keeps_the_keys_of_the_one_that_it_extends(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/base.yaml").write_text("quant: {group_size: 64}\n")
    (tmp_path / "recipes/m.yaml").write_text("defaults: [base, override /quant: 8da4w]\n")
    assert compose("m", root=tmp_path).recipe.quant.group_size == 64
