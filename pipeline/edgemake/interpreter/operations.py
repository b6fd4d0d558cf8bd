"""What each operation of the graph computes. Values are [texts, tokens, *node.shape]."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgemake.graph import mel
from edgemake.graph.ops import PADDED, Node
from edgemake.graph.rope import Rope, rope_tables

Read = Callable[[str, slice], Tensor]  # rows of a tensor, by its canonical name
Linear = Callable[[str, Tensor, Tensor], Tensor]  # name, input, weight -> output without the bias

ALL = slice(0, None)
_PIECE = 1 << 22  # elements of the classifier held at once
_DELTA_CHUNK = 64
_MANY_ROWS = 16  # for which oneDNN's packing of the weights pays
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {  # the operations of their inputs alone
    **{name: getattr(torch, name) for name in ("add", "abs", "log", "square", "sigmoid", "tanh")},
    "subtract": torch.sub,
    "multiply": torch.mul,
    "mean": partial(torch.mean, dim=-1, keepdim=True),
    "matmul": torch.matmul,
    "concat": lambda x, y: torch.cat([x, y], -1),
    "masked_softmax": lambda x, seen: x.masked_fill(~seen, -torch.inf).softmax(-1),
    "softmax": partial(torch.softmax, dim=-1),
    "relu": F.relu,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "exact_gelu": F.gelu,
    "softplus": F.softplus,
    "as_float32": Tensor.float,
}


def plain_linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
    is_plain = x.dtype == weight.dtype == torch.float32 and x.is_cpu and not x.requires_grad
    many = x.numel() >= _MANY_ROWS * x.shape[-1]
    if is_plain and many and torch.cpu.get_capabilities().get("avx512_f"):
        # MKL, which F.linear calls for float32, leaves AVX-512 unused on AMD's CPUs.
        x, weight = x.contiguous(), weight.contiguous()
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return result
    return F.linear(x, weight)


def table_rows(rows: int, columns: int) -> list[slice]:
    step = max(1, _PIECE // columns)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


@lru_cache(maxsize=8)
def _tables(rope: Rope, width: int, start: int, count: int, factor: float) -> list[np.ndarray]:
    return list(rope_tables(rope, width, np.arange(start, start + count), factor))


@dataclass
class Memory:
    """The states of one part, in running order. A cache has room for `capacity` tokens."""

    capacity: int
    states: list[Tensor] = field(default_factory=list)


@dataclass
class Interpreter:
    """For one call of one part, on tokens from `start` on. Without `memory` a call is a whole text.

    `attended` changes q, k and v as they enter attention.
    """

    read: Read
    prefix: str = ""
    product: Linear = plain_linear
    attended: Callable[[Tensor], Tensor] = lambda x: x
    start: int = 0
    memory: Memory | None = None
    _states: int = 0

    def __call__(self, node: Node, *arguments: Tensor) -> Tensor:
        if function := _FUNCTIONS.get(node.op):
            return function(*arguments)
        result: Tensor = getattr(self, node.op)(node, *arguments)
        return result

    def weight(self, node: Node, index: int = 0, rows: builtins.slice = ALL) -> Tensor:
        return self.read(self.prefix + node.weights[index].name, rows)

    def _state(self, like: Tensor, *shape: int, clear: bool) -> Tensor:
        """The part's next state, to be changed in place."""
        if self.memory is None:
            return like.new_zeros(shape)
        if self._states == len(self.memory.states):
            self.memory.states.append(like.new_empty(shape))
        state, self._states = self.memory.states[self._states], self._states + 1
        return state.zero_() if clear and not self.start else state

    def lookup(self, node: Node, tokens: Tensor) -> Tensor:
        """Reads only the rows that `tokens` name."""
        ids, places = tokens.unique(return_inverse=True)
        rows = torch.cat([self.weight(node, rows=slice(i, i + 1)) for i in ids.tolist()])
        return rows.float()[places.to(rows.device)]

    def linear(self, node: Node, x: Tensor) -> Tensor:
        matrix = node.weights[0]
        if matrix.name == "classifier":
            y = x.new_empty(*x.shape[:-1], matrix.shape[0])
            for rows in table_rows(*matrix.shape):
                y[..., rows] = self.product(matrix.name, x, self.weight(node, rows=rows))
        else:
            y = self.product(self.prefix + matrix.name, x, self.weight(node))
        return y + self.weight(node, 1) if node.weights[1:] else y

    def norm(self, node: Node, x: Tensor) -> Tensor:
        normed = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + node.value)
        return normed * self.weight(node) if node.weights else normed

    def layer_norm(self, node: Node, x: Tensor) -> Tensor:
        bias = self.weight(node, 1) if node.weights[1:] else None
        return F.layer_norm(x, node.shape[-1:], self.weight(node), bias, node.value)

    def add_positions(self, node: Node, x: Tensor) -> Tensor:
        """Adds each token's row of a table."""
        return x + self.weight(node, rows=slice(self.start, self.start + x.shape[1]))

    def tables(self, node: Node, x: Tensor) -> list[Tensor]:
        """cos and sin, each [tokens, 1, width]."""
        found = _tables(node.rope, node.shape[1], self.start, x.shape[1], node.value)
        return [torch.from_numpy(table)[:, None].to(x.device) for table in found]

    def rope(self, node: Node, x: Tensor) -> Tensor:
        assert node.rope
        (cos, sin), half = self.tables(node, x), node.rope.dim // 2
        swapped = [-x[..., half : 2 * half], x[..., :half]]
        if 2 * half < node.shape[1]:  # the tables leave these channels as they are
            swapped.append(x[..., 2 * half :])
        return x * cos + torch.cat(swapped, -1) * sin

    def cache(self, node: Node, x: Tensor) -> Tensor:
        if self.memory is None:
            return self.attended(x)
        (heads, width), end = node.shape, self.start + x.shape[1]
        rows = self._state(x, len(x), heads, self.memory.capacity, width, clear=False)
        rows[:, :, self.start : end] = self.attended(x).transpose(1, 2)
        return rows[:, :, :end].transpose(1, 2)

    def attention(self, node: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        count, first = q.shape[1], 0
        if node.window:
            first = max(0, k.shape[1] - count + 1 - node.window)
        q, k, v = (x.transpose(1, 2) for x in (self.attended(q), k[:, first:], v[:, first:]))
        seen = torch.arange(k.shape[2], device=q.device)
        age = seen[-count:, None] - seen
        mask = (age >= 0) & (age < (node.window or len(seen)))
        if count > 1 and not node.cap:
            causal = count == len(seen) <= (node.window or count)
            y = F.scaled_dot_product_attention(
                q, k, v, None if causal else mask, 0, causal, scale=node.value, enable_gqa=True
            )
            return y.transpose(1, 2)
        # The heads that share a key head are rows of one product.
        scores = q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT * node.value
        if node.cap:
            scores = torch.tanh(scores / node.cap) * node.cap
        scores = scores.masked_fill(~mask.repeat(q.shape[1] // k.shape[1], 1), -torch.inf)
        y = (scores.softmax(-1) @ v).view(q.shape)
        return y.transpose(1, 2)

    def padding(self, node: Node, mask: Tensor) -> Tensor:
        """0 for a real token, whose mask is 1."""
        return (1.0 - mask[..., None]) * PADDED

    def full_attention(self, node: Node, q: Tensor, k: Tensor, v: Tensor, pad: Tensor) -> Tensor:
        """Token i sees each token j that is not padding, if |i - j| is less than the window.

        Row R + j - i of a table of 2R + 1 is added to each head's score, or else the nearest row.
        """
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        places, bias = torch.arange(q.shape[2], device=q.device), pad.mT[:, None]
        ahead = places - places[:, None]
        if node.window:
            bias = bias + (ahead.abs() >= node.window) * PADDED
        if node.weights:
            reach = node.weights[0].shape[0] // 2
            bias = bias + self.weight(node)[ahead.clamp(-reach, reach) + reach].permute(2, 0, 1)
        y = F.scaled_dot_product_attention(q, k, v, bias, scale=node.value, enable_gqa=True)
        return y.transpose(1, 2)

    # Pooling leaves one token. Padding follows the real ones.

    def mean_of_tokens(self, node: Node, x: Tensor, mask: Tensor) -> Tensor:
        return (mask / mask.sum(1, keepdim=True))[:, None] @ x

    def max_of_tokens(self, node: Node, x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(mask[..., None] == 0, -torch.inf).amax(1, keepdim=True)

    def first_token(self, node: Node, x: Tensor, mask: Tensor) -> Tensor:
        return x[:, :1]

    def last_token(self, node: Node, x: Tensor, mask: Tensor) -> Tensor:
        return x.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)

    # A clip or a picture has a fixed number of rows.

    def log_mel(self, node: Node, samples: Tensor) -> Tensor:
        """A row for each mel bin. Silence fills the frames that the samples leave."""
        (rate, size, hop, bins), (frames,) = node.sizes, node.shape
        padded = F.pad(samples, (0, frames * hop - len(samples)))
        window = torch.from_numpy(mel.hann(size))
        power = torch.stft(padded, size, hop, window=window, return_complex=True).abs().square()
        mels = torch.from_numpy(mel.mel_filters(rate, size, bins)) @ power[:, :frames]
        if node.value and (count := len(samples) / (hop * mel.BLOCK)) >= mel.LEAST_BLOCKS:
            bands = torch.from_numpy(mel.bands(bins)) @ mels
            blocks = bands.unflatten(1, (-1, mel.BLOCK)).sum(2)
            mels = mels * (blocks.amax(1) * count > blocks.sum(1) * node.value).any()
        decades = mels.clamp(min=mel.QUIETEST).log10()
        return decades.clamp(min=decades.max() - mel.DECADES)[None] / 4 + 1

    def rearrange(self, node: Node, x: Tensor) -> Tensor:
        return x.reshape(node.sizes).permute(node.order).reshape(1, -1, *node.shape)

    def neighbours(self, node: Node, x: Tensor) -> Tensor:
        """Every `stride`th row between those around it, with zeros past the ends."""
        taps, stride = node.sizes
        return F.pad(x, (0, 0, taps // 2, taps // 2)).unfold(1, taps, stride).mT.flatten(2)

    def heads_as_rows(self, node: Node, x: Tensor) -> Tensor:
        """A row for each head, which holds that head of all the rows."""
        return x.transpose(1, 2).contiguous()

    def attend_to_all(self, node: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`k` and `v` are `heads_as_rows`."""
        y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, scale=node.value)
        return y.transpose(1, 2)

    def keep(self, node: Node, x: Tensor) -> Tensor:
        """A part that ends so runs only at position 0. Later calls get the same outputs."""
        return x

    def position_bias(self, node: Node, x: Tensor) -> Tensor:
        """Adds each token's row of a table, whose last row serves all later tokens too."""
        table, positions = self.weight(node), torch.arange(self.start, self.start + x.shape[1])
        return x + table[positions.clamp(max=len(table) - 1)]

    def conv(self, node: Node, x: Tensor) -> Tensor:
        kernel, count = self.weight(node).float()[:, 0], x.shape[1]
        tail = self._state(x, len(x), kernel.shape[1] - 1, len(kernel), clear=True)
        padded = torch.cat([tail, x], 1)
        tail.copy_(padded[:, count:].detach())
        y = padded[:, :count] * kernel[:, 0]
        for tap in range(1, kernel.shape[1]):
            y = y + padded[:, tap : tap + count] * kernel[:, tap]
        return y + self.weight(node, 1) if node.weights[1:] else y

    def delta_rule(
        self, node: Node, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor
    ) -> Tensor:
        """For each token and head: S *= decay; S += k (rate * (v - k S)); the result is q S.

        A chunk's updates depend on each other through a triangular system, which is solved at once.
        """
        heads, width = node.shape
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
        kept = self._state(v, len(v), heads, k.shape[3], width, clear=True)
        state, results = kept.clone(), []
        inputs = (q, k, v, log_decay[..., None], rate[..., None])
        chunks = (x.transpose(1, 2).split(_DELTA_CHUNK, 2) for x in inputs)
        for q, k, v, decay, beta in zip(*chunks, strict=True):
            total = decay.cumsum(2)  # [texts, heads, tokens, 1]
            between, since = (total - total.mT).tril().exp().tril(), total.exp()
            earlier, missing = beta * (k @ k.mT) * between, beta * (v - since * (k @ state))
            updates = torch.linalg.solve_triangular(
                earlier, missing, upper=False, unitriangular=True
            )
            results.append(since * (q @ state) + ((q @ k.mT) * between) @ updates)
            state = since[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ updates
        kept.copy_(state.detach())
        return torch.cat(results, 2).transpose(1, 2)

    def reshape(self, node: Node, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, *node.shape)

    def slice(self, node: Node, x: Tensor) -> Tensor:
        return x.narrow(node.axis - len(node.shape), node.start, node.shape[node.axis])

    def transpose(self, node: Node, x: Tensor) -> Tensor:
        return x.permute(0, 1, *(2 + axis for axis in node.order))

    def scale(self, node: Node, x: Tensor) -> Tensor:
        return x * node.value

    def gain(self, node: Node, x: Tensor) -> Tensor:
        return x * self.weight(node)

    def bias(self, node: Node, x: Tensor) -> Tensor:
        return x + self.weight(node)

    def shift(self, node: Node, x: Tensor) -> Tensor:
        return x + node.value

    def soft_cap(self, node: Node, x: Tensor) -> Tensor:
        return torch.tanh(x / node.value) * node.value
