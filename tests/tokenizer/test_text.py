"""Texts as people save them, and the standard error."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from edgemake.errors import InputError
from edgemake.evaluate.statistics import mean_and_error
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import check_text, read_tokens

TEXT = "The café is open.\n\nIt stands on the river."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    tiny.save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}{% endfor %}")
    return folder


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.txt", TEXT.encode("utf-8-sig")),
        ("crlf.txt", TEXT.replace("\n", "\r\n").encode()),
        ("wide.txt", TEXT.encode("utf-16")),
        ("a.jsonl", "\r\n\r\n".join(json.dumps({"text": t}) for t in TEXT.split("\n\n")).encode()),
        ("chat.JSONL", json.dumps({"messages": [{"role": "user", "content": TEXT}]}).encode()),
    ],
)
def test_every_way_of_saving_gives_the_same_tokens(folder, name, data):
    (folder / name).write_bytes(data)
    tokenizer = load_tokenizer(folder)
    assert read_tokens(folder / name, tokenizer, 999) == tokenizer.encode(TEXT)


@given(st.integers(1, 9000))
def test_reading_a_part_gives_the_tokens_of_the_whole(folder, count):
    text, tokenizer = tiny.TEXT * 80, load_tokenizer(folder)
    (folder / "long.txt").write_text(text)
    assert read_tokens(folder / "long.txt", tokenizer, count) == tokenizer.encode(text)[:count]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.txt", b" \n", "is empty"),
        ("latin.txt", TEXT.encode("latin-1"), "not UTF-8"),
        ("binary.txt", b"a\0b", "not text"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": "b', r"(?s)not JSON.*cut\.jsonl:2"),
        ("keys.jsonl", b'{"body": "a"}', 'neither a "text"'),
    ],
)
def test_a_bad_text_is_named(folder, name, data, cause):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        check_text(folder / name)


@pytest.mark.parametrize("run", [1, 8])
def test_the_standard_error_is_the_spread_of_the_mean_even_for_related_neighbours(run):
    texts = np.random.default_rng(0).exponential(size=(300, 2048 // run)).repeat(run, axis=1)
    means, errors = np.transpose([mean_and_error(text) for text in texts])
    assert errors.mean() == pytest.approx(means.std(), rel=0.1)
