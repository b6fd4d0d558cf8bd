"""What a task is measured on: a text's sentences, and the user's queries with their documents."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.tasks.common.codec import Codec
from edgemake.text import open_text
from edgemake.tokenizer.text import read_start

_FORMS = (("query", "document"), ("query", "positive"), ("anchor", "positive"))
_FIX = 'write one JSON object a line, with a "query" and the "document" that answers it'
_BETWEEN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_CHARACTERS = 16  # to a token, at most


@dataclass(frozen=True)
class Corpus:
    sentences: list[str]
    pairs: list[list[str]]  # a query and its document

    @cached_property
    def documents(self) -> list[str]:
        return list(dict.fromkeys(document for _, document in self.pairs))

    @cached_property
    def relevant(self) -> list[tuple[int, set[int]]]:
        """For each pair: its place in `documents`, and those of all that answer its query."""
        place, answers = {d: i for i, d in enumerate(self.documents)}, dict[str, set[int]]()
        for query, document in self.pairs:
            answers.setdefault(query, set()).add(place[document])
        return [(place[document], answers[query]) for query, document in self.pairs]


def read_sentences(path: Path, codec: Codec, tokens: int) -> list[str]:
    """The first distinct ones, until they have that many tokens."""
    found = []
    pieces = map(str.strip, _BETWEEN.split(read_start(path, _CHARACTERS * tokens)))
    for sentence in filter(None, dict.fromkeys(pieces)):
        found.append(sentence)
        if (tokens := tokens - len(codec.feed(sentence).tokens)) <= 0:
            break
    if not found:
        raise InputError(Problem("the text begins with nothing but blanks", "remove them"))
    return found


def _pairs(path: Path) -> Iterator[list[str]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                problem = Problem("this line is not JSON", _FIX, where=f"{path}:{number}")
                raise InputError(problem) from None
            found = ([record.get(key) for key in keys] for keys in _FORMS)
            whole = (each for each in found if all(isinstance(t, str) and t.strip() for t in each))
            if not isinstance(record, dict) or not (pair := next(whole, None)):
                message = "this line lacks a query or a document"
                raise InputError(Problem(message, _FIX, where=f"{path}:{number}"))
            yield pair


def read_pairs(path: Path) -> list[list[str]]:
    try:
        pairs = list(_pairs(path))
    except OSError as error:
        problem = Problem(f"cannot read the pairs: {error.strerror}", _FIX, where=str(path))
        raise InputError(problem) from None
    except UnicodeError:
        problem = Problem("the pairs are not UTF-8", "save them as UTF-8", where=str(path))
        raise InputError(problem) from None
    if len({document for _, document in pairs}) < 2:
        message = "recall needs at least two different documents to choose between"
        raise InputError(Problem(message, _FIX, where=str(path)))
    return pairs
