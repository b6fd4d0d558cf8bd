"""Reads the text that a model is scored on: plain text or JSONL, as people save them."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.tokenizer.load import Tokenizer

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_PIECE = 1 << 14  # characters
_LONGEST_LINE = 1 << 26
_SPARE_TOKENS = 256  # read past the last token wanted, since a cut can change those before it
_RECORD = 'write one JSON object a line, with "text" or with "messages"'


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() in _JSONL_SUFFIXES


def _bad(path: Path, message: str, fix: str, line: int | None = None) -> InputError:
    return InputError(Problem(message, fix, where=f"{path}:{line}" if line else str(path)))


def _open(path: Path) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
    except OSError as error:
        raise _bad(path, f"cannot read the text: {error.strerror}", "give a text file") from None
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")  # CRLF reads as LF


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def _record(path: Path, number: int, line: str) -> str | list[dict[str, str]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is too large")
        raise _bad(path, f"this line is not JSON: {reason}", _RECORD, number) from None
    fields = record if isinstance(record, dict) else {"text": record}
    text, messages = fields.get("text"), fields.get("messages")
    if isinstance(text, str):
        return text
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return messages
    message = 'this line has neither a "text" string nor "messages" with a role and content each'
    raise _bad(path, message, _RECORD, number)


def _pieces(path: Path, jsonl: bool) -> Iterator[str | list[dict[str, str]]]:
    """Strings to join, and conversations to render. Records are parted by an empty line."""
    with _open(path) as file:
        try:
            if not jsonl:
                while piece := file.read(_PIECE):
                    if "\0" in piece:
                        raise _bad(path, "the file is not text", "give plain text or JSONL")
                    yield piece
                return
            separator = ""
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if line.strip():
                    yield separator
                    yield _record(path, number, line)
                    separator = "\n\n"
        except UnicodeError:
            raise _bad(path, "the text is not UTF-8", "save it as UTF-8") from None


def check_text(path: Path) -> None:
    """Raises InputError if the file's first megabyte cannot be read as a text."""
    length, blank = 0, True
    for piece in _pieces(path, is_jsonl(path)):
        length += len(str(piece))
        blank = blank and not str(piece).strip()
        if length > 1 << 20:
            break
    if blank:
        raise _bad(path, "the text is empty", "give a file with text in it")


def read_tokens(
    path: Path, tokenizer: Tokenizer, count: int, *, jsonl: bool | None = None
) -> list[int]:
    """The first `count` tokens, or all if there are fewer. Only as much as they need is read."""
    parts: list[str] = []
    length, enough = 0, 5 * (count + _SPARE_TOKENS)
    for piece in _pieces(path, is_jsonl(path) if jsonl is None else jsonl):
        text = piece if isinstance(piece, str) else tokenizer.chat(piece)
        parts.append(text.encode(errors="replace").decode())  # JSON can hold half a surrogate pair
        length += len(text)
        if length >= enough:
            tokens = tokenizer.encode("".join(parts))
            if len(tokens) >= count + _SPARE_TOKENS:
                return tokens[:count]
            enough = 2 * length
    return tokenizer.encode("".join(parts))[:count]
