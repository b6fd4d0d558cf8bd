"""Whatever a tokenizer's files state, and however they disagree, the ids are AutoTokenizer's."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import tokenization_auto

import encoders
import shapes
from edgemake import api
from edgemake.engine.step import Job
from edgemake.errors import InputError
from edgemake.tokenizer import whole
from edgemake.tokenizer.load import load_tokenizer

TEXTS = ["".join(shapes.WORDS), " ".join(shapes.WORDS), "The  1 Fox <x> a<x>b <y>, <z> fox"]
GENERATORS = [
    ("smollm2", "llama", "GPT2Tokenizer"),
    ("gpt2", "gpt2", None),
    ("gpt2", "cohere2", "CohereTokenizer"),
    ("smollm2", "gpt_neox", "GPTNeoXTokenizer"),
    ("olmo", "olmo2", "GPT2Tokenizer"),
    ("lfm2", "qwen2", "PreTrainedTokenizerFast"),
    ("smollm3", "qwen3", "Qwen2TokenizerFast"),
    ("qwen3_5", "qwen3_5_text", "Qwen2Tokenizer"),
    ("lfm2", "llama", "LlamaTokenizerFast"),
    ("llama2", "llama", "LlamaTokenizer"),
    ("llama2", "gemma2", "GemmaTokenizer"),
    ("mistral", "mistral", "LlamaTokenizer"),
    ("phi3", "phi3", "LlamaTokenizer"),
]
# Their tokenizer.json has its own split into words, which their class forgets.
SPLIT_OTHERWISE = {
    ("smollm2", "llama"),
    ("smollm2", "gpt_neox"),
    ("lfm2", "qwen2"),
    ("smollm3", "qwen3"),
    ("qwen3_5", "qwen3_5_text"),
}


def some_of(chance, **options):
    return {key: chance.choice(values) for key, values in options.items() if chance.random() < 0.6}


def flags(*keys):
    return dict.fromkeys(keys, (True, False))


def test_the_table_of_classes_is_read_as_transformers_has_it():
    from edgemake.tokenizer.classes import registry

    classes, wrong = registry()
    assert wrong == tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    assert classes.keys() == tokenization_auto.TOKENIZER_MAPPING_NAMES.keys()
    assert classes["gpt2"] == tokenization_auto.TOKENIZER_MAPPING_NAMES["gpt2"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("shape", "model_type", "kind"), GENERATORS)
def test_a_text_generator_gets_transformers_ids(tmp_path, shape, model_type, kind, seed):
    chance, source = random.Random(f"{shape}{kind}{seed}"), tmp_path / "source"
    original = shapes.make(shape)
    original.add_tokens(["<x>"])
    listed = {n: t.__getstate__() for n, t in original.get_added_tokens_decoder().items()}
    size = original.get_vocab_size()
    stripping = listed | {size - 1: {"content": "<x>", "lstrip": True, "special": True}}
    config = some_of(
        chance,
        **flags("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "do_lower_case"),
        added_tokens_decoder=[listed, stripping, listed | {size: {"content": "<y>"}}],
        additional_special_tokens=[["<z>"], ["fox"]],
        pad_token=["<y>", "</s>"],
    )
    if not model_type.startswith(("gemma", "qwen", "cohere", "gpt_neox")):
        config |= {"unk_token": str(shapes.SHAPES[shape].special[0])}
    else:  # or these classes would add tokens of their own, which the model never saw
        config = {f"{role}_token": "<x>" for role in ("unk", "pad", "mask", "cls", "sep")} | config
    shapes.save(source, shape, original, **config, **({"tokenizer_class": kind} if kind else {}))
    others = some_of(
        chance, special_tokens_map=[{"pad_token": "<z>"}], added_tokens=[{"<y>": size}]
    )
    for name, document in others.items():
        (source / f"{name}.json").write_text(json.dumps(document))
    AutoConfig.for_model(model_type).save_pretrained(source)
    theirs = AutoTokenizer.from_pretrained(source)
    if (shape, model_type) in SPLIT_OTHERWISE:
        theirs.backend_tokenizer.pre_tokenizer = original.pre_tokenizer
        theirs.backend_tokenizer.normalizer = original.normalizer
    shipped = shapes.ship(source, tmp_path / "out", model_type)
    ours, native = load_tokenizer(shipped.out), shipped.native()
    for text in TEXTS:
        wanted = theirs(text).input_ids
        assert ours.opened(ours.encode(text)) == wanted, config
        assert native.encode(text, shipped.result["prompt"]["num_bos"]["plain"], 0) == wanted, (
            config
        )


def save_unigram(folder):
    letters = [(letter, -5.0) for letter in sorted({*"".join(TEXTS), "▁"})]
    pieces = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    made = Tokenizer(models.Unigram([*pieces, *letters, ("▁fox", -1.0)], 3))
    made.normalizer, made.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    made.save(str(folder / "tokenizer.json"))


def save_vocab_txt(folder):
    encoders.save_word_pieces(folder)
    vocab = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join([*sorted(vocab, key=vocab.get), "[MASK]", ""]))


def save_vocab_json(folder):
    (made := shapes.make("gpt2")).model.save(str(folder))
    more = enumerate(("<s>", "<pad>", "</s>", "<unk>", "<mask>"), made.get_vocab_size(False))
    vocab = made.get_vocab(False) | {text: number for number, text in more}
    (folder / "vocab.json").write_text(json.dumps(vocab))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("save", "model_type", "kinds"),
    [
        (encoders.save_word_pieces, "bert", ["BertTokenizer", "PreTrainedTokenizerFast"]),
        (save_vocab_txt, "distilbert", ["DistilBertTokenizer"]),
        (save_vocab_json, "roberta", ["RobertaTokenizer"]),
        (save_unigram, "xlm-roberta", ["XLMRobertaTokenizerFast"]),
        (save_unigram, "camembert", ["CamembertTokenizer"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_of_whole_texts_gets_transformers_ids(tmp_path, save, model_type, kinds, seed):
    chance = random.Random(f"{model_type}{seed}")
    config = some_of(
        chance,
        **flags("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
        add_eos_token=[True],
        truncation_side=["left", "right"],
        tokenizer_class=kinds,
    )
    save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    theirs, files = AutoTokenizer.from_pretrained(tmp_path), {p.name: p for p in tmp_path.iterdir()}
    info = whole.read_whole_tokenizer(files, 1000, None, model_type)
    (out := tmp_path / "out").mkdir()
    params = whole.WholeShipment(info.main_file, 64, False, {}, info.built_by)
    whole.ship(Job(params, {"tokenizer": {n: files[n] for n in info.files}}, {}, out, print))
    ours = Tokenizer.from_file(str(out / "tokenizer.json"))
    for texts in ([TEXTS[1]], ["The café 東京", "Fox"], [f"a {theirs.sep_token or ''} b"]):
        wanted = theirs(*texts, truncation=True, max_length=64, return_token_type_ids=True)
        got = ours.encode(*texts)
        assert (got.ids, got.type_ids) == (wanted.input_ids, wanted.token_type_ids), config


def test_special_tokens_that_transformers_would_split_are_refused(tmp_path):
    shapes.save(tmp_path, "smollm2", split_special_tokens=True)
    with pytest.raises(InputError, match="split_special_tokens"):
        shapes.ship(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("lower", [True, False])
def test_an_embedders_build_obeys_do_lower_case(tmp_path, lower):
    encoders.save_bert(tmp_path)
    encoders.save_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
    words = [f"source.uri={tmp_path}", "quant=none", "verify.enabled=false"]
    out = api.build(None, words, out=tmp_path / "out").out
    ids = Tokenizer.from_file(str(out / "tokenizer.json")).encode("The Fox").ids
    assert ids == AutoTokenizer.from_pretrained(tmp_path)("The Fox").input_ids
