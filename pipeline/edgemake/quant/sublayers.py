"""A block as two sublayers, cut where each matrix reads its input, so that a method can stop there.

Tests hold this to `model.reference.block`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from edgemake.graph.spec import ModelSpec
from edgemake.interpreter.reference import rms_norm, rope_rows
from edgemake.quant.device import linear, narrow

_CHUNK = 512  # tokens at a time, whose activations stay in a CPU's cache

Project = Callable[[str, Tensor], Tensor]  # a matrix's short name and input -> output, with bias
Vector = Callable[[str], Tensor]  # a norm's weights by their short name


@dataclass(frozen=True)
class Sublayer:
    """x + writer(mix(readers(norm(x))))."""

    norm: str
    readers: tuple[str, ...]
    writer: str


ATTENTION = Sublayer("attn_norm", ("q", "k", "v"), "o")
FEED_FORWARD = Sublayer("ffn_norm", ("gate", "up"), "down")
SUBLAYERS = (ATTENTION, FEED_FORWARD)


def chunk_size(x: Tensor) -> int:
    """How many windows of [windows, length, width] to work on at once."""
    return max(1, _CHUNK * (1 if x.is_cpu else 8) // x.shape[1])


def projector(layer: Mapping[str, Tensor], names: Iterable[str]) -> Project:
    """A `Project` for the named matrices as they are now."""
    matrices = {name: narrow(layer[name]) for name in names}

    def project(name: str, x: Tensor) -> Tensor:
        y, bias = linear(x, matrices[name]), layer.get(f"{name}.bias")
        return y if bias is None else y + bias

    return project


@dataclass(frozen=True)
class Block:
    """One layer's maths on windows of tokens, with the weights left to the caller."""

    spec: ModelSpec
    window: int | None
    cos: Tensor
    sin: Tensor

    @classmethod
    def all_of(cls, spec: ModelSpec, length: int, device: torch.device) -> list["Block"]:
        cos, sin = (table.to(device) for table in rope_rows(spec, length, 0, length))
        return [cls(spec, spec.window(i), cos, sin) for i in range(spec.n_layers)]

    def normed(self, sublayer: Sublayer, vector: Vector, x: Tensor) -> Tensor:
        return rms_norm(x, vector(sublayer.norm), self.spec.norm_eps)

    def mix(self, sublayer: Sublayer, project: Project, vector: Vector, h: Tensor) -> Tensor:
        """The writer's input from the readers', both [windows, length, width]."""
        if sublayer is FEED_FORWARD:
            return F.silu(project("gate", h)) * project("up", h)
        q, k, v = self._heads(project, vector, h, 0)
        mask = None
        if self.window and self.window < h.shape[1]:
            places = torch.arange(h.shape[1], device=h.device)
            mask = (places[:, None] >= places) & (places[:, None] - places < self.window)
        heads = F.scaled_dot_product_attention(q, k, v, mask, 0, mask is None, enable_gqa=True)
        return heads.transpose(1, 2).flatten(2)

    def __call__(self, project: Project, vector: Vector, x: Tensor) -> Tensor:
        for sublayer in SUBLAYERS:
            mixed = self.mix(sublayer, project, vector, self.normed(sublayer, vector, x))
            x = x + project(sublayer.writer, mixed)
        return x

    def decode(self, project: Project, vector: Vector, x: Tensor, cache: Tensor, at: int) -> Tensor:
        """One token of each window. `cache` is [2, windows, kv heads, length, head_dim]."""
        q, k, v = self._heads(project, vector, self.normed(ATTENTION, vector, x), at)
        cache[0, :, :, at], cache[1, :, :, at] = k[:, :, 0], v[:, :, 0]
        keys, values = cache[:, :, :, max(0, at + 1 - (self.window or at + 1)) : at + 1]
        # The heads that share a key stand in for a sequence of queries.
        heads = F.scaled_dot_product_attention(
            q.reshape(*k.shape[:2], -1, q.shape[3]), keys, values
        )
        x = x + project("o", heads.reshape(len(x), 1, -1))
        h = self.normed(FEED_FORWARD, vector, x)
        return x + project("down", self.mix(FEED_FORWARD, project, vector, h))

    def _heads(
        self, project: Project, vector: Vector, h: Tensor, start: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        spec, rows = self.spec, slice(start, start + h.shape[1])
        q, k, v = (project(n, h).unflatten(2, (-1, spec.head_dim)).transpose(1, 2) for n in "qkv")
        if spec.qk_norm:
            q = rms_norm(q, vector("q_norm"), spec.norm_eps)
            k = rms_norm(k, vector("k_norm"), spec.norm_eps)
        return self._turn(q, rows), self._turn(k, rows), v

    def _turn(self, x: Tensor, rows: slice) -> Tensor:
        cos, sin, half = self.cos[rows], self.sin[rows], self.cos.shape[1]
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
