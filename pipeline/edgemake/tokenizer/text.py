"""Reads texts: plain, or as JSON records of texts and conversations."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from edgemake.errors import placed, refuse
from edgemake.tokenizer.conversations import (
    LONGEST_JSON,
    Chat,
    chat_of,
    opened,
    parse_record,
    records,
)
from edgemake.tokenizer.load import Tokenizer

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_A_RECORD = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_PIECE = 1 << 14  # characters
_SPARE_TOKENS = 256  # read past the last token wanted, since a cut can change those before it
_RECORD = 'write one JSON object a line, with "text", "messages", or "prompt" and "completion"'


def is_jsonl(path: Path) -> bool:
    """Whether the file holds JSON records, one a line or in an array, by its name or its start."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    with opened(path, "text") as file:
        return bool(_OPENS_A_RECORD.match(file.read(_PIECE)))


def _plain(chat: Chat) -> str:
    return "".join(f"{message['content']}\n" for message in chat.messages)


def read_records(path: Path, jsonl: bool) -> Iterator[tuple[int, Any]]:
    """Each with its line. A plain text comes in strings that end with a run of blanks."""
    if jsonl:
        for line, text in records(path, "text", _RECORD, LONGEST_JSON):
            with placed(f"{path}:{line}"):
                record = parse_record(text, _RECORD)
            yield line, record
        return
    with opened(path, "text") as file:
        ahead = ""
        while piece := ahead + file.read(_PIECE) + file.readline(LONGEST_JSON):
            while (ahead := file.read(1)).isspace() and len(piece) < 2 * _PIECE:
                piece += ahead
            if "\0" in piece:
                raise refuse("the file is not text", "give plain text or JSONL", where=path)
            yield 0, piece


def overlapping(text: str) -> Iterator[str]:
    """Short parts, one of which has each word with what stands around it."""
    return (text[max(at - _PIECE // 4, 0) : at + _PIECE] for at in range(0, len(text), _PIECE))


def _pieces(path: Path, jsonl: bool, render: Callable[[Chat], str] = _plain) -> Iterator[str]:
    """Short strings to join. Records are parted by an empty line."""
    for index, (line, record) in enumerate(read_records(path, jsonl)):
        with placed(f"{path}:{line}"):
            own = record.get("text") if isinstance(record, dict) else record
            whole = own if isinstance(own, str) else render(chat_of(record, _RECORD))
        yield "\n\n" if index and jsonl else ""
        for at in range(0, len(whole), _PIECE):  # JSON can hold half a surrogate pair
            yield whole[at : at + _PIECE].encode(errors="replace").decode()


def check_text(path: Path) -> None:
    """Raises InputError if the file's first megabyte cannot be read as a text."""
    length, blank = 0, True
    for piece in _pieces(path, is_jsonl(path)):
        length += len(piece)
        blank = blank and not piece.strip()
        if length > 1 << 20:
            break
    if blank:
        raise refuse("the text is empty", "give a file with text in it", where=path)


def read_tokens(
    path: Path, tokenizer: Tokenizer, count: int, *, jsonl: bool | None = None
) -> list[int]:
    """The first `count` tokens, or all if there are fewer. Only as much as they need is read."""
    parts: list[str] = []
    length, enough = 0, 5 * (count + _SPARE_TOKENS)
    jsonl = is_jsonl(path) if jsonl is None else jsonl
    for piece in _pieces(path, jsonl, lambda c: tokenizer.chat(c.messages, None, c.arguments)):
        parts.append(piece)
        length += len(piece)
        if length >= enough:
            tokens = tokenizer.encode("".join(parts))
            if len(tokens) >= count + _SPARE_TOKENS:
                return tokens[:count]
            enough = 2 * length
    return tokenizer.encode("".join(parts))[:count]


def read_start(path: Path, characters: int) -> str:
    """About that much of a text, with each message of a conversation on lines of its own."""
    parts = []
    for piece in _pieces(path, is_jsonl(path)):
        parts.append(piece)
        if (characters := characters - len(piece)) <= 0:
            break
    return "".join(parts)
