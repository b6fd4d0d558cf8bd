"""The decoder's maths in plain PyTorch, one layer at a time.

Artifacts are held to this. It shares no code with the modules that are compiled.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edgemake.graph.rope import rope_tables
from edgemake.graph.spec import Floats, ModelSpec, Weights

# (name, input, weight) -> output, without the bias.
Linear = Callable[[str, Tensor, Tensor], Tensor]
Layer = Mapping[str, Tensor]
_TABLE_CHUNK = 1 << 22  # elements of the classifier held at once


def plain_linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def round_activations(x: Tensor) -> Tensor:
    """What dynamic quantization does to each token: asymmetric int8 over a range that holds 0."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    zero = torch.round(-128 - low / scale)
    return (x / scale).round_().add_(zero).clamp_(-128, 127).sub_(zero).mul_(scale)


def int8_linear(quantized: Container[str]) -> Linear:
    """A `Linear` that rounds the activations of the layers named, by their canonical names."""
    return lambda name, x, w: F.linear(round_activations(x) if name in quantized else x, w)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def load_layer(weights: Weights, spec: ModelSpec, index: int) -> dict[str, Tensor]:
    """One block's tensors by their short names: q, q.bias, attn_norm, ..."""
    return dict(_LazyLayer(weights, spec, index))


class _LazyLayer(Mapping[str, Tensor]):
    """A `Layer` that keeps nothing, so one matrix is in memory at a time."""

    def __init__(self, weights: Weights, spec: ModelSpec, index: int) -> None:
        self._weights, self._prefix = weights, f"layers.{index}."
        self._names = [name for name in spec.shapes() if name.startswith(self._prefix)]

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(self._weights.read(self._prefix + name))

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)


def rope_rows(
    spec: ModelSpec, context_length: int, start: int, count: int
) -> tuple[Tensor, Tensor]:
    cos, sin = rope_tables(spec.rope, context_length)
    if start + count > context_length:
        raise ValueError(f"position {start + count - 1} is past a context of {context_length}")
    rows = slice(start, start + count)
    return torch.from_numpy(cos[rows]), torch.from_numpy(sin[rows])


def _rotate(x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:  # [B, heads, T, head_dim]
    cos, sin = rope
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def block(
    spec: ModelSpec,
    layer: Layer,
    x: Tensor,
    rope: tuple[Tensor, Tensor],
    *,
    window: int | None = None,
    linear: Linear = plain_linear,
    cache: list[Tensor] | None = None,
    attended: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """[B, T, dim] to the same. `linear` gets short names; `cache` starts empty and grows.
    `attended` changes q, k and v as they enter attention."""
    batch, length, _ = x.shape

    def project(name: str, h: Tensor) -> Tensor:
        y = linear(name, h, layer[name])
        return y + layer[f"{name}.bias"] if name in spec.biases else y

    h = rms_norm(x, layer["attn_norm"], spec.norm_eps)
    q, k, v = (project(n, h).view(batch, length, -1, spec.head_dim).transpose(1, 2) for n in "qkv")
    if spec.qk_norm:
        q = rms_norm(q, layer["q_norm"], spec.norm_eps)
        k = rms_norm(k, layer["k_norm"], spec.norm_eps)
    q, k = _rotate(q, rope), _rotate(k, rope)
    if attended:
        q, k, v = map(attended, (q, k, v))
    if cache is not None:
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        cache[:] = k, v
    seen = torch.arange(k.shape[2], device=x.device)
    age = seen[-length:, None] - seen
    mask = (age >= 0) & (age < (window or len(seen)))
    heads = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    x = x + project("o", heads.transpose(1, 2).flatten(2))
    h = rms_norm(x, layer["ffn_norm"], spec.norm_eps)
    return x + project("down", F.silu(project("gate", h)) * project("up", h))


def embed(weights: Weights, tokens: Tensor) -> Tensor:
    """Reads only the rows that `tokens` name."""
    ids, places = tokens.unique(return_inverse=True)
    rows = [torch.from_numpy(weights.read("embedding", slice(i, i + 1))) for i in ids.tolist()]
    return torch.cat(rows)[places]


def _in_layer(linear: Linear, index: int) -> Linear:
    return lambda name, x, weight: linear(f"layers.{index}.{name}", x, weight)


def hidden_states(
    spec: ModelSpec,
    weights: Weights,
    tokens: Tensor,
    context_length: int,
    *,
    linear: Linear = plain_linear,
    attended: Callable[[Tensor], Tensor] | None = None,
    together: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tensor:
    """[B, T] ids to the last block's output, before the final norm.

    `linear` gets full names, and at least `together` of the B rows at once.
    """
    x = embed(weights, tokens)
    rope = rope_rows(spec, context_length, 0, tokens.shape[1])
    batches = x.split(max(together, 1024 // x.shape[1]))
    load = _LazyLayer if len(batches) == 1 else load_layer
    for i in range(spec.n_layers):
        layer, hook = load(weights, spec, i), _in_layer(linear, i)
        for rows in batches:
            rows.copy_(
                block(
                    spec, layer, rows, rope, window=spec.window(i), linear=hook, attended=attended
                )
            )
        del layer
        progress(i + 1, spec.n_layers)
    return x


def logits(
    spec: ModelSpec, weights: Weights, hidden: Tensor, *, linear: Linear = plain_linear
) -> Tensor:
    """The final norm and the classifier, whose rows are read a few at a time."""
    h = rms_norm(hidden, torch.from_numpy(weights.read("norm")), spec.norm_eps)
    out = h.new_empty(*h.shape[:-1], spec.vocab_size)
    step = max(1, _TABLE_CHUNK // spec.dim)
    for first in range(0, spec.vocab_size, step):
        rows = slice(first, min(first + step, spec.vocab_size))
        out[..., rows] = linear("classifier", h, torch.from_numpy(weights.read("classifier", rows)))
    return out


class ReferenceRunner:
    """A `Runner` on these maths. Each call reads every weight again, so feed it whole windows."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, context_length: int, linear: Linear = plain_linear
    ) -> None:
        self.context_length = context_length
        self._spec, self._weights, self._linear = spec, weights, linear
        self._caches: list[list[Tensor]] = []

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        spec = self._spec
        if position == 0:
            self._caches = [[] for _ in range(spec.n_layers)]
        x = embed(self._weights, torch.tensor([list(tokens)]))
        rope = rope_rows(spec, self.context_length, position, len(tokens))
        for i, cache in enumerate(self._caches):
            layer, hook = _LazyLayer(self._weights, spec, i), _in_layer(self._linear, i)
            x = block(spec, layer, x, rope, window=spec.window(i), linear=hook, cache=cache)
        hidden = x[0] if every else x[0, -1:]
        result: Floats = logits(spec, self._weights, hidden, linear=self._linear).numpy()
        return result
