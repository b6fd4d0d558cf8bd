"""A tokenizer.json with fewer tokens, in which text that they cover splits as it did before.

Each model picks the best of the splits that its vocabulary allows. So a text splits the same in
any part of the vocabulary that still has its pieces and, for BPE, the merges that led to them.
"""

import codecs
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import regex

from edgemake.errors import refuse
from edgemake.formats.flat.tokenizer import BYTE_PIECE
from edgemake.tokenizer.classes import Document
from edgemake.tokenizer.vocabularies import steps

_SHARED = ("Common", "Inherited")  # digits, punctuation, symbols, emoji and accents
_LETTERLIKE = "\u2200"  # a normalizer turns some signs below this into letters, as µ into μ
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]  # ByteLevel spells these as is
_BYTE_OF = {byte: byte for byte in _PRINTED} | dict(
    enumerate((byte for byte in range(256) if byte not in _PRINTED), 256)
)


def is_script(name: str) -> bool:
    with contextlib.suppress(regex.error):
        return bool(regex.fullmatch(r"\w[\w ]*", name) and regex.compile(rf"\p{{Script={name}}}"))
    return False


def numbered_tokens(document: Document) -> dict[str, int]:
    """The model's own, without the added ones."""
    vocab = document["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {row[0]: at for at, row in enumerate(vocab)}


def _of_bytes(document: Document) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(document.get("pre_tokenizer")))


def of_scripts(
    document: Document, scripts: Sequence[str], normalize: Callable[[str], str]
) -> set[int]:
    """The tokens that a text in these scripts can hold, parts of characters included."""
    named = "".join(rf"\p{{Script={name}}}" for name in (*scripts, *_SHARED))
    letters = set(regex.findall(f"[{named}]", "".join(map(chr, range(0x110000)))))
    letters.update(normalize("".join(sorted(each for each in letters if each < _LETTERLIKE))))
    if not _of_bytes(document):
        return {n for text, n in numbered_tokens(document).items() if letters.issuperset(text)}
    starts = {each.encode()[:length] for each in letters for length in range(4)}

    def fits(token: str) -> bool:
        with contextlib.suppress(UnicodeError):
            data = token.translate(_BYTE_OF).encode("latin-1").lstrip(bytes(range(0x80, 0xC0)))
            text, length = codecs.utf_8_decode(data, "strict", False)
            return letters.issuperset(text) and data[length:] in starts
        return False

    return {number for token, number in numbered_tokens(document).items() if fits(token)}


def _merges(model: Document) -> list[tuple[str, str]]:
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        message = "a BPE vocabulary that marks the starts or ends of words cannot be cut"
        raise refuse(message, "remove export.vocabulary")
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return [(first, second) for first, second in pairs]


def _merged_on_the_way(token: str, ranks: dict[tuple[str, str], int]) -> Iterator[str]:
    """BPE makes a token by the same merges wherever in a text it stands."""
    parts = list(token)
    yield from parts
    while joins := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]


def with_needed(document: Document, wanted: Iterable[int]) -> list[int]:
    """`wanted` in order, with the added tokens, the bytes, and all that makes up a wanted token."""
    model, ids = document["model"], numbered_tokens(document)
    kept = {*wanted, *(token["id"] for token in document["added_tokens"])}
    kept.update(_special_ids(document.get("post_processor")))
    tokens = [text for text, number in ids.items() if number in kept]
    needed = {model.get("unk_token"), "▁", *filter(BYTE_PIECE.fullmatch, ids)}
    if _of_bytes(document):
        needed.update(map(chr, _BYTE_OF))
    if "merges" in model:
        ranks = {pair: rank for rank, pair in enumerate(_merges(model))}
        needed.update(part for token in tokens for part in _merged_on_the_way(token, ranks))
    else:  # each letter by itself, so that new words of the same letters have a split
        letters, inside = set("".join(tokens)), model.get("continuing_subword_prefix", "")
        needed.update(letters, (inside + letter for letter in letters))
    if isinstance(model["vocab"], list):  # an unknown letter scores a little below the lowest
        needed.add(min(model["vocab"], key=lambda row: row[1])[0])
        kept.update([] if model.get("unk_id") is None else [model["unk_id"]])
    return sorted(kept | {ids[text] for text in needed if text in ids})


def _special_ids(processor: Any) -> Iterator[int]:
    for step in steps(processor):
        yield from (step[key][1] for key in ("cls", "sep") if key in step)
        for token in step.get("special_tokens", {}).values():
            yield from token["ids"]


def pruned(document: Document, kept: Sequence[int]) -> Document:
    """With only the tokens `kept`, numbered from 0 in that order."""
    new, model = {old: at for at, old in enumerate(kept)}, dict(document["model"])
    added = [t | {"id": new[t["id"]]} for t in document["added_tokens"] if t["id"] in new]
    if isinstance(model["vocab"], list):
        model["vocab"] = [row for old, row in enumerate(model["vocab"]) if old in new]
        model["unk_id"] = new.get(model.get("unk_id", -1))
    else:
        model["vocab"] = {text: new[old] for text, old in model["vocab"].items() if old in new}
    if "merges" in model:
        has = model["vocab"].__contains__
        model["merges"] = [[a, b] for a, b in _merges(model) if has(a) and has(b) and has(a + b)]

    def renumbered(step: Document) -> Document:
        changed: Document = {k: [step[k][0], new[step[k][1]]] for k in ("cls", "sep") if k in step}
        if "processors" in step:
            changed["processors"] = [*map(renumbered, step["processors"])]
        if "special_tokens" in step:
            changed["special_tokens"] = {
                name: token | {"ids": [new[old] for old in token["ids"]]}
                for name, token in step["special_tokens"].items()
            }
        return step | changed

    processor = document.get("post_processor")
    parts = {"post_processor": processor and renumbered(processor), "padding": None}
    return document | parts | {"model": model, "added_tokens": added}
