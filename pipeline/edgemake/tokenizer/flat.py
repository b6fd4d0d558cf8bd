"""From a model's own tokenizer to tokenizer.bin, with every way in which the two then differ."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from edgemake.formats.flat.tokenizer import (
    BYTE_PIECE,
    FILE_NAME,
    NEVER,
    FlatTokenizer,
    Piece,
    pack_pieces,
    read_pieces,
)
from edgemake.text import decode
from edgemake.tokenizer.files import kind_of
from edgemake.tokenizer.vocabularies import added_tokens

_PROBES = {
    "plain text": "Once upon a time, there was a girl who liked to build 12 things.",
    "runs of spaces and line breaks": "one   two\n\nthree",
    "characters outside the vocabulary": "a ﬁne 𝄞 ᚠ",
}
_BPE = 2  # of SentencePiece's model types


@dataclass(frozen=True)
class Converted:
    data: bytes | None  # None if tokenizer.bin cannot describe the tokenizer
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Source:
    pieces: list[Piece]
    encode: Callable[[str], list[int]]


def convert_tokenizer(
    files: Mapping[str, Path], main_file: str, vocab_size: int, *, spell_bytes: bool
) -> Converted:
    """`spell_bytes` writes byte tokens as characters, since llama2.rs prints tokens as stored."""
    source = _read(files.get("tokenizer.model") or files.get(FILE_NAME) or files[main_file])
    if isinstance(source, str):
        reason = f"it describes only SentencePiece BPE, and this tokenizer is {source}"
        advice = "the runner needs a tokenizer of your own, while `edgemake run` uses the model's"
        return Converted(None, (f"tokenizer.bin is not written: {reason}; {advice}",))
    # The runners read one entry for each row of the embedding, and fail on an empty one.
    pieces, added = source.pieces[:vocab_size], _added_tokens(files)
    pieces += [Piece(added.get(i, f"<pad{i}>"), NEVER) for i in range(len(pieces), vocab_size)]
    flat = FlatTokenizer(pieces)
    differing = [kind for kind, text in _PROBES.items() if flat.encode(text) != source.encode(text)]
    warning = "run.c's rule for tokenizer.bin gives other ids than the model's tokenizer for "
    if spell_bytes:
        bytes_ = (BYTE_PIECE.fullmatch(piece.text) for piece in pieces)
        pieces = [
            Piece(chr(int(byte[1], 16)), piece.score) if byte else piece
            for piece, byte in zip(pieces, bytes_, strict=True)
        ]
    return Converted(pack_pieces(pieces), (warning + "; ".join(differing),) if differing else ())


def _added_tokens(files: Mapping[str, Path]) -> dict[int, str]:
    if "tokenizer.json" not in files:
        return {}
    added = added_tokens(json.loads(files["tokenizer.json"].read_bytes()))
    return {number: text for number, text in added.items() if text}


def _piece(text: str, score: float) -> Piece:
    # llama2.c's own file sets these two on lines of their own, as its runners print them.
    return Piece(f"\n{text}\n" if text in ("<s>", "</s>") else text.replace("▁", " "), score)


def _read(path: Path) -> _Source | str:
    """The vocabulary, or what the tokenizer is instead."""
    match kind_of(path.name, path):
        case "llama2c":
            flat = FlatTokenizer(read_pieces(path))
            return _Source(flat.pieces, flat.encode)
        case "huggingface":
            return _from_json(decode(path.read_bytes()))
        case "sentencepiece":
            return _from_sentencepiece(path.read_bytes())
    return "tiktoken's byte-level BPE"


def _from_sentencepiece(data: bytes) -> _Source | str:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    if (kind := model.trainer_spec.model_type) != _BPE:
        return f"a SentencePiece {model.trainer_spec.ModelType.Name(kind).lower()} model"
    pieces = [_piece(piece.piece, piece.score) for piece in model.pieces]
    return _Source(pieces, SentencePieceProcessor(model_proto=data).encode)


def _from_json(text: str) -> _Source | str:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(text)
    model = json.loads(tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        return f"a {model['type']} model"
    if "▁" not in model["vocab"] or "Ġ" in "".join(tokenizer.encode("a b").tokens):
        return "byte-level BPE"
    # The earlier a merge, the higher the score of the token that it makes.
    scores = {a + b: -float(rank) for rank, (a, b) in reversed(list(enumerate(model["merges"])))}
    texts = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = (texts.get(index) or f"<pad{index}>" for index in range(max(texts) + 1))
    pieces = [_piece(token, scores.get(token, NEVER)) for token in tokens]
    return _Source(pieces, lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
