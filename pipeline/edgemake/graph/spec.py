"""The maths of a model, and the one set of tensor names that everything downstream uses."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LINEARS = ("q", "k", "v", "o", "gate", "up", "down")


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings over the first `dim` channels of a head, turning its two halves."""

    theta: float
    dim: int
    kind: Literal["default", "linear", "llama3", "longrope"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a decoder computes, apart from its weights."""

    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    tied: bool = False
    biases: tuple[str, ...] = ()  # which of LINEARS have one
    qk_norm: bool = False  # RMS norm over each head of q and k, before RoPE
    windows: tuple[int | None, ...] = ()  # a sliding window per layer; empty when none has one
    # Only for reading a checkpoint whose q and k are not in its naming scheme's usual order.
    stored_rope_order: Literal["halves", "pairs"] | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """[out, in] of each of a block's LINEARS."""
        q, kv = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        return {
            "q": (q, self.dim),
            "k": (kv, self.dim),
            "v": (kv, self.dim),
            "o": (self.dim, q),
            "gate": (self.hidden_dim, self.dim),
            "up": (self.hidden_dim, self.dim),
            "down": (self.dim, self.hidden_dim),
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor by its canonical name. `classifier` is listed even when it is tied."""
        block: dict[str, tuple[int, ...]] = {"attn_norm": (self.dim,), "ffn_norm": (self.dim,)}
        if self.qk_norm:
            block |= {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)}
        linears = self.linear_shapes()
        block |= linears
        block |= {f"{name}.bias": (linears[name][0],) for name in self.biases}
        table = (self.vocab_size, self.dim)
        layers = {f"layers.{i}.{n}": s for i in range(self.n_layers) for n, s in block.items()}
        return {"embedding": table, **layers, "norm": (self.dim,), "classifier": table}


class Weights(Protocol):
    """Lazy tensors by canonical name, with q and k in Hugging Face's RoPE order."""

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        """A new, writable float32 array of those rows. Safe to call from several threads."""
        ...
