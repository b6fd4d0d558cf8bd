"""ExecuTorch's C++ tokenizer, on the shipped file, gives the ids that the model was trained on."""

import json
import random
import unicodedata
from datetime import datetime
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import AutoTokenizer, LlamaConfig, Phi3Config, PreTrainedTokenizerFast

import shapes
from edgemake.errors import InputError, VerificationError
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.load import load_tokenizer

CHAT = [
    {"role": "user", "content": "Hi  there, 长高门"},
    {"role": "assistant", "content": "The café.\n\n    fox"},
    {"role": "user", "content": "12345?"},
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def from_hub(name):
    wanted = ["tokenizer*", "vocab.json", "merges.txt", "special*", "chat_template*", "config.json"]
    return Path(snapshot_download(name, allow_patterns=wanted))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", shapes.SHAPES)
def test_any_text_around_any_added_tokens_gets_the_originals_ids(name, seed, tmp_path):
    chance, original = random.Random(f"{name}{seed}"), shapes.make(name)
    strips = ("lstrip", "rstrip") if name != "gemma" else ()  # its blanks are added tokens too
    for text in ("<tool>", "<tool>x", "[a+b]", "two words", "日本語")[: seed * 2]:
        flags = {flag: chance.random() < 0.4 for flag in strips}
        original.add_tokens([AddedToken(text, normalized=seed == 3, **flags)])
    shapes.save(tmp_path / "source", name, original)
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    native, ours = shipped.native(), load_tokenizer(shipped.out)
    added = [
        t.content for t in original.get_added_tokens_decoder().values() if "▁" not in t.content
    ]
    for _ in range(150):
        pieces = (chance.choice(chance.choice([shapes.WORDS] * 2 + [added])) for _ in range(8))
        text = "".join(list(pieces)[: chance.randint(1, 8)])
        assert native.encode(text, 0, 0) == ours.encode(text) == plain(original, text), repr(text)
    for text in added:
        number = original.token_to_id(text)
        assert ours.decode([number]) == text or not text.isascii()
        assert native.decode(number) == text or not text.isascii() or " " in text
    assert native.vocab_size() == original.get_vocab_size()


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_each_familys_chat_and_bos_reach_the_runner_as_in_transformers(name, tmp_path):
    shapes.save(tmp_path / "source", name)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "source")
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    native, num_bos = shipped.native(), shipped.result["prompt"]["num_bos"]
    assert native.encode("Hi there", num_bos["plain"], 0) == theirs("Hi there").input_ids
    warnings = shipped.verify()["warnings"]
    assert all("'▁▁'" in warning for warning in warnings) and (name == "gemma" or not warnings)
    if not (template := shapes.SHAPES[name].template):
        assert num_bos["chat"] is None
        return
    arguments = {"enable_thinking": False} if "enable_thinking" in template else {}
    wanted = theirs.apply_chat_template(CHAT, add_generation_prompt=True, **arguments)["input_ids"]
    text = load_tokenizer(shipped.out).chat(CHAT, arguments=arguments, now=datetime.now())
    assert native.encode(text, num_bos["chat"], 0) == wanted


@pytest.mark.parametrize("name", ["smollm2", "phi3", "mistral", "gemma"])
def test_a_shipped_tokenizer_ships_again_as_it_is(name, tmp_path):
    original = shapes.make(name)
    original.add_tokens([AddedToken("<|stop|>", rstrip=True, normalized=False)])
    listed = {n: t.__getstate__() for n, t in original.get_added_tokens_decoder().items()}
    config = {"added_tokens_decoder": listed, "tokenizer_class": "LlamaTokenizer"}
    shapes.save(tmp_path / "source", name, original, **config)
    first = shapes.ship(tmp_path / "source", tmp_path / "first", "other")
    second = shapes.ship(first.out, tmp_path / "second")
    assert (first.out / "tokenizer.json").read_text() == (second.out / "tokenizer.json").read_text()
    special = read_tokenizer({"tokenizer.json": first.out / "tokenizer.json"}).special
    assert special[original.token_to_id("<|stop|>")] == "<|stop|>"


@pytest.mark.parametrize(
    ("config", "stated"),
    [
        (LlamaConfig, {"legacy": False}),
        (LlamaConfig, {}),
        (LlamaConfig, {"legacy": True}),
        (LlamaConfig, {"add_prefix_space": False}),
        (Phi3Config, {"legacy": False}),
    ],
)
def test_text_after_a_special_token_gains_a_space_only_where_transformers_gives_one(
    tmp_path, config, stated
):
    source = tmp_path / "source"
    shapes.save(source, "llama2", tokenizer_class="LlamaTokenizer", **stated)
    config().save_pretrained(source)
    theirs = AutoTokenizer.from_pretrained(source)
    shipped = shapes.ship(source, tmp_path / "out", config.model_type)
    native, chat = shipped.native(), load_tokenizer(shipped.out).chat(CHAT)
    for text in (chat, "Hi</s>there", " Hi</s> there", "<s>Hi"):
        assert native.encode(text, 0, 0) == theirs(text, add_special_tokens=False).input_ids
    assert not shipped.verify()["warnings"]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real_model)])
