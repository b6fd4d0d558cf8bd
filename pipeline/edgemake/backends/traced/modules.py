"""The modules that are compiled for the CPU backends.

Decoding pays for every call and node, so they are written for the fewest: a block is one delegate
call up to attention and one after, products of one input are joined, and RoPE swaps a head's
halves with a constant matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgemake.backends.traced.int8_attention import Int8Attention
from edgemake.backends.traced.parts import Block, Head, Matrix, Part, Tail, Use
from edgemake.formats.quantized import Quantized, pack4
from edgemake.graph.layout import Format
from edgemake.graph.spec import LINEARS, Floats

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MASKED = -30000.0  # far enough below any score, and finite in fp16


@dataclass(frozen=True)
class Supply:
    """What modules are made from. `get` takes a tensor's name, its shape and its format."""

    get: Callable[[str, tuple[int, ...], Format | None], Any]
    dtype: torch.dtype
    fused: bool  # use XNNPACK's layouts and the LLM kernels
    joined: bool = False  # needs static shapes, as the compiler delegates no other slice

    def floats(self, name: str, *shape: int) -> Tensor:
        values: Floats = self.get(name, shape, None)
        return torch.from_numpy(values).to(self.dtype)

    def quantized(self, name: str, matrix: Matrix) -> Quantized:
        values: Quantized = self.get(name, (matrix.rows, matrix.columns), matrix.form)
        return values


class FloatLinear(nn.Module):
    def __init__(self, supply: Supply, name: str, matrix: Matrix) -> None:
        super().__init__()
        weight = supply.floats(name, matrix.rows, matrix.columns)
        # Outside a delegate, F.linear would transpose its weight on every call.
        self.transposed = not supply.fused
        self.weight = nn.Buffer(weight.T.contiguous() if self.transposed else weight)
        self.bias = nn.Buffer(supply.floats(f"{name}.bias", matrix.rows)) if matrix.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.transposed:
            return F.linear(x, self.weight, self.bias)
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class QuantizedLinear(nn.Module):
    """The pattern that XNNPACK lowers to its kernels for int8 activations, quantized per token."""

    def __init__(self, supply: Supply, name: str, matrix: Matrix, form: Format) -> None:
        super().__init__()
        values = supply.quantized(name, matrix)
        scale = torch.from_numpy(values.scale)
        self.weight = nn.Buffer(torch.from_numpy(values.q))
        self.scale = nn.Buffer(scale if form.group_size else scale.flatten())
        self.zero = nn.Buffer(torch.zeros_like(self.scale, dtype=torch.int8))
        self.bias = nn.Buffer(supply.floats(f"{name}.bias", matrix.rows)) if matrix.bias else None
        self.group = [1, form.group_size or matrix.columns]
        self.limits = (-8, 7) if form.bits == 4 else (-128, 127)

    def forward(self, x: Tensor) -> Tensor:
        ops, int8 = torch.ops.torchao, torch.int8
        token = [1] * (x.dim() - 1) + [x.shape[-1]]
        eps = torch.finfo(torch.float32).eps
        scale, zero = ops.choose_qparams_affine(
            x, "ASYMMETRIC", token, int8, -128, 127, eps, torch.float32, int8
        )
        q = ops.quantize_affine(x, token, scale, zero, int8, -128, 127)
        x = ops.dequantize_affine(q, token, scale, zero, int8, -128, 127, x.dtype)
        weight = ops.dequantize_affine(
            self.weight, self.group, self.scale, self.zero, int8, *self.limits, x.dtype
        )
        return F.linear(x, weight, self.bias)


def _linear(supply: Supply, name: str, matrix: Matrix) -> nn.Module:
    if matrix.form is None:
        return FloatLinear(supply, name, matrix)
    return QuantizedLinear(supply, name, matrix, matrix.form)


def _join(supply: Supply, matrices: dict[str, Matrix], *names: str) -> dict[str, Matrix]:
    """Neighbours of one format as one matrix, named q+k+v or the like."""
    joined = {}
    for _, run in groupby(names, lambda n: replace(matrices[n], rows=0) if supply.joined else n):
        members = list(run)
        rows = sum(matrices[name].rows for name in members)
        joined["+".join(members)] = replace(matrices[members[0]], rows=rows)
    return joined


