"""A float file computes what transformers does, and a wrong file is rejected."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import encoders
import tiny
from edgemake import api
from edgemake.recipe.compose import compose
from edgemake.runtime.methods import open_methods
from link_faults import assert_rejected, halve_a_scale, shift_positions, swap_layers

slow, real = pytest.mark.slow, [pytest.mark.slow, pytest.mark.real_model]


def assert_embeds_as(built, model, *how, tolerance=1e-4):
    for text in encoders.SENTENCES:
        done = api.run(built.out, text)
        wanted = encoders.embedding_of(model, done.prompt_ids, *how)
        np.testing.assert_allclose(done.embedding, wanted, atol=tolerance)
        assert done.cut == (text == tiny.TEXT) == (len(done.prompt_ids) == encoders.LIMIT)


def test_an_embedder_matches_transformers_at_every_length_and_with_padding(embedder, build):
    folder, model = embedder
    built = build(folder, "quant=none")
    assert_embeds_as(built, model)
    program, ids = open_methods(built.model), np.random.default_rng(0).integers(0, 128, 48).tolist()
    for length in range(1, encoders.LIMIT + 1):
        mask = [1] * length + [0] * (encoders.LIMIT - length)
        calls = [np.array([[ids[:n]], [mask[:n]]]) for n in (length, encoders.LIMIT)]
        wanted = encoders.embedding_of(model, ids[:length])
        np.testing.assert_allclose(program("forward", calls), [[[wanted]]] * 2, atol=1e-5)


@slow
@pytest.mark.parametrize("backend", ["xnnpack", "portable"])
@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_pooling_is_what_the_modules_state(tmp_path, build, pooling, backend):
    model = encoders.save_bert(tmp_path, "BertForMaskedLM")
    encoders.save_modules(tmp_path, {"pooling_mode": pooling}, normalize=False)
    assert_embeds_as(build(tmp_path, f"backend={backend}", "quant=none"), model, pooling, False)


@slow
@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        ("quant=none export.dtype=fp16", 5e-3),
        ("export.dtype=fp16", 2e-2),
        ("backend=portable export.dtype=bf16", 3e-2),
        ("export.external_weights=true", 2e-2),
        ("quant=8da4w quant.embedding.bits=4", 0.2),
    ],
)
def test_other_forms_build_and_still_return_float32(embedder, reranker, build, words, tolerance):
    assert_embeds_as(build(embedder[0], *words.split()), embedder[1], tolerance=tolerance)
    assert build(reranker[0], *words.split()).manifest["verified"]["ran_on"]


@pytest.mark.parametrize(
    ("family", "pooling", "normalize"),
    [("qwen3", "lasttoken", True), pytest.param("gpt2", "mean", False, marks=slow)],
)
def test_a_decoder_with_modules_is_an_embedder(tmp_path, build, family, pooling, normalize):
    from edgemake.families import FAMILIES

    model = tiny.make_model(family, **next(iter(FAMILIES[family].TINY.values())))
    model.base_model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    encoders.save_modules(tmp_path, {"pooling_mode": pooling}, normalize)
    assert_embeds_as(build(tmp_path, "quant=none"), model, pooling, normalize)


def scores_of(model, tokenizer_file, query, documents):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    for pair in (tokenizer.encode(query, document) for document in documents):
        with torch.no_grad():
            ids, types = torch.tensor([pair.ids]), torch.tensor([pair.type_ids])
            yield model(ids, token_type_ids=types).logits.item()


@pytest.mark.parametrize("function", [None, pytest.param("Sigmoid", marks=slow)])
def test_a_reranker_matches_transformers(tmp_path, build, function):
    named = {"sentence_transformers": {"activation_fn": f"torch.nn.{function}"}} if function else {}
    model = encoders.save_bert(tmp_path, "BertForSequenceClassification", **named)
    built = build(tmp_path, "quant=none")
    done = api.run(built.out, "the fox", documents=encoders.SENTENCES)
    wanted = torch.tensor(
        [*scores_of(model, built.out / "tokenizer.json", "the fox", encoders.SENTENCES)]
    )
    np.testing.assert_allclose(done.scores, wanted.sigmoid() if function else wanted, atol=1e-4)
    assert done.cut and done.score == done.scores[0]


@pytest.mark.parametrize("fault", [swap_layers, halve_a_scale, shift_positions])
@pytest.mark.parametrize(
    "model",
    [
        "embedder",
        pytest.param("reranker", marks=slow),
        *(pytest.param(name, marks=real) for name in ("minilm", "minilm-reranker")),
    ],
)
def test_a_wrongly_linked_file_fails_and_is_not_published(
    request, tmp_path, monkeypatch, model, fault
):
    if model.startswith("minilm"):
        composed = compose(model)
    else:
        composed = compose(None, [f"source.uri={request.getfixturevalue(model)[0]}"])
    assert_rejected(composed, fault, tmp_path, monkeypatch)


@slow
@pytest.mark.parametrize("word", ["export.min_runtime=1.0", "verify.arm=true"])
def test_the_file_runs_on_the_oldest_runtime_and_on_arm(embedder, build, word):
    checks = build(embedder[0], word).manifest["verified"]["checks"]
    assert any(("ARM64" if "arm" in word else "ExecuTorch 1.0.0") in each for each in checks)


@slow
@pytest.mark.real_model
def test_the_real_models_match_transformers_and_minilm_bears_its_default(tmp_path):
    import transformers

    def load(recipe, kind):
        source = compose(recipe).recipe.source
        name, at = source.uri.removeprefix("hf://"), {"revision": source.revision}
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **at)
        built = api.build(recipe, ["quant=none"], out=tmp_path / recipe)
        return built, tokenizer, kind.from_pretrained(name, **at).eval()

    texts = [*encoders.SENTENCES, "", "Größe 東京 🙂", tiny.TEXT * 12]
    whole, tokenizer, model = load("minilm", transformers.AutoModel)
    errors = {"embedding": 0.0, "score": 0.0}
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=256)["input_ids"]
        done = api.run(whole.out, text)
        assert list(done.prompt_ids) == ids
        error = np.abs(done.embedding - encoders.embedding_of(model, ids)).max()
        errors["embedding"] = max(errors["embedding"], float(error))
    built, tokenizer, model = load(
        "minilm-reranker", transformers.AutoModelForSequenceClassification
    )
    for text in filter(None, texts):
        pair = tokenizer(texts[0], text, truncation=True, return_tensors="pt")
        error = api.run(built.out, texts[0], documents=[text]).score - model(**pair).logits.item()
        errors["score"] = max(errors["score"], abs(error))
    small = api.build("minilm", ["eval=quick"], out=tmp_path / "small").metrics
    share = small["size_mb"] / whole.metrics["size_mb"]
    print(json.dumps(errors | {"cosine": small["cosine"], "size": share}))
    assert max(errors.values()) < 1e-4 and small["cosine"] >= 0.99 and share < 0.3
