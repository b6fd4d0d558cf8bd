"""The vocabulary files of tokenizers, read without torch or transformers."""

import base64
import re
from pathlib import Path
from typing import Any

from edgemake.errors import refuse
from edgemake.formats.discover import Files, bare
from edgemake.formats.faults import damaged
from edgemake.formats.json_file import parse_object, read_bytes
from edgemake.tokenizer.files import MAX_TOKENIZER_BYTES, MERGES, USE_ANOTHER, read_text

# A tiktoken file has only ranks. ExecuTorch's runner gives it Llama 3's pattern and these tokens.
TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    2: "reserved_special_token_0",
    3: "reserved_special_token_1",
    4: "finetune_right_pad_id",
    5: "step_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
TIKTOKEN_SPECIALS = tuple(
    f"<|{_NAMED.get(i, f'reserved_special_token_{i - 9}')}|>" for i in range(256)
)
_MERGES = re.compile(r'"merges"\s*:\s*\[')


def read_document(name: str, path: Path, *, merges: bool = True) -> dict[str, Any]:
    """A tokenizer.json. Its merges are most of it and come last, so they can be left unread."""
    text = read_text(name, path)
    if not merges and (found := _MERGES.search(text)) and re.search(r"\]\s*}\s*}\s*$", text[-40:]):
        before = text[: found.end()]
        if '"vocab"' in before and '"added_tokens"' in before:
            text = before + "]}}"
    return _checked(name, parse_object(name, text))


def is_split(name: str) -> bool:
    """Whether this is the half of a tokenizer that has merges.txt as its other."""
    return bare(name) == "vocab.json"


def read_split(files: Files, name: str) -> dict[str, Any]:
    """vocab.json and merges.txt, as the model and the special tokens of a tokenizer.json."""
    other = next((each for each in files if bare(each) == MERGES), None)
    if other is None:
        raise refuse(f"{name} has no {MERGES} beside it", f"put it there, or {USE_ANOTHER}")
    vocab, merges = parse_object(name, read_text(name, files[name])), []
    for number, line in enumerate(re.split("\r?\n", read_text(other, files[other])), 1):
        if line and not line.startswith("#version"):
            pair = line.split(" ")
            if len(pair) != 2 or not {*pair, "".join(pair)} <= vocab.keys():
                raise damaged(other, f"line {number} does not join two tokens of {name}")
            merges.append(pair)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": vocab[text], "content": text, **flags, "special": True}
        for text in {"<|endoftext|>"} & vocab.keys()
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    decoder = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    return _checked(name, {"added_tokens": added, "decoder": decoder, "model": model})


def read_word_pieces(name: str, path: Path, unknown: str) -> dict[str, Any]:
    """vocab.txt, which has a token on each line, as the model of a tokenizer.json."""
    lines = re.split("\r?\n", read_text(name, path).rstrip("\r\n"))
    model = {
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {line.rstrip(): number for number, line in enumerate(lines)},
    }
    return {"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}, "model": model}


def _checked(name: str, document: dict[str, Any]) -> dict[str, Any]:
    model, added = document.get("model"), document.get("added_tokens") or []
    if not isinstance(model, dict) or not isinstance(model.get("vocab"), dict | list):
        raise refuse(f"{name} is JSON, but not a tokenizer: it has no model.vocab", USE_ANOTHER)
    if not isinstance(added, list) or not all(map(_is_token, added)):
        raise damaged(name, "its added_tokens do not each have an id and a content")
    ids = model["vocab"].values() if isinstance(model["vocab"], dict) else [0]
    if set(map(type, ids)) != {int} or not 0 <= min(ids) <= max(ids) < 1 << 31:
        raise damaged(name, "its vocabulary does not give each token an id")
    return document


def _is_token(token: Any) -> bool:
    return (
        isinstance(token, dict)
        and type(token.get("id")) is int
        and 0 <= token["id"] < 1 << 31
        and isinstance(token.get("content"), str)
    )


def steps(part: Any) -> list[dict[str, Any]]:
    """A tokenizer.json's normalizer, pre-tokenizer, decoder or post-processor, as a flat list."""
    pending, found = [part], []
    while pending:
        step = pending.pop()
        if isinstance(step, dict) and step.get("type") == "Sequence":
            pending += [
                x for inner in step.values() if isinstance(inner, list) for x in inner[::-1]
            ]
        elif isinstance(step, dict):
            found.append(step)
    return found


def inlined_tokens(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The added tokens that became normalizer steps when a tokenizer.json was shipped."""
    found = (step.get("added_token", {}) for step in steps(document.get("normalizer")))
    return list(filter(_is_token, found))


def added_tokens(document: dict[str, Any]) -> dict[int, str]:
    tokens = (*(document.get("added_tokens") or ()), *inlined_tokens(document))
    return {token["id"]: token["content"] for token in tokens}


def read_sentencepiece(name: str, path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=read_bytes(name, path, MAX_TOKENIZER_BYTES))
    except (RuntimeError, ValueError) as error:
        raise damaged(name, "SentencePiece cannot load it; it may be truncated") from error


def read_ranks(name: str, path: Path) -> dict[bytes, int]:
    """A tiktoken file: each line has a token in base64, and its rank."""
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(name, path).rstrip().split("\n"), 1):
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError as error:
            raise damaged(name, f"line {number} is not a token in base64 and its rank") from error
    if sorted(ranks.values()) != list(range(number)):
        raise damaged(name, "its tokens and ranks are not each listed once, from rank 0")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise damaged(name, "it lacks a token for a single byte")
    return ranks