class Embedding(nn.Module):
    def __init__(self, supply: Supply, matrix: Matrix) -> None:
        super().__init__()
        self.form, self.dtype = matrix.form, supply.dtype
        if matrix.form is None:
            self.weight = nn.Buffer(supply.floats("embedding", matrix.rows, matrix.columns))
            return
        values = supply.quantized("embedding", matrix)
        table: Any = values.q
        if matrix.form.bits == 4:  # this kernel has the even column in the high nibble
            packed = pack4(values.q, 8)
            table = np.bitwise_or(packed << 4, packed >> 4)
        self.weight = nn.Buffer(torch.from_numpy(table))
        self.scale = nn.Buffer(torch.from_numpy(values.scale).to(DTYPES[matrix.form.scale_dtype]))

    def forward(self, tokens: Tensor) -> Tensor:
        if self.form is None:
            return F.embedding(tokens, self.weight)
        ops = torch.ops.quantized_decomposed
        lookup = ops.embedding_4bit if self.form.bits == 4 else ops.embedding_byte
        limits = (-8, 7) if self.form.bits == 4 else (-128, 127)
        x = lookup.dtype(self.weight, self.scale, None, *limits, tokens, dtype=torch.float32)
        return x.to(self.dtype)


class RMSNorm(nn.Module):
    def __init__(self, supply: Supply, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Buffer(supply.floats(name, width))
        # XNNPACK has no mean over one axis, so mean + eps is a linear layer with one output.
        self.mean = nn.Buffer(torch.full((1, width), 1 / width))
        self.eps = nn.Buffer(torch.tensor([eps]))

    def forward(self, x: Tensor) -> Tensor:
        wide = x if x.dtype == torch.float32 else x.float()  # squares overflow fp16
        normed = wide * torch.rsqrt(F.linear(wide**2, self.mean, self.eps))
        return (normed if wide is x else normed.to(x.dtype)) * self.weight


class HeadModule(nn.Module):
    def __init__(self, supply: Supply, part: Head) -> None:
        super().__init__()
        self.embedding, self.windows = Embedding(supply, part.embedding), part.windows
        tables = "scaled_rope" if part.prescaled else "rope"
        self.cos = nn.Buffer(supply.floats(f"{tables}.cos", part.context, part.head_dim))
        self.sin = nn.Buffer(supply.floats(f"{tables}.sin", part.context, part.head_dim))
        self.mask_dtype = torch.float32 if supply.fused else supply.dtype

    def forward(self, tokens: Tensor, input_pos: Tensor) -> tuple[Tensor, ...]:
        positions = torch.arange(tokens.shape[1]) + input_pos
        rows = positions.view(1, -1, 1)
        masks = []
        for window in self.windows:
            age = positions[:, None] - torch.arange(len(self.cos))  # [T, context]
            masks.append(((age < 0) | (age >= window)).to(self.mask_dtype) * _MASKED)
        cos, sin = F.embedding(rows, self.cos), F.embedding(rows, self.sin)  # [1, T, 1, head_dim]
        return self.embedding(tokens), cos, sin, *masks


class BlockModule(nn.Module):
    def __init__(self, supply: Supply, part: Block) -> None:
        super().__init__()
        matrices = dict(zip(LINEARS, part.linears, strict=True))
        self.rows = {name: matrix.rows for name, matrix in matrices.items()}
        self.qkv, self.gate_up = (
            nn.ModuleDict(
                {n: _linear(supply, n, m) for n, m in _join(supply, matrices, *of).items()}
            )
            for of in (("q", "k", "v"), ("gate", "up"))
        )
        self.o, self.down = (_linear(supply, name, matrices[name]) for name in ("o", "down"))
        dim, width, half = matrices["q"].columns, part.head_dim, part.rope_dim // 2
        self.attn_norm = RMSNorm(supply, "attn_norm", dim, part.norm_eps)
        self.ffn_norm = RMSNorm(supply, "ffn_norm", dim, part.norm_eps)
        self.q_norm, self.k_norm = (
            RMSNorm(supply, name, width, part.norm_eps) if part.qk_norm else nn.Identity()
            for name in ("q_norm", "k_norm")
        )
        swap = torch.zeros(width, width, dtype=supply.dtype)  # (a, b) -> (-b, a)
        swap[:half, half : 2 * half] = -torch.eye(half)
        swap[half : 2 * half, :half] = torch.eye(half)
        self.swap = nn.Buffer(swap if supply.fused else swap.T.contiguous())
        cache = (1, part.context, matrices["k"].rows // width, width)
        self.int8 = Int8Attention(cache) if part.int8_cache else None
        if not self.int8:
            self.keys = nn.Buffer(torch.zeros(cache, dtype=supply.dtype))
            self.values = nn.Buffer(torch.zeros(cache, dtype=supply.dtype))
        self.fused, self.width, self.qk_norm = supply.fused, width, part.qk_norm

    def forward(
        self, x: Tensor, input_pos: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        h, got = self.attn_norm(x), {}
        for names, linear in self.qkv.items():
            y = linear(h)
            # A view is delegated only if its shape is constant, so the token count is the -1.
            y = y.view(1, -1, y.shape[2] // self.width, self.width)
            turned = y if self.qk_norm or names == "v" else self._rotate(y, cos, sin)
            for name in names.split("+"):
                got[name] = self._member(y if name == "v" else turned, names, name, self.width)
        q, k, v = got["q"], got["k"], got["v"]
        if self.qk_norm:
            q, k = self._rotate(self.q_norm(q), cos, sin), self._rotate(self.k_norm(k), cos, sin)
        attend = self.int8 or (self._fused_attention if self.fused else self._plain_attention)
        x = x + self.o(attend(q, k, v, input_pos, mask).reshape(1, -1, self.rows["q"]))
        h = self.ffn_norm(x)
        for names, linear in self.gate_up.items():
            y = linear(h)
            got |= {name: self._member(y, names, name) for name in names.split("+")}
        return x + self.down(F.silu(got["gate"]) * got["up"])

    def _member(self, y: Tensor, names: str, name: str, unit: int = 1) -> Tensor:
        """One product's share of axis 2, which counts `unit` rows a step."""
        if names == name:
            return y
        members = names.split("+")
        first = sum(self.rows[before] for before in members[: members.index(name)])
        return y[:, :, first // unit : (first + self.rows[name]) // unit]

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [1, T, heads, width]
        return x * cos + (F.linear(x, self.swap) if self.fused else x @ self.swap) * sin

    def _fused_attention(self, q: Tensor, k: Tensor, v: Tensor, pos: Tensor, mask: Any) -> Tensor:
        start = pos.item()
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        causal, scale = mask is None, 1.0  # the head's tables are prescaled
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, mask, 0, causal, scale)

    def _plain_attention(self, q: Tensor, k: Tensor, v: Tensor, pos: Tensor, mask: Any) -> Tensor:
        length, context, groups = q.shape[1], self.keys.shape[1], k.shape[2]
        positions = torch.arange(length) + pos
        self.keys.index_copy_(1, positions, k)
        self.values.index_copy_(1, positions, v)
        # The runtime does not clear state, and a NaN left there would get through the mask.
        unwritten = (torch.arange(context) >= pos + length).view(context, 1, 1)
        keys, values = (c[0].masked_fill(unwritten, 0) for c in (self.keys, self.values))
        shared = q.shape[2] // groups
        keys, values = (c.repeat_interleave(shared, 1) for c in (keys, values))
        scores = (q[0].transpose(0, 1) * self.width**-0.5) @ keys.permute(1, 2, 0) + mask
        return (scores.softmax(-1) @ values.transpose(0, 1)).transpose(0, 1)[None]


class TailModule(nn.Module):
    def __init__(self, supply: Supply, part: Tail) -> None:
        super().__init__()
        self.norm = RMSNorm(supply, "norm", part.classifier.columns, part.norm_eps)
        self.classifier = _linear(supply, "classifier", part.classifier)
        self.last_only = part.last_only

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.norm(x[:, -1] if self.last_only else x))


def make_module(supply: Supply, part: Part) -> nn.Module:
    if isinstance(part, Head):
        return HeadModule(supply, part)
    return BlockModule(supply, part) if isinstance(part, Block) else TailModule(supply, part)


class Decoder(nn.Module):
    """All parts in one module, wired as the linker would wire them."""

    def __init__(self, uses: Sequence[Use], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.uses, self.parts = uses, nn.ModuleList(modules)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        values = {"tokens": tokens, "input_pos": input_pos}
        for use, module in zip(self.uses, self.parts, strict=True):
            result = module(*(values[name] for name in use.inputs))
            results = result if isinstance(result, tuple) else (result,)
            values.update(zip(use.outputs, results, strict=True))
        return values["logits"]
