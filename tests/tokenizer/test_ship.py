"""Three kinds of tokenizer, against their own libraries and ExecuTorch's C++."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import tokenizers
from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer, CppTiktoken
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import shapes
import tiny
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import InputError
from edgemake.formats.flat.tokenizer import Piece, pack_pieces
from edgemake.tokenizer.load import load_tokenizer, ship_step
from edgemake.tokenizer.vocabularies import TIKTOKEN_PATTERN

TEXTS = [tiny.TEXT, "Café 東京 𝄞, 12345!\nA line", "a"]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<unk>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Why <b>?"}]


@pytest.fixture
def bare(copy):
    for file in copy.glob("tokenizer*"):
        file.unlink()
    return copy


def write_sentencepiece(folder, **options):
    """By default with Llama 2's settings."""
    model = io.BytesIO()
    llama = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.split(". ")),
        model_writer=model,
        vocab_size=tiny.VOCAB,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **llama | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_tiktoken(folder, newline=b"\n"):
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"in", b"on"]
    lines = [base64.b64encode(token) + b" %d" % rank for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_bytes(newline.join([*lines, b""]))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("", pat_str=TIKTOKEN_PATTERN, mergeable_ranks=ranks, special_tokens={})


@pytest.fixture
def ship(check):
    """The shipped file that the C++ runner is given."""

    def run(source, *overrides):
        model = check(source, *overrides).model
        task = ship_step(model.checkpoint.tokenizer, model.fetched.files)
        with Engine(Store()) as engine:
            output = engine.run([task])[task]
        return output.files[output.result["file"]].path

    return run


def agree(path, native, encode):
    """edgemake and the C++ tokenizer split as `encode` does, and the C++ one keeps its spaces."""
    native.load(str(path))
    ours = load_tokenizer(path)
    for text in TEXTS:
        assert ours.encode(text) == native.encode(text, 0, 0) == encode(text)
        assert ours.decode(encode(text)) == text
    assert "".join(map(native.decode, encode(tiny.TEXT))).strip() == tiny.TEXT
    return native


def test_a_byte_level_tokenizer_ships_unchanged(tiny_llama, ship):
    path = ship(tiny_llama)
    assert path.read_bytes() == (tiny_llama / "tokenizer.json").read_bytes()
    original = tokenizers.Tokenizer.from_file(str(path))
    agree(path, CppHFTokenizer(), lambda text: original.encode(text).ids)


def test_sentencepiece_bpe_ships_with_its_special_tokens(bare, ship):
    original = write_sentencepiece(bare)
    path = ship(bare)
    native = agree(path, CppHFTokenizer(), original.encode)
    assert native.encode("a</s>", 1, 0) == [1, *original.encode("a"), 2]
    assert load_tokenizer(path).adds_bos
    assert path.with_name("tokenizer.model").read_bytes() == (bare / "tokenizer.model").read_bytes()


def test_any_other_sentencepiece_model_ships_as_it_is(bare, ship):
    original = write_sentencepiece(bare, model_type="unigram")
    agree(ship(bare), CppSPTokenizer(), original.encode)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_tiktoken_ships_with_llama_3s_special_tokens(tmp_path, ship, check, newline):
    tiny.save_model(tmp_path, tokenizer=False, vocab_size=517, bos_token_id=None, eos_token_id=None)
    original = write_tiktoken(tmp_path, newline)
    native = agree(path := ship(tmp_path), CppTiktoken(), original.encode)
    text = "<|begin_of_text|>a<|eot_id|><|reserved_special_token_7|>"
    assert load_tokenizer(path).encode(text) == native.encode(text, 0, 0) == [261, 97, 270, 277]
    target = check(tmp_path).target
    assert (target.bos_id, target.eos_ids) == (261, (262, 269, 270))


def test_llama2c_tokenizer_bin_ships_as_json(bare, ship):
    original = write_sentencepiece(bare)
    (bare / "tokenizer.model").unlink()
    texts = [original.id_to_piece(i).replace("▁", " ") for i in range(original.vocab_size())]
    texts[1:3] = "\n<s>\n", "\n</s>\n"
    pieces = [Piece(text, original.get_score(i)) for i, text in enumerate(texts)]
    (bare / "tokenizer.bin").write_bytes(pack_pieces(pieces))
    agree(ship(bare), CppHFTokenizer(), original.encode)


@pytest.mark.parametrize("split", [False, True])
def test_metaspace_and_strip_are_rewritten_for_the_runner(bare, ship, split):
    write_sentencepiece(bare)
    original, parts = tokenizers.Tokenizer.from_file(str(ship(bare))), tokenizers.decoders
    original.normalizer = None
    original.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        prepend_scheme="first", split=split
    )
    steps = [parts.Replace("▁", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1, 0)]
    original.decoder = parts.Sequence(steps)
    original.save(str(bare / "tokenizer.json"))

    def encode(text):
        return original.encode(text, add_special_tokens=False).ids

    native = agree(ship(bare), CppHFTokenizer(), encode)
    assert native.encode(" a  fox", 0, 0) == encode(" a  fox")


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_the_text_runner_loads_a_sentencepiece_model(bare, build, kind):
    write_sentencepiece(bare, model_type=kind)
    checks = build(bare, "quant=none").manifest["verified"]["checks"]
    assert any("C++ text runner" in line for line in checks)


