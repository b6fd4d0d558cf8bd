"""Encoders and their heads against transformers; embedders and rerankers against their library."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

import encoders
import tiny
from edgemake import api
from edgemake.checkpoint.weights import open_weights
from edgemake.families import ENCODERS
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Reader, run_part
from logits import checked
from trainers import said, train_lora

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow
SIZES = {
    key: tiny.LLAMA[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 384, "max_position_embeddings": 258}
HEADS = {"text": "SequenceClassification", "token": "TokenClassification"}
IN_BLOCKS = r".*layers?\..*(query|dense|_lin|lin.|attn\.[qo]|W.*)"
LABELS = ("no", "maybe", "yes")
IDS = np.random.default_rng(0).integers(4, 384, 200).tolist()
TEXTS = ["What is the capital of France?", "a", tiny.TEXT]


def save(folder, name="bert", head="", **config):
    torch.manual_seed(0)
    first = next(iter(getattr(ENCODERS.get(name), "TINY", {"": {}}).values()))
    config = transformers.AutoConfig.for_model(name, **SIZES | first | config)
    model = getattr(transformers, f"AutoModel{head and 'For' + head}").from_config(config).eval()
    for key, tensor in model.state_dict().items():
        is_gain = re.search(r"norm\.weight", key, re.I)
        tensor.uniform_(0.5, 1.5) if is_gain else tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    encoders.save_word_pieces(folder)
    path = folder / "tokenizer.json"  # to RoBERTa and MPNet, 1 is padding
    swapped = path.read_text().replace("[PAD]", "?P").replace('"[UNK]": 1', '"[PAD]": 1')
    path.write_text(swapped.replace('"?P": 0', '"[UNK]": 0').replace("?P", "[PAD]"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (name == "bert")]
    settings = {"tokenizer_class": "TokenizersBackend", "pad_token": "[PAD]"}
    settings |= {"model_max_length": 256, "model_input_names": names}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def read(folder, *words):
    from edgemake.checkpoint.load import read_model
    from edgemake.engine.store import Store
    from edgemake.recipe.compose import compose
    from edgemake.sources import fetch

    composed = compose(None, [f"source.uri={folder}", *words])
    fetched = fetch(composed.recipe.source, Store(), composed.root)
    files = {name: file.path for name, file in fetched.files.items()}
    found = read_model(files, composed.recipe.params, task=composed.recipe.task)
    return found, open_weights({name: files[name] for name in found.weight_files}, found.spec)


def computed(folder, *words, ids=IDS):
    found, weights = read(folder, *words)
    values = {"tokens": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids)).long()}
    for part in found.spec.parts:
        values |= run_part(part, Interpreter(Reader(weights)), values)
    return found.spec, values["result"][0].numpy()


@torch.no_grad()
def assert_logits(ours, model):
    theirs = model(torch.tensor([IDS])).logits.reshape(ours.shape)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def float_build(folder, *words):
    return api.build(
        None, [f"source.uri={folder}", "quant=none", *words], out=folder.parent / "out"
    )


def assert_embeds_as(built, model, texts=TEXTS, role=None):
    ours = [api.run(built.out, text, role=role).embedding for text in texts]
    np.testing.assert_allclose(ours, theirs := model.encode(texts, prompt_name=role), atol=1e-4)
    return float(np.abs(ours - theirs).max())


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("name", ENCODERS)
def test_a_head_gives_transformers_logits_and_has_its_labels(name, kind, tmp_path):
    stated = {"id2label": dict(reversed([*enumerate(LABELS)]))}
    stated |= {"problem_type": "multi_label_classification"}
    stated |= {"classifier_pooling": "mean"} if name == "modernbert" else {}
    model = save(tmp_path, name, HEADS[kind], **stated)
    spec, logits = computed(tmp_path)
    assert_logits(logits, model)
    assert (spec.task, spec.labels) == (f"{kind}-classification", LABELS)
    assert spec.problem_type == "multi_label_classification"
    assert not [each.message for each in read(tmp_path)[0].problems]


@pytest.mark.parametrize(("kind", "task_type"), [("text", "SEQ_CLS"), ("token", "TOKEN_CLS")])
@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "mpnet", "modernbert"])
def test_an_adapter_brings_its_own_head_to_a_pretrained_base(name, kind, task_type, tmp_path):
    save(base := tmp_path / "base", name, "PreTraining" if name == "bert" else "MaskedLM")
    model = getattr(transformers, f"AutoModelFor{HEADS[kind]}").from_pretrained(base, num_labels=3)
    adapted = train_lora(model, task_type=task_type, target_modules=IN_BLOCKS)
    adapted.save_pretrained(tmp_path / "a")
    words = [f"source.adapter={tmp_path / 'a'}"]
    spec, logits = computed(base, *words)
    assert_logits(logits, adapted)
    assert (spec.task, spec.labels[2]) == (f"{kind}-classification", "LABEL_2")
    assert read(base, *words, "params.labels=[no,maybe,yes]")[0].spec.labels == LABELS
    with pytest.raises(api.InputError, match="but the model has 3 labels"):
        read(base, *words, "params.labels=[a,b]")


def test_a_classifier_that_was_trained_on_an_embedder_is_a_classifier(tmp_path):
    save(base := tmp_path / "base")
    encoders.save_modules(base, {"pooling_mode": "mean"}, truncate_dim=8)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    (adapted := train_lora(model, task_type="SEQ_CLS")).save_pretrained(tmp_path / "a")
    assert_logits(computed(base, f"source.adapter={tmp_path / 'a'}")[1], adapted)


def test_an_embedders_adapter_brings_the_modules_that_it_was_trained_with(tmp_path):
    from peft import LoraConfig

    save(base := tmp_path / "base", "roberta")
    model = SentenceTransformer(modules=[Transformer(str(base)), Pooling(64, "cls"), Dense(64, 32)])
    model.add_adapter(LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    model.eval().save(str(tmp_path / "a"), create_model_card=False)
    ids = model.tokenizer(tiny.TEXT)["input_ids"]
    _, ours = computed(base, f"source.adapter={tmp_path / 'a'}", ids=ids)
    np.testing.assert_allclose(ours[0], model.encode(tiny.TEXT), atol=1e-4)


def test_one_label_ranks_pairs_unless_the_recipe_names_the_other_task(tmp_path):
    model = save(tmp_path, "bert", HEADS["text"], num_labels=1)
    assert read(tmp_path)[0].spec.task == "reranking"
    spec, logits = computed(tmp_path, "task=text-classification")
    assert spec.task == "text-classification"
    assert_logits(logits, model)


def test_a_classifier_without_its_head_is_no_embedder(tmp_path):
    save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.InputError, match="lacks 2 of its tensors: classifier.weight"):
        checked(tmp_path)


def test_a_truncated_embedding_and_its_similarity_are_the_librarys(tmp_path):
    save(base := tmp_path / "base")
    modules = [Transformer(str(base)), Pooling(64), Normalize()]
    model = SentenceTransformer(modules=modules, truncate_dim=16, similarity_fn_name="dot")
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    built = float_build(folder)
    assert_embeds_as(built, SentenceTransformer(str(folder)))
    usage = (built.out / "USAGE.md").read_text()
    assert "float32 [1, 16]" in usage and "| dot |" in usage and "of length 1" not in usage


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("bert", "Sigmoid"),
        ("mpnet", "Identity"),
        *(pytest.param(name, "Sigmoid", marks=slow) for name in ("xlm-roberta", "modernbert")),
    ],
)
def test_a_reranker_scores_as_the_library_that_saved_it(name, function, tmp_path):
    named = {"sbert_ce_default_activation_function": "torch.nn.Tanh"}  # which the newer file hides
    save(base := tmp_path / "base", name, HEADS["text"], num_labels=1, **named)
    model = CrossEncoder(str(base), activation_fn=getattr(torch.nn, function)())
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    theirs = CrossEncoder(str(folder)).predict([("the fox", text) for text in TEXTS])
    ours = api.run(float_build(folder).out, "the fox", documents=TEXTS).scores
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


GEMMA = {"use_bidirectional_attention": True, "num_key_value_heads": 1, "sliding_window": 24}
GEMMA |= {"head_dim": 32, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n in ENCODERS)) for n in ("gemma3_text", *ENCODERS)]
)
def test_an_embedder_with_dense_modules_and_a_recipes_prompts_matches_the_library(name, tmp_path):
    save(base := tmp_path / "base", name, **({} if name in ENCODERS else GEMMA))
    dense = Dense(64, 96), Dense(96, 32, bias=False, activation_function=torch.nn.Identity())
    model = SentenceTransformer(modules=[Transformer(str(base)), Pooling(64), *dense, Normalize()])
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    built = float_build(folder, "params.prompts={query: 'what is ', passage: 'the '}")
    model.prompts = {"query": "what is ", "passage": "the "}
    assert built.manifest["prompt"]["prompts"] == model.prompts
    for role in (None, "query"):
        assert_embeds_as(built, model, role=role)
    small = api.build(None, [f"source.uri={folder}"], out=tmp_path / "small")
    assert np.dot(api.run(small.out, TEXTS[0]).embedding, model.encode(TEXTS[0])) > 0.99


def test_a_pooling_folder_counts_without_modules_json(tmp_path):
    save(tmp_path)
    encoders.save_modules(tmp_path, {"pooling_mode_cls_token": True})
    (tmp_path / "modules.json").unlink()
    found = checked(tmp_path)
    assert found.target.spec.pooling == "cls" and "pooling" not in said(found, "warning")


def test_a_default_context_that_cuts_what_the_model_reads_is_a_warning(tmp_path):
    save(tmp_path, max_position_embeddings=4096)
    (tmp_path / "tokenizer_config.json").unlink()
    assert "cut at 1024 tokens, though the model reads 4096" in said(checked(tmp_path), "warning")
    assert "cut" not in said(checked(tmp_path, "export.context_length=512"), "warning")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("2_Dense/config.json", {"use_residual": True}, "use_residual is true"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ELU"}, "does not implement"),
        ("2_Dense/config.json", {"out_features": 8}, "does not hold the matrix"),
        ("2_Dense/model.safetensors", None, "lacks its config.json or its weights"),
        ("sentence_bert_config.json", {"config_kwargs": {"is_decoder": True}}, "config_kwargs"),
        ("config_sentence_transformers.json", {"truncate_dim": "half"}, "a whole number"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not one of the"),
    ],
)
def test_a_module_that_would_be_computed_wrongly_is_refused(name, change, message, tmp_path):
    save(base := tmp_path / "base")
    model = SentenceTransformer(modules=[Transformer(str(base)), Pooling(64), Dense(64, 32)])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    path = tmp_path / "saved" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change)) if change else path.unlink()
    with pytest.raises(api.InputError, match=message):
        checked(tmp_path / "saved")


REAL_TEXTS = [
    *TEXTS,
    "",
    "Größe 東京 🙂",
    "Angela Merkel flew from Paris to Google.",
    tiny.TEXT * 12,
]


@slow
@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
def test_a_real_embedder_matches_sentence_transformers(name, tmp_path):
    words = [f"source.uri=hf://{name}", "quant=none", "params.prompts={query: 'query: '}"]
    built = api.build(None, words, root=tmp_path, out=tmp_path / "out")
    revision = built.manifest["recipe"]["source"]["revision"]
    model = SentenceTransformer(name, revision=revision, prompts={"query": "query: "})
    print(name, "error", assert_embeds_as(built, model, REAL_TEXTS, "query"))


@slow
@pytest.mark.real_model
def test_the_real_roberta_gives_transformers_hidden_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "FacebookAI/roberta-base"
    ids = transformers.AutoTokenizer.from_pretrained(name)(tiny.TEXT)["input_ids"]
    _, ours = computed(f"hf://{name}", "params.pooling=mean", ids=ids)
    theirs = encoders.embedding_of(transformers.AutoModel.from_pretrained(name), ids, "mean", False)
    print(name, "error", np.abs(ours[0] - theirs).max())
    np.testing.assert_allclose(ours[0], theirs, atol=1e-4)
