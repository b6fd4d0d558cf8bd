"""Bytes as text, for every file that a user saves: UTF-8, UTF-16 or UTF-32, with a BOM or not."""

import io
import json
from pathlib import Path


def decode(data: bytes, errors: str = "strict") -> str:
    """Raises UnicodeDecodeError, as `bytes.decode` does."""
    return data.decode(json.detect_encoding(data), errors)


def open_text(path: Path) -> io.TextIOWrapper:
    """For a file that is too large to read whole. Every kind of line end reads as \\n."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(each if each.isprintable() else " " for each in text)
