"""Reads texts and conversations: plain text, JSONL or JSON, as people save them."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.text import open_text
from edgemake.tokenizer.load import Tokenizer

Chat = list[dict[str, Any]]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_A_RECORD = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n)")
_PIECE = 1 << 14  # characters
_LONGEST = 1 << 26  # of a line, or of JSON that is not one record a line
_SPARE_TOKENS = 256  # read past the last token wanted, since a cut can change those before it
_RECORD = 'write one JSON object a line, with "text", "messages", or "prompt" and "completion"'


def _bad(path: Path, message: str, fix: str, line: int | None = None) -> InputError:
    return InputError(Problem(message, fix, where=f"{path}:{line}" if line else str(path)))


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with open_text(path) as file:
            yield file
    except OSError as error:
        raise _bad(path, f"cannot read the text: {error.strerror}", "give a text file") from None
    except UnicodeError:
        raise _bad(path, "the text is not UTF-8", "save it as UTF-8") from None


def is_jsonl(path: Path) -> bool:
    """Whether the file holds JSON records, one a line or in an array, by its name or its start."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    with _opened(path) as file:
        return bool(_OPENS_A_RECORD.match(file.read(_PIECE)))


def is_chat(items: Any) -> bool:
    def is_message(item: Any) -> bool:
        fields = item if isinstance(item, dict) else {}
        says = isinstance(fields.get("content"), str) or fields.get("tool_calls")
        return bool(says) and isinstance(fields.get("role"), str)

    return isinstance(items, list) and bool(items) and all(map(is_message, items))


def _parse(path: Path, text: str, line: int, fix: str = _RECORD) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "it is too large")
        raise _bad(path, f"this line is not JSON: {reason}", fix, line) from None


def _record(path: Path, record: Any, what: str, line: int | None = None) -> str | Chat:
    fields = record if isinstance(record, dict) else {"text": record, "messages": record}
    text, messages, prompt, completion = map(
        fields.get, ("text", "messages", "prompt", "completion")
    )
    if isinstance(text, str):
        return text
    if isinstance(prompt, list) and isinstance(completion, list):
        messages = prompt + completion
    elif isinstance(prompt, str) and isinstance(completion, str):
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
    if messages and is_chat(messages):
        return list(messages)
    message = f'{what} has neither a "text" string nor "messages" with a role and content each'
    raise _bad(path, message, _RECORD, line)


def _records(path: Path) -> Iterator[str | Chat]:
    with _opened(path) as file:
        start = file.read(_PIECE)
        file.seek(0)
        if _SPANS_LINES.match(start) and not re.match(r"\s*\[.*\]\s*\n\s*\[", start):
            text = file.read(_LONGEST)
            if file.read(1):
                raise _bad(path, f"this JSON has more than {_LONGEST:,} characters", _RECORD)
            whole = _parse(path, text, 1)
            several = isinstance(whole, list) and not is_chat(whole)
            for number, record in enumerate(whole if several else [whole], 1):
                yield _record(path, record, f"record {number}")
            return
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST), ""), 1):
            if line.strip():
                yield _record(path, _parse(path, line.rstrip(), number), "this line", number)


def read_chat(path: Path) -> Chat:
    """The one conversation in a file: an array of messages, {"messages": …}, or one a line."""
    fix = 'write it as [{"role": "user", "content": "…"}, …]'
    with _opened(path) as file:
        text = file.read(_LONGEST)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        lines = [(1, text)] if _SPANS_LINES.match(text) else enumerate(text.split("\n"), 1)
        found = [_parse(path, line, number, fix) for number, line in lines if line.strip()]
    found = found.get("messages", [found]) if isinstance(found, dict) else found
    if not is_chat(found):
        raise _bad(path, "this is not one conversation, with a role and content in each turn", fix)
    return list(found)


def _pieces(path: Path, jsonl: bool) -> Iterator[str | Chat]:
    """Strings to join, and conversations to render. Records are parted by an empty line."""
    if jsonl:
        for index, record in enumerate(_records(path)):
            yield "\n\n" if index else ""
            yield record
        return
    with _opened(path) as file:
        while piece := file.read(_PIECE):
            if "\0" in piece:
                raise _bad(path, "the file is not text", "give plain text or JSONL")
            yield piece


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


def read_start(path: Path, characters: int) -> str:
    """About that much of a text, with each message of a conversation on lines of its own."""
    parts = []
    for piece in _pieces(path, is_jsonl(path)):
        turns = [piece] if isinstance(piece, str) else [f"{m.get('content')}\n" for m in piece]
        parts += turns
        if (characters := characters - sum(map(len, turns))) <= 0:
            break
    return "".join(parts)