def test_the_text_runner_loads_tiktoken(bare, build, check):
    write_tiktoken(bare)
    with pytest.raises(InputError, match="has 517 tokens, and the model 384"):
        check(bare)
    tiny.save_model(bare, tokenizer=False, vocab_size=517, bos_token_id=None, eos_token_id=None)
    checks = build(bare, "quant=none").manifest["verified"]["checks"]
    assert any("C++ text runner" in line for line in checks)


def test_the_text_runner_loads_a_tokenizer_like_llama_3s_for_a_padded_model(copy, build):
    tiny.save_tokenizer(copy, 280)
    made, steps = (
        tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json")),
        tokenizers.pre_tokenizers,
    )
    made.normalizer = tokenizers.normalizers.NFC()
    words = steps.Split(tokenizers.Regex(TIKTOKEN_PATTERN), "isolated")
    made.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    bos = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), bos])
    made.save(str(copy / "tokenizer.json"))
    built = build(copy, "quant=none")
    assert any("C++ text runner" in line for line in built.manifest["verified"]["checks"])
    assert load_tokenizer(built.out).adds_bos


def test_without_a_tokenizer_the_build_says_what_it_could_not_check(bare, build):
    built = build(bare, "quant=none")
    assert "Not checked: the vocabulary" in str(built.problems[0])
    assert "no tokenizer" in str(built.manifest["verified"]["not_checked"])


def test_a_tokenizer_of_any_name_and_encoding_is_known_by_content(copy, tmp_path, ship):
    text = (copy / "tokenizer.json").read_bytes()
    (tmp_path / "vocab.model").write_bytes(b"\xef\xbb\xbf" + text)
    shipped = ship(copy, f"source.tokenizer={tmp_path / 'vocab.model'}")
    assert (shipped.name, shipped.read_bytes()) == ("tokenizer.json", text)


def test_truncation_left_by_training_is_not_applied(copy):
    original = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    expected = original.encode(tiny.TEXT).ids
    original.enable_truncation(8)
    original.save(str(copy / "tokenizer.json"))
    assert load_tokenizer(copy).encode(tiny.TEXT) == expected


def test_a_tokenizer_that_the_runner_cannot_load_is_refused(copy, check, edit):
    edit(copy / "tokenizer.json", normalizer={"type": "NFKC"})
    with pytest.raises(InputError, match="uses the NFKC normalizer, which ExecuTorch's runner"):
        check(copy)


def test_added_tokens_past_the_model_are_not_shipped(copy, check, ship):
    extended = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    extended.add_special_tokens([f"<extra{i}>" for i in range(extended.get_vocab_size(), 386)])
    extended.save(str(copy / "tokenizer.json"))
    (warning,) = check(copy).problems
    assert warning.detail.endswith("are not shipped: <extra384>, <extra385>.")
    native = CppHFTokenizer()
    native.load(str(path := ship(copy)))
    assert native.vocab_size() == load_tokenizer(path).size == 384
    (copy / "chat_template.jinja").write_text("{{ '<extra' ~ 385 ~ '>' }}" + CHATML)
    with pytest.raises(InputError, match="template uses <extra385>, past the model's 384 tokens"):
        check(copy)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, check):
    tiny.save_model(tmp_path, vocab_size=256)
    with pytest.raises(InputError, match=r"tokenizer.json has 3\d\d tokens, and the model 256"):
        check(tmp_path)


def test_ids_are_checked_against_the_model_and_the_tokenizer(tiny_llama, copy, check, edit):
    with pytest.raises(InputError) as raised:
        check(tiny_llama, "metadata.bos_id=128000", "metadata.eos_ids=[2,384]")
    bos, eos = raised.value.problems
    assert bos.message == "metadata.bos_id is 128000, but this model has 384 tokens"
    assert bos.detail == "128000 is Llama 3's id; this tokenizer's <s> is 1."
    assert eos.fix == "remove metadata.eos_ids to use the checkpoint's, or set it to [2]"
    (warning,) = check(tiny_llama, "metadata.eos_ids=[100]").problems
    assert "which is not a special token" in warning.message
    edit(copy / "generation_config.json", eos_token_id=[2, 999])
    with pytest.raises(InputError, match=r"the checkpoint's eos_ids is \[2, 999\]"):
        check(copy)


