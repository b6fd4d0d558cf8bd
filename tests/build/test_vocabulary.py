"""export.vocabulary: a smaller file that computes what the whole model does, for fewer tokens."""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import encoders
import tiny
from edgemake import api
from edgemake.checkpoint.load import read_model
from edgemake.checkpoint.weights import open_weights
from edgemake.families import FAMILIES
from edgemake.formats.kept_ids import write_kept
from edgemake.runtime.open import open_runner

TRAIN, PROMPT = "The quick brown fox jumps over the lazy dog.", "The quick brown fox"
OTHER = "What is the capital of France? It is Paris."


def rows(path, *prompts):
    path.write_text("\n".join(json.dumps({"prompt": p, "completion": "dog"}) for p in prompts))
    return path


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its model also stops at the last token, which the cut moves."""
    root = tmp_path_factory.mktemp("project")
    tiny.save_tokenizer(root)
    last = Tokenizer.from_file(str(root / "tokenizer.json")).get_vocab_size() - 1
    model = tiny.save_model(root / "model", eos_token_id=[2, last])
    (root / "train.txt").write_text(TRAIN)
    (root / "other.txt").write_text(OTHER * 3)
    rows(root / "dev.jsonl", PROMPT, OTHER)
    words = [f"source.uri={root / 'model'}", f"export.vocabulary.text={root / 'train.txt'}"]
    return root, model, words, last


@pytest.fixture(scope="module")
def built(project):
    root, _, words, _ = project
    scored = [f"eval.text={root / 'other.txt'}", f"eval.examples={root / 'dev.jsonl'}"]
    words = [*words, *scored, "eval.max_new_tokens=6", "quant=none"]
    return api.build(None, words, root=root, out=root / "out")


def kept_of(out):
    return json.loads((out / "kept_token_ids.json").read_text())["source_ids"]


def test_the_file_gives_the_whole_models_logits_for_the_kept_tokens(project, built):
    root, model, _, last = project
    kept, ids = kept_of(built.out), api.Session(built.out).prompt_ids(PROMPT)
    source_ids = AutoTokenizer.from_pretrained(root / "model")(PROMPT).input_ids
    assert [kept[each] for each in ids] == source_ids
    expected = model(torch.tensor([source_ids])).logits[0, -1, kept].detach().numpy()
    np.testing.assert_allclose(open_runner(built.model).feed(ids, 0)[-1], expected, atol=1e-4)
    assert built.manifest["model"]["vocab_size"] == len(kept) < tiny.VOCAB - 40
    assert built.manifest["metadata"]["eos_ids"] == [2, len(kept) - 1] and kept[-1] == last
    assert "export.vocabulary.text" in built.manifest["inputs"]


def test_kl_is_over_the_kept_tokens_and_dropped_mass_is_the_rest(project, built):
    root, model, _, _ = project
    kept = kept_of(built.out)
    ids = torch.tensor([kept[each] for each in api.Session(built.out).prompt_ids(OTHER * 3)])
    odds = model(ids[None]).logits[0, :-1].detach().softmax(-1)
    perplexity = (-odds.gather(1, ids[1:, None]).log().mean()).exp().item()
    dropped = 1 - odds[:, kept].sum(1).mean().item()
    again = api.evaluate(built.out, text=root / "other.txt", reference=root / "model", speed=False)
    for figures in (built.metrics, vars(again.quality)):
        assert figures["kl"] < 1e-6 and figures["top1"] == 1
        assert figures["dropped_mass"] == pytest.approx(dropped, rel=1e-3)
        assert figures["float_perplexity"] == pytest.approx(perplexity, rel=1e-3)


def test_the_float_model_answers_with_its_whole_vocabulary(project, built):
    root, model, _, last = project
    options = {"reference": root / "model", "max_new_tokens": 6, "tokens": 8, "speed": False}
    done = api.evaluate(built.out, examples=root / "dev.jsonl", **options)
    theirs = AutoTokenizer.from_pretrained(root / "model")
    ids = theirs(PROMPT, return_tensors="pt").input_ids
    new = model.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    assert set(new) - set(kept_of(built.out))
    assert done.answers[0].float_answer == theirs.decode(new).strip() != done.answers[0].answer
    for problems in (built.problems, done.problems):
        assert any("1 of the 2 examples use tokens that were dropped" in str(p) for p in problems)


def test_dropped_mass_is_stated_by_default_and_can_be_gated(project, tmp_path):
    words = [*project[2], "backend=llama2c", "quant=q8_0", "metadata.eos_ids=[2]"]
    lost = api.build(None, words, out=tmp_path / "out").metrics["dropped_mass"]
    with pytest.raises(api.VerificationError, match="(?s)over gates.max_dropped_mass.*more tokens"):
        api.build(None, [*words, f"gates.max_dropped_mass={lost / 2}"], out=tmp_path / "out")
    whole = [words[0], *words[2:], "gates.max_dropped_mass=0"]
    assert api.build(None, whole, out=tmp_path / "out").metrics["size_mb"]


def test_the_vocabulary_is_never_chosen_by_the_examples_that_gate_it(project, tmp_path):
    root, _, (source, _), _ = project
    asked = [f"A question, number {number}?" for number in range(4)]
    dev = rows(tmp_path / "dev.jsonl", *asked)

    def check(text, key="eval.examples"):
        return api.check(None, [source, f"{key}={dev}", f"export.vocabulary.text={text}"])

    for key in ("eval.examples", "eval.text"):
        with pytest.raises(api.InputError, match=f"export.vocabulary.text is {key}"):
            check(shutil.copy(dev, tmp_path / "copy.jsonl"), key)
    with pytest.raises(api.InputError, match="holds 4 of the 4 examples"):
        check(rows(tmp_path / "all.jsonl", TRAIN, *asked))
    problems = check(rows(tmp_path / "one.jsonl", TRAIN, asked[2])).problems
    assert any("holds 1 of the 4 examples" in each.message for each in problems)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("export.vocabulary.scripts=[Chinese]", "(?s)Chinese is not a script.*Han"),
        ("export.vocabulary.text=gone.txt", "which is not a file"),
    ],
)
def test_a_mistake_is_named(project, word, cause):
    with pytest.raises(api.InputError, match=cause):
        api.check(None, [project[2][0], word])


def test_an_embedder_keeps_its_vectors_and_is_scored_against_the_whole_model(tmp_path):
    model = encoders.save_bert(source := tmp_path / "model")
    encoders.save_modules(source, {"pooling_mode_mean_tokens": True})
    (tmp_path / "train.txt").write_text(TRAIN)
    (tmp_path / "other.txt").write_text(f"{OTHER} {tiny.TEXT}")
    words = [f"source.uri={source}", f"export.vocabulary.text={tmp_path / 'train.txt'}"]
    words += ["quant=none", "eval=quick", f"eval.text={tmp_path / 'other.txt'}", "eval.tokens=48"]
    built = api.build(None, words, out=tmp_path / "out")
    assert built.manifest["model"]["vocab_size"] < 80
    expected = encoders.embedding_of(model, AutoTokenizer.from_pretrained(source)(TRAIN).input_ids)
    np.testing.assert_allclose(api.run(built.out, TRAIN).embedding, expected, atol=1e-5)
    options = {"text": tmp_path / "other.txt", "tokens": 48, "speed": False}
    again = api.evaluate(built.out, reference=source, **options)
    assert again.quality["cosine"] == built.metrics["cosine"] < 0.99


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_every_table_of_tokens_is_cut_and_nothing_else(tmp_path, name):
    config = next(iter(FAMILIES[name].TINY.values())) | {"tie_word_embeddings": True}
    tiny.save_model(tmp_path, name, **config)
    files = {path.name: path for path in tmp_path.iterdir()}
    spec, kept = read_model(files, {}).spec, [0, 2, 5, 200, 383]
    write_kept(listed := tmp_path / "kept_token_ids.json", kept, tiny.VOCAB)
    whole, smaller = open_weights(files, spec), spec.with_table(len(kept), spec.tied)
    cut = open_weights(files | {listed.name: listed}, smaller)
    for key, shape in smaller.shapes().items():
        rows = kept if shape[0] == len(kept) else slice(None)
        assert cut.read(key).shape == shape and np.array_equal(cut.read(key), whole.read(key)[rows])


def test_a_sweep_compares_a_cut_vocabulary_with_the_whole(project, tmp_path):
    root, _, (source, _), _ = project
    words = [source, f"export.vocabulary.text=null,{root / 'train.txt'}", "metadata.eos_ids=[2]"]
    words += ["backend=llama2c", "quant=q8_0", "eval.tokens=64", "sweep.speed_runs=0"]
    swept = api.sweep(None, words, root=tmp_path, best="size_mb", where=["dropped_mass<=0.01"])
    whole, cut = swept.points
    assert cut.metrics["size_mb"] < whole.metrics["size_mb"] and swept.choice.point == 1


@pytest.mark.slow
@pytest.mark.real_model
def test_multilingual_minilm_in_latin_gives_the_same_vectors_for_german_and_spanish(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = "source.uri=hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    whole = api.build(None, [source, "verify.enabled=false"], out=tmp_path / "whole")
    cut = api.build(None, [source, "export.vocabulary.scripts=[Latin]"], out=tmp_path / "cut")
    print(whole.metrics, cut.metrics)
    assert cut.metrics["size_mb"] < 72 < whole.metrics["size_mb"]
    texts = [
        "Die Straße war für Fußgänger gesperrt, weil „Öl“ 5 µm tief eindrang.",
        "Könnten Sie mir bitte die Rechnung über 12,50 € schicken?",
        "¿Dónde está la estación? ¡El niño llegó mañana!",
        "La cigüeña construyó su nido en el campanario.",
    ]
    for ours, theirs in zip(api.run(cut.out, texts), api.run(whole.out, texts), strict=True):
        assert ours.embedding == theirs.embedding


@pytest.mark.parametrize("with_text", [False, True])
def test_the_common_tokens_are_kept_too(project, built, tmp_path, with_text):
    root, _, words, _ = project
    common = [*words[: 1 + with_text], "export.vocabulary.common=300", "quant=none"]
    kept = kept_of(api.build(None, common, root=root, out=tmp_path / "out").out)
    assert {*range(300)} - {*kept_of(built.out)}, "the text alone must lack some of them"
    assert {*range(300), *kept_of(built.out) * with_text} <= {*kept} and len(kept) < tiny.VOCAB