def test_an_added_letter_that_is_also_a_byte_is_named_and_breaks_no_other_text(tmp_path, real):
    original = Tokenizer.from_file(f"{from_hub(SMOLLM2)}/tokenizer.json") if real else None
    original = original or shapes.make("smollm2")
    original.add_tokens(["é", AddedToken("<|end|>", rstrip=True, normalized=False)])
    shapes.save(tmp_path / "source", "smollm2", original)
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    for text, count in {"长高门": 8, "Hi<|end|>\n there": 3, "高速道路": None}.items():
        assert shipped.native().encode(text, 0, 0) == plain(original, text)
        assert not real or count in (None, len(plain(original, text)))
    (warning,) = shipped.verify()["warnings"]
    assert "text with 'é'. The app must" in warning


@pytest.mark.real_model
def test_smollm2_is_split_at_each_digit_as_it_was_trained(tmp_path):
    original = Tokenizer.from_file(f"{from_hub(SMOLLM2)}/tokenizer.json")
    shipped = shapes.ship(from_hub(SMOLLM2), tmp_path / "out", "llama")
    assert original.encode("x\n\n1.").tokens == ["x", "ĊĊ", "1", "."]
    for text in ("x\n\n1. a", "a  12", "def f():\n    1", "1234567890", "٣٤ ५६ ½ x²"):
        assert load_tokenizer(shipped.out).encode(text) == plain(original, text)
        assert shipped.native().encode(text, 0, 0) == plain(original, text)


def test_a_token_that_matches_only_as_a_word_is_named(tmp_path):
    original = shapes.make("smollm2")
    original.add_tokens([AddedToken("<w>", single_word=True)])
    shapes.save(tmp_path / "source", "smollm2", original)
    assert "'<w>'" in shapes.ship(tmp_path / "source", tmp_path / "out").verify()["warnings"][0]


def test_nfc_is_left_to_the_app_since_older_runtimes_corrupt_it(tmp_path):
    original = shapes.save(tmp_path / "source", "qwen3_5")
    text = "Où est le café? Việt, 안녕하세요"
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    assert "NFC" not in (shipped.out / "tokenizer.json").read_text()
    assert shipped.native().encode(text, 0, 0) == plain(
        original, unicodedata.normalize("NFD", text)
    )
    assert shipped.result["prompt"]["unicode_form"] == "NFC"
    assert "the app must normalize" in shipped.verify()["not_checked"][0]


def test_an_eos_that_training_left_in_the_post_processor_does_not_end_a_prompt(tmp_path):
    original = shapes.make("llama2")
    ids = [(text, original.token_to_id(text)) for text in ("<s>", "</s>")]
    original.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ids)
    shapes.save(tmp_path / "source", "llama2", original)
    native = shapes.ship(tmp_path / "source", tmp_path / "out").native()
    assert native.encode("Hi", 1, 0) == [ids[0][1], *plain(original, "Hi")]


def test_tokens_that_only_the_config_lists_are_shipped(tmp_path):
    size = shapes.make("qwen3_5").get_vocab_size()
    listed = {size: {"content": "<|audio|>", "special": True, "normalized": False}}
    shapes.save(tmp_path / "source", "qwen3_5", added_tokens_decoder=listed)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "source")
    native = shapes.ship(tmp_path / "source", tmp_path / "out").native()
    assert native.encode("<|audio|>", 0, 0) == theirs("<|audio|>").input_ids == [size]


@pytest.mark.parametrize("swapped", [("Ġfox", "Ġdog"), ("<|im_end|>", "<|im_start|>")])
def test_verify_rejects_a_tokenizer_that_differs_in_one_id_at_equal_length(tmp_path, swapped):
    shapes.save(tmp_path / "source", "smollm2", shapes.make("smollm2", 900))
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    document = json.loads((path := shipped.out / "tokenizer.json").read_text())
    vocab, (a, b) = document["model"]["vocab"], swapped
    if a in vocab:
        vocab[a], vocab[b] = vocab[b], vocab[a]
    for token in document["added_tokens"]:
        token["content"] = {a: b, b: a}.get(token["content"], token["content"])
    path.write_text(json.dumps(document))
    with pytest.raises(VerificationError, match="does not give tokenizer.json's ids"):
        shipped.verify()


