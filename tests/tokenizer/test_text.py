"""Texts as people save them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapes
import tiny
from edgemake.engine.step import Job
from edgemake.errors import InputError
from edgemake.evaluate import windows
from edgemake.quant import user_text
from edgemake.quant.calibration_params import TextParams
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import check_text, is_jsonl, read_tokens

TEXT = "The café is open.\n\nIt stands on the river."
RECORDS = [{"messages": [{"role": "user", "content": part}]} for part in TEXT.split("\n\n")]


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
        ("chats.json", "\n".join(map(json.dumps, RECORDS)).encode()),
        ("chats.txt", "\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig")),
        ("array.json", json.dumps(RECORDS, indent=2).encode()),
        ("array", json.dumps(RECORDS).encode("utf-16")),
        ("lists.jsonl", "\n".join(json.dumps(r["messages"]) for r in RECORDS).encode()),
        ("pair.jsonl", json.dumps({"prompt": TEXT[:9], "completion": TEXT[9:]}).encode()),
    ],
)
def test_every_way_of_saving_gives_the_same_tokens(folder, name, data):
    (folder / name).write_bytes(data)
    tokenizer = load_tokenizer(folder)
    assert read_tokens(folder / name, tokenizer, 999) == tokenizer.encode(TEXT)


@pytest.mark.parametrize("text", ["[1] A note.", "{braces} first", '"Quoted," she said.'])
def test_a_text_that_only_begins_like_json_is_text(folder, text):
    (folder / "plain.txt").write_text(text)
    tokenizer = load_tokenizer(folder)
    assert read_tokens(folder / "plain.txt", tokenizer, 99) == tokenizer.encode(text)


def test_chats_are_scored_and_calibrated_on_through_the_template_with_one_bos(tmp_path):
    original = shapes.save(tmp_path / "tokenizer", "lfm2")
    (text := tmp_path / "chats.json").write_text(json.dumps(RECORDS * 20))
    files = {"tokenizer": {path.name: path for path in (tmp_path / "tokenizer").iterdir()}}
    bos, opening = (
        original.token_to_id("<|startoftext|>"),
        original.encode("<|im_start|>user\n").ids,
    )
    for stage, params, name in (
        (windows.cut, windows.WindowParams(256, 16, bos), "text.jsonl"),
        (user_text.read_text, TextParams(512, 1024, bos, is_jsonl(text)), "text"),
    ):
        stage(Job(params, files | {"text": {name: text}}, {}, tmp_path, print))
        tokens = np.load(tmp_path / "tokens.npy")
        assert tokens[0, : len(opening)].tolist() == opening
        assert ((tokens[:, :2] == bos).sum(1) == 1).all()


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
        ("cut.json", b'[\n{"text": "a"},\n{"text" "b"}]', r"(?s)not JSON.*cut\.json:3"),
        ("keys.json", b'[{"text": "a"}, {"body": "a"}]', r"(?s)neither.*keys\.json:1"),
        ("keys.jsonl", b'{"body": "a"}', '(?s)neither.*"text"'),
    ],
)
def test_a_bad_text_is_named(folder, name, data, cause):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        check_text(folder / name)