@pytest.mark.parametrize(
    "template", [CHATML, "{% for m in messages %}<unk>{{ m.role }}\n{{ m.content }}\n{% endfor %}"]
)
def test_any_token_that_ends_a_turn_is_an_eos_id_unless_the_recipe_lists_them(
    copy, check, edit, template
):
    edit(copy / "tokenizer_config.json", chat_template=template)
    checked = check(copy)
    (note,) = checked.problems
    assert checked.target.eos_ids == (2, 0) and note.severity == "note"
    (warning,) = check(copy, "metadata.eos_ids=[2]").problems
    assert "ends a turn with <unk> (0), which is not an eos id" in warning.message
    assert warning.fix == "set metadata.eos_ids to [2, 0]"


@pytest.mark.parametrize("name", [name for name, shape in shapes.SHAPES.items() if shape.template])
def test_each_familys_end_of_turn_is_an_eos_id_though_its_config_lacks_it(tmp_path, check, name):
    tokenizer = shapes.save(tmp_path, name)
    bos, eos, end = (tokenizer.token_to_id(str(t)) for t in shapes.SHAPES[name].special[:3])
    size = tokenizer.get_vocab_size()
    tiny.save_model(tmp_path, tokenizer=False, vocab_size=size, bos_token_id=bos, eos_token_id=eos)
    checked = check(tmp_path)
    assert set(checked.target.eos_ids) == {eos, end}
    assert [problem.severity for problem in checked.problems] == ["note"] * (end != eos)
    assert check(tmp_path, f"metadata.eos_ids=[{eos}]").target.eos_ids == (eos,)


def test_a_config_with_another_bos_than_the_tokenizers_gets_a_warning(tmp_path, check):
    tokenizer = shapes.save(tmp_path, "ministral")
    bos, eos, size = *map(tokenizer.token_to_id, ("<s>", "</s>")), tokenizer.get_vocab_size()
    tiny.save_model(tmp_path, tokenizer=False, vocab_size=size, bos_token_id=eos, eos_token_id=eos)
    checked = check(tmp_path)
    (warning,) = checked.problems
    assert f"bos_token_id is {eos}, but the tokenizer's BOS is <s> ({bos})" in warning.message
    assert checked.target.bos_id == bos


def test_vocab_json_and_merges_txt_are_taken_only_where_there_is_no_other_form(copy, check, ship):
    original = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    original.model.save(str(copy))
    assert "vocab.json" not in check(copy).model.fetched.files
    (copy / "tokenizer.json").unlink()
    for overrides in ([], [f"source.tokenizer={copy}"], [f"source.tokenizer={copy}/vocab.json"]):
        agree(ship(copy, *overrides), CppHFTokenizer(), lambda text: original.encode(text).ids)


def test_sentencepiece_for_a_chat_model_gives_transformers_ids(bare, ship):
    write_sentencepiece(bare)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": CHATML}
    (bare / "tokenizer_config.json").write_text(json.dumps(config))
    theirs, native = AutoTokenizer.from_pretrained(bare), CppHFTokenizer()
    native.load(str(path := ship(bare)))
    wanted = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert native.encode(load_tokenizer(path).chat(CHAT), 0, 0) == wanted


@pytest.mark.parametrize("place", ["config", "named", "jinja"])
def test_the_chat_template_ships_and_renders_as_in_transformers(copy, ship, edit, tmp_path, place):
    template = (
        "{{ bos_token }}\n  {% generation %}{{ messages | tojson }}{% endgeneration %}" + CHATML
    )
    if place == "jinja":
        (copy / "chat_template.jinja").write_text(template)
    else:
        listed = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
        edit(copy / "tokenizer_config.json", chat_template=listed if place == "named" else template)
    shipped = shutil.copytree(ship(copy).parent, tmp_path / "shipped")
    expected = PreTrainedTokenizerFast.from_pretrained(copy).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert load_tokenizer(shipped).chat(CHAT) == expected


@pytest.mark.parametrize("in_files", [False, True])
def test_the_template_for_tools_ships_and_is_used_with_tools(copy, ship, tmp_path, in_files):
    theirs, tools = PreTrainedTokenizerFast.from_pretrained(copy), [{"name": "weather"}]
    for_tools = "  {% macro f(t) %}{{ t.name }}{% endmacro %}\n{{ f(tools[0]) }}" + CHATML + "\n"
    theirs.chat_template = {"default": "\n{{ bos_token }}" + CHATML + " ", "tool_use": for_tools}
    theirs.save_pretrained(copy, save_jinja_files=in_files)
    shipped = shutil.copytree(ship(copy).parent, tmp_path / "shipped")
    for given in ({}, {"tools": tools}):
        options = {"tokenize": False, "add_generation_prompt": True, **given}
        expected = theirs.apply_chat_template(CHAT, **options)
        assert load_tokenizer(shipped).chat(CHAT, arguments=given) == expected
        again = PreTrainedTokenizerFast.from_pretrained(shipped)
        assert again.apply_chat_template(CHAT, **options) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "finish",
        ),
        ("{{ 'a' * 9999999999 }}", "past the limits"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_misbehaves_is_stopped(copy, template, message):
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(InputError, match=message):
        load_tokenizer(copy).chat(CHAT)
