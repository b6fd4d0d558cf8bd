import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

import flat_models
import tiny
from edgemake.errors import InputError
from edgemake.formats.flat.tokenizer import FlatTokenizer, read_pieces
from edgemake.tokenizer.flat import convert_tokenizer

TEXTS = st.lists(st.sampled_from([*tiny.TEXT.split(), " ", "  ", "\n", "é", "𝄞", "t", "he"])).map(
    "".join
)


def convert(path, vocab_size=tiny.VOCAB, spell_bytes=False):
    return convert_tokenizer({path.name: path}, path.name, vocab_size, spell_bytes=spell_bytes)


def load(converted, folder):
    (folder / "tokenizer.bin").write_bytes(converted.data)
    return FlatTokenizer(read_pieces(folder / "tokenizer.bin"))


@pytest.fixture(scope="module", params=[False, True], ids=["llama2.c", "llama2.rs"])
def pair(request, untied, tmp_path_factory):
    converted = convert(untied / "tokenizer.model", spell_bytes=request.param)
    assert converted.warnings == ()
    original = SentencePieceProcessor(model_file=str(untied / "tokenizer.model"))
    return load(converted, tmp_path_factory.mktemp("tokenizer")), original


@given(TEXTS)
def test_it_encodes_as_sentencepiece_does_and_decodes_again(pair, text):
    flat, original = pair
    assert flat.encode(text) == original.encode(text)
    assert flat.decode(flat.encode(text)) == text


def test_each_runner_gets_byte_tokens_as_it_prints_them(untied):
    start = b"".join(struct.pack("<fi", 0, len(t)) + t for t in (b"<unk>", b"\n<s>\n", b"\n</s>\n"))
    path = untied / "tokenizer.model"
    assert convert(path).data[4:].startswith(start + struct.pack("<fi", 0, 6) + b"<0x00>")
    assert convert(path, spell_bytes=True).data[4:].startswith(start + struct.pack("<fib", 0, 1, 0))


def test_a_padded_embedding_gets_an_entry_for_every_row(untied, tmp_path):
    assert load(convert(untied / "tokenizer.model", 400), tmp_path).size == 400


def test_sentencepiece_saved_as_tokenizer_json_is_expressed(untied, tmp_path):
    from tokenizers import Tokenizer, models, normalizers

    original = SentencePieceProcessor(model_file=str(untied / "tokenizer.model"))
    vocab = {original.id_to_piece(i): i for i in range(tiny.VOCAB)}
    splits = [(piece[:n], piece[n:]) for piece in vocab for n in range(1, len(piece))]
    merges = [(a, b) for a, b in splits if a in vocab and b in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    converted = convert(tmp_path / "tokenizer.json")
    assert converted.warnings == ()
    assert load(converted, tmp_path).encode(tiny.TEXT) == original.encode(tiny.TEXT)


def test_other_tokenizers_are_declined_with_the_reason(tmp_path):
    tiny.save_tokenizer(tmp_path)
    flat_models.save_sentencepiece(tmp_path, model_type="unigram", vocab_size=300)
    (tmp_path / "ranks.tiktoken").write_text("IQ== 0\nIg== 1\n")
    reasons = {
        "tokenizer.json": "byte-level",
        "tokenizer.model": "unigram",
        "ranks.tiktoken": "tik",
    }
    for name, reason in reasons.items():
        converted = convert(tmp_path / name)
        assert converted.data is None
        assert reason in converted.warnings[0]


def test_a_tokenizer_that_the_runner_only_approximates_says_where(tmp_path):
    flat_models.save_sentencepiece(tmp_path, remove_extra_whitespaces=True)
    converted = convert(tmp_path / "tokenizer.model")
    assert converted.data
    assert converted.warnings[0].endswith("tokenizer for runs of spaces and line breaks")


@pytest.mark.parametrize("cut", [1, 5])
def test_a_truncated_tokenizer_is_named_as_such(untied, tmp_path, cut):
    (path := tmp_path / "tokenizer.bin").write_bytes(
        convert(untied / "tokenizer.model").data[:-cut]
    )
    with pytest.raises(InputError, match="is truncated inside token 383"):
        read_pieces(path)
