"""tokenizer.bin: SentencePiece BPE as llama2.c and llama2.rs store it, and as run.c applies it."""

import heapq
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import InputError, refuse

FILE_NAME = "tokenizer.bin"
BOS, EOS = 1, 2
FIRST_BYTE = 3  # the id of byte 0
NEVER = -1e10  # the runners merge only tokens that score above this
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_LONGEST, _ENTRY = struct.Struct("<i"), struct.Struct("<fi")


@dataclass(frozen=True)
class Piece:
    text: str
    score: float


def pack_pieces(pieces: Sequence[Piece]) -> bytes:
    texts = [piece.text.encode() for piece in pieces]
    entries = (
        _ENTRY.pack(p.score, len(text)) + text for p, text in zip(pieces, texts, strict=True)
    )
    return _LONGEST.pack(max(map(len, texts))) + b"".join(entries)


def looks_like_tokenizer(path: Path) -> bool:
    """Whether the file starts as a tokenizer.bin does. It may still be damaged."""
    with path.open("rb") as file:
        start = file.read(_LONGEST.size + _ENTRY.size + 1)
    if len(start) <= _LONGEST.size + _ENTRY.size:
        return False
    (longest,), (_, length) = _LONGEST.unpack_from(start), _ENTRY.unpack_from(start, _LONGEST.size)
    return bool(0 < length <= longest <= 4096) and start[-1] > 0x20


def read_pieces(path: Path) -> list[Piece]:
    def damaged(reason: str) -> InputError:
        fix = "copy it again, or use the model's tokenizer.model"
        return refuse(f"{path.name} {reason}", fix, where=path)

    if not looks_like_tokenizer(path):
        raise damaged("is not a llama2.c tokenizer")
    data, at = path.read_bytes(), _LONGEST.size
    (longest,) = _LONGEST.unpack_from(data)
    pieces: list[Piece] = []
    while at < len(data):
        if at + _ENTRY.size > len(data):
            raise damaged(f"is truncated inside token {len(pieces)}")
        score, length = _ENTRY.unpack_from(data, at)
        if not 0 < length <= longest:
            raise damaged(f"is damaged: token {len(pieces)} has a length of {length}")
        at += _ENTRY.size + length
        if at > len(data):
            raise damaged(f"is truncated inside token {len(pieces)}")
        try:
            pieces.append(Piece(data[at - length : at].decode(), score))
        except UnicodeDecodeError:
            raise damaged(f"is damaged: token {len(pieces)} is not UTF-8") from None
    return pieces


class FlatTokenizer:
    """Encodes as run.c does, without the BOS that run.c puts first."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = list(pieces)
        self.size = len(pieces)
        # llama2.rs's file spells each byte token as the character of that number.
        spelled = [piece.text for piece in pieces[FIRST_BYTE : FIRST_BYTE + 256]]
        if spelled == [chr(byte) for byte in range(256)]:
            self.pieces[FIRST_BYTE : FIRST_BYTE + 256] = [
                Piece(f"<0x{byte:02X}>", 0.0) for byte in range(256)
            ]
        self._ids = {piece.text: index for index, piece in enumerate(self.pieces)}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for char in f" {text}" if text else "":
            known = self._ids.get(char)
            ids += [FIRST_BYTE + byte for byte in char.encode()] if known is None else [known]
        return self._merge([token if token < self.size else 0 for token in ids])

    def _merge(self, ids: list[int]) -> list[int]:
        """Join the best-scoring neighbours, the leftmost first, until none join."""
        count, gone = len(ids), -1
        before, after = list(range(-1, count - 1)), list(range(1, count + 1))
        queue: list[tuple[float, int, int, int, int]] = []

        def offer(left: int) -> None:
            if left < 0 or after[left] == count:
                return
            a, b = ids[left], ids[after[left]]
            joined = self._ids.get(self.pieces[a].text + self.pieces[b].text)
            if joined is not None and self.pieces[joined].score > NEVER:
                heapq.heappush(queue, (-self.pieces[joined].score, left, a, b, joined))

        for place in range(count):
            offer(place)
        while queue:
            _, left, a, b, joined = heapq.heappop(queue)
            right = after[left]
            if ids[left] != a or right == count or ids[right] != b:
                continue
            ids[left], ids[right], after[left] = joined, gone, after[right]
            if after[left] < count:
                before[after[left]] = left
            offer(before[left])
            offer(left)
        return [token for token in ids if token != gone]

    def decode(self, ids: Sequence[int]) -> str:
        data, starts = bytearray(), True
        for token in ids:
            text = self.pieces[token].text if token < self.size else ""
            if token in (BOS, EOS):
                data += text.strip("\n").encode()
            elif byte := BYTE_PIECE.fullmatch(text):
                data.append(int(byte[1], 16))
            else:
                data += (text.removeprefix(" ") if starts else text).encode()
            starts = token == BOS
        return data.decode(errors="replace")
