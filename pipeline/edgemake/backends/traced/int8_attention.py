"""Attention over an int8 KV cache. Each head of each token has a scale and a zero point."""

import torch
from torch import Tensor, nn


def _quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ops = torch.ops.quantized_decomposed
    scale, zero = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    q = ops.quantize_per_token(x, scale, zero, -128, 127, torch.int8)
    return q, zero.to(torch.int8), scale.float()


class _Cache(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.q = nn.Buffer(torch.zeros(shape, dtype=torch.int8))
        self.zero = nn.Buffer(torch.zeros(*shape[:-1], 1, dtype=torch.int8))
        self.scale = nn.Buffer(torch.zeros(*shape[:-1], 1))

    def forward(self, x: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        kept = self.q, self.zero, self.scale
        for new, state in zip(_quantize(x), kept, strict=True):
            torch.ops.llama.update_cache(new, state, start)
        return kept


class Int8Attention(nn.Module):
    """q and k come scaled by the RoPE tables."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.keys, self.values = _Cache(shape), _Cache(shape)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pos: Tensor, mask: Tensor | None) -> Tensor:
        start = pos.item()
        (q, *of_q), (k, *of_k), (v, *of_v) = (
            _quantize(q),
            self.keys(k, start),
            self.values(v, start),
        )
        return torch.ops.llama.custom_quantized_sdpa(
            q, k, v, start, mask, 0, mask is None, 1.0, *of_q, *of_k, *of_v
        )
