"""Where every byte of a flat file lies. The writer and the reader both work from these tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Encoding = Literal["f32", "q8", "q4"]

STOCK_THETA = 10000.0
STOCK_EPS = 1e-5
RS_GROUPS = (32, 64, 128)

# A block's tensor stands for all its layers, one after the other.
_ATTENTION, _FFN = ("q", "k", "v", "o"), ("gate", "down", "up")
LINEARS = ("q", "k", "v", "o", "gate", "up", "down")
_BLOCK = ("attn_norm", "ffn_norm", *LINEARS)
_LEGACY = (
    *("embedding", "attn_norm", *_ATTENTION, "ffn_norm", *_FFN),
    *("norm", "cos", "sin", "classifier"),
)
_NORMS_FIRST = ("attn_norm", "ffn_norm", "norm", "embedding", *_ATTENTION, *_FFN, "classifier")


@dataclass(frozen=True)
class Variant:
    name: str
    runner: Literal["llama2.c", "llama2.rs"]
    program: str | None  # the stock program that reads it
    header_bytes: int
    order: tuple[str, ...]
    version: int | None = None  # written after a magic number; None has neither
    encoding: Encoding = "f32"
    encoded: tuple[str, ...] = ()  # the rest is float

    @property
    def turns_pairs(self) -> bool:
        """Whether RoPE turns adjacent channels of a head, rather than its two halves."""
        return self.runner == "llama2.c"


_MATRICES = ("embedding", *LINEARS, "classifier")
V0 = Variant("llama2.c v0", "llama2.c", "run.c", 28, _LEGACY)
V1 = Variant("llama2.c v1", "llama2.c", None, 256, _NORMS_FIRST, 1)
V2 = Variant("llama2.c v2", "llama2.c", "runq.c", 256, _NORMS_FIRST, 2, "q8", _MATRICES)
RS_FLOAT = Variant("llama2.rs float", "llama2.rs", "llama2.rs", 32, _LEGACY)
RS_4BIT = Variant("llama2.rs 4-bit", "llama2.rs", "llama2.rs", 32, _LEGACY, None, "q4", LINEARS)


@dataclass(frozen=True)
class Field:
    """One array of a record."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes


@dataclass(frozen=True)
class Record:
    """One tensor, under its canonical name."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    fields: dict[str, Field]
    end: int

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]


def _record(name: str, shape: tuple[int, ...], encoding: Encoding, group: int, at: int) -> Record:
    arrays: dict[str, tuple[str, tuple[int, ...]]] = {"values": ("<f4", shape)}
    if encoding == "q8":
        rows, columns = shape
        arrays = {"values": ("i1", shape), "scales": ("<f4", (rows, columns // group))}
    elif encoding == "q4":
        rows, columns = shape
        arrays = {
            "values": ("u1", (rows, columns // 2)),  # columns as in `order`, low nibble first
            "zeros": ("<u4", (rows // 8, columns // group)),  # zero - 1 of eight rows a word
            "scales": ("<f4", (rows, columns // group)),
            "order": ("<i4", (columns,)),
        }
    fields = {}
    for key, (dtype, dimensions) in arrays.items():
        fields[key] = Field(dtype, dimensions, at)
        at = fields[key].end
    return Record(name, shape, encoding, fields, at)


@dataclass(frozen=True)
class Header:
    """All that a flat file says about itself, which is all that decides its layout."""

    variant: Variant
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    vocab_size: int
    seq_len: int
    tied: bool = False
    group_size: int = 0  # 0 in a float file
    norm_eps: float = STOCK_EPS  # stored only for llama2.rs

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor by its canonical name, a tied classifier included."""
        dim, kv, hidden = self.dim, self.n_kv_heads * self.head_dim, self.hidden_dim
        matrices = [
            (dim, dim),
            (kv, dim),
            (kv, dim),
            (dim, dim),
            (hidden, dim),
            (hidden, dim),
            (dim, hidden),
        ]
        block = dict(zip(_BLOCK, [(dim,), (dim,), *matrices], strict=True))
        layers = {f"layers.{i}.{n}": s for i in range(self.n_layers) for n, s in block.items()}
        table = (self.vocab_size, dim)
        return {"embedding": table, **layers, "norm": (dim,), "classifier": table}

    def records(self) -> Iterator[Record]:
        """The body, in the file's order."""
        table = (self.seq_len, self.head_dim // 2)
        shapes = self.shapes() | {"cos": table, "sin": table}
        at = self.variant.header_bytes
        for kind in self.variant.order:
            if kind == "classifier" and self.tied:
                continue
            encoding = self.variant.encoding if kind in self.variant.encoded else "f32"
            layers = [f"layers.{i}.{kind}" for i in range(self.n_layers)]
            for name in layers if kind in _BLOCK else [kind]:
                record = _record(name, shapes[name], encoding, self.group_size, at)
                at = record.end
                yield record

    def file_bytes(self) -> int:
        return max(record.end for record in self.records())

    def row_chunks(self, shape: tuple[int, ...]) -> list[slice]:
        """Runs of about a million values, cut between heads and between words of zero points."""
        unit = math.lcm(self.head_dim, 8)
        step = max(2**20 // math.prod(shape[1:]) // unit, 1) * unit
        return [slice(row, min(row + step, shape[0])) for row in range(0, shape[0], step)]


def halves_to_pairs(rows: NDArray[Any], head_dim: int) -> NDArray[Any]:
    """Reorder whole heads of q or k so that the channels which RoPE turns together are adjacent."""
    return rows.reshape(-1, 2, head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def pairs_to_halves(rows: NDArray[Any], head_dim: int) -> NDArray[Any]:
    return rows.reshape(-1, head_dim // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def rope_angles(theta: float, head_dim: int, start: int, count: int) -> NDArray[np.float64]:
    """[count, head_dim / 2] for plain RoPE, the only kind that these runners have."""
    return np.outer(
        np.arange(start, start + count), theta ** -(np.arange(0, head_dim, 2) / head_dim)
    )
