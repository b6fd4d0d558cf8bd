"""A block and a tail, written in the patterns that the Vulkan delegate fuses into its shaders."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgemake.backends.traced.modules import FloatLinear, Supply
from edgemake.backends.traced.parts import Block, Matrix, Tail
from edgemake.graph.spec import LINEARS


class GroupedLinear(nn.Module):
    """Float activations times 4-bit weights."""

    def __init__(self, supply: Supply, name: str, matrix: Matrix) -> None:
        super().__init__()
        values = supply.quantized(name, matrix)
        self.weight = nn.Buffer(torch.from_numpy(values.q))
        self.scale = nn.Buffer(torch.from_numpy(values.scale))
        self.zero = nn.Buffer(torch.zeros_like(self.scale, dtype=torch.int8))
        self.bias = nn.Buffer(supply.floats(f"{name}.bias", matrix.rows)) if matrix.bias else None
        self.group = [1, matrix.columns // values.scale.shape[1]]

    def forward(self, x: Tensor) -> Tensor:
        dequantize = torch.ops.torchao.dequantize_affine
        weight = dequantize(self.weight, self.group, self.scale, self.zero, torch.int8, -8, 7)
        return F.linear(x, weight, self.bias)


def _linear(supply: Supply, name: str, matrix: Matrix) -> nn.Module:
    return (GroupedLinear if matrix.form else FloatLinear)(supply, name, matrix)


class Norm(nn.Module):
    def __init__(self, supply: Supply, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Buffer(supply.floats(name, width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.weight


class BlockModule(nn.Module):
    def __init__(self, supply: Supply, part: Block) -> None:
        super().__init__()
        matrices = dict(zip(LINEARS, part.linears, strict=True))
        self.linears = nn.ModuleDict({n: _linear(supply, n, m) for n, m in matrices.items()})
        dim, self.width, self.turned = matrices["q"].columns, part.head_dim, part.rope_dim
        self.attn_norm = Norm(supply, "attn_norm", dim, part.norm_eps)
        self.ffn_norm = Norm(supply, "ffn_norm", dim, part.norm_eps)
        self.q_norm, self.k_norm = (
            Norm(supply, name, self.width, part.norm_eps) if part.qk_norm else nn.Identity()
            for name in ("q_norm", "k_norm")
        )
        cache = (1, part.context, matrices["k"].rows // self.width, self.width)
        self.keys, self.values = nn.Buffer(torch.zeros(cache)), nn.Buffer(torch.zeros(cache))

    def forward(self, x: Tensor, input_pos: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        linears, h, start = self.linears, self.attn_norm(x), input_pos[0].item()
        q, k, v = (linears[name](h).unflatten(-1, (-1, self.width)) for name in "qkv")
        q, k = self._rotate(self.q_norm(q), cos, sin), self._rotate(self.k_norm(k), cos, sin)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        y = torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)
        x = x + linears["o"](y.flatten(2))
        h = self.ffn_norm(x)
        return x + linears["down"](F.silu(linears["gate"](h)) * linears["up"](h))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [1, T, heads, width]
        half = self.turned // 2
        swapped = [-x[..., half : self.turned], x[..., :half]]
        if self.turned < self.width:  # the tables leave these channels as they are
            swapped.append(x[..., self.turned :])
        return x * cos + torch.cat(swapped, -1) * sin


class TailModule(nn.Module):
    def __init__(self, supply: Supply, part: Tail) -> None:
        super().__init__()
        self.norm = Norm(supply, "norm", part.classifier.columns, part.norm_eps)
        self.classifier = _linear(supply, "classifier", part.classifier)
        self.last_only = part.last_only

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.norm(x[:, -1] if self.last_only else x))