def save_split(folder, kind, newline="\n", encoding="utf-8"):
    original = shapes.save(folder, "qwen3_5", tokenizer_class=kind)
    listed = {n: t.__getstate__() for n, t in original.get_added_tokens_decoder().items()}
    shapes.save(folder, "qwen3_5", original, tokenizer_class=kind, added_tokens_decoder=listed)
    original.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    theirs = AutoTokenizer.from_pretrained(folder)
    merges = (folder / "merges.txt").read_text()
    (folder / "merges.txt").write_text(merges, encoding, newline=newline)
    return theirs


@pytest.mark.parametrize(
    ("kind", "newline", "encoding"),
    [("GPT2Tokenizer", "\n", "utf-8"), ("Qwen2Tokenizer", "\r\n", "utf-8-sig")],
)
def test_vocab_json_with_merges_txt_is_a_tokenizer(tmp_path, kind, newline, encoding):
    theirs = save_split(tmp_path / "source", kind, newline, encoding)
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    text = load_tokenizer(shipped.out).chat(CHAT) + "".join(shapes.WORDS)
    assert shipped.native().encode(text, 0, 0) == theirs(text).input_ids
    assert load_tokenizer(tmp_path / "source").encode(text) == theirs(text).input_ids


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "GPT2TokenizerFast"}])
def test_merges_that_gpt2s_rules_cannot_have_made_are_refused(tmp_path, config):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "vocab.json").write_text(json.dumps({".": 0, "Ċ": 1, ".Ċ": 2}))
    (tmp_path / "merges.txt").write_text(". Ċ\n", "utf-8")
    with pytest.raises(InputError, match="merges.txt was learned with other rules"):
        load_tokenizer(tmp_path)


def test_a_broken_pair_of_files_is_named(tmp_path):
    save_split(tmp_path, "GPT2Tokenizer")
    (tmp_path / "merges.txt").write_text("#version: 0.2\nt h\nnot-a token\n")
    with pytest.raises(InputError, match="merges.txt is damaged: line 3"):
        load_tokenizer(tmp_path)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(InputError, match="vocab.json has no merges.txt beside it"):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.real_model
def test_granites_pair_of_files_does_not_get_gpt2s_rules(tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(from_hub(GRANITE) / name)
    with pytest.raises(InputError, match="merges.txt was learned with other rules"):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "split"),
    [(SMOLLM2, False), (SMOLLM2, True), (GPT2, False), (GPT2, True), (GRANITE, False)],
)
def test_real_tokenizers_pass(name, split, tmp_path):
    for path in from_hub(name).iterdir():
        if not split or path.name != "tokenizer.json":
            (tmp_path / path.name).symlink_to(path)
    theirs = AutoTokenizer.from_pretrained(from_hub(name))
    model_type = json.loads((tmp_path / "config.json").read_text())["model_type"]
    shipped = shapes.ship(tmp_path, tmp_path / "out", model_type)
    assert not shipped.verify()["warnings"]
    text = "It's  café 长高门\n\n🙂<|endoftext|> x<=y;"
    if theirs.chat_template:
        text = load_tokenizer(shipped.out).chat(CHAT[:2], False)
        assert text == theirs.apply_chat_template(CHAT[:2], tokenize=False)
    assert shipped.native().encode(text, 0, 0) == theirs(text).input_ids


@pytest.mark.slow
def test_a_vocabulary_of_gemmas_size_passes(tmp_path):
    small = shapes.make("gemma")
    model = json.loads(small.to_str())["model"]
    vocab, merges = small.get_vocab(), [tuple(pair) for pair in model["merges"]]
    letters = [chr(0x4E00 + i) for i in range(520)]
    for letter in letters:
        vocab.setdefault(letter, len(vocab))
    for pair in ((a, b) for a in letters for b in letters):
        if len(vocab) < 262_144 - 6_400 and "".join(pair) not in vocab:
            vocab["".join(pair)] = len(vocab)
            merges.append(pair)
    large = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    for part in ("normalizer", "pre_tokenizer", "decoder", "post_processor"):
        setattr(large, part, getattr(small, part))
    large.add_special_tokens([*small.get_added_tokens_decoder().values()])
    large.add_special_tokens([f"<unused{i}>" for i in range(6_400)])
    shapes.save(tmp_path / "source", "gemma", large)
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out", "other")
    assert "around 64" in shipped.verify()["checks"][0]
    native, text = shipped.native(), "".join(letters) + "  <unused6399>    🙂"
    assert native.vocab_size() == 262_144
    assert native.encode(text, 1, 0) == large.encode(text).ids
