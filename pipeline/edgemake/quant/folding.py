"""Changes of a block's weights that leave its function alone and make them round better.

Each is undone in a neighbouring tensor, so the graph stays the stock one. The residual stream is
not rotated: that would part a tied classifier from its embedding, and store the table twice.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgemake.graph.layout import Format
from edgemake.graph.patterns import Group

_STEPS = 16
_FARTHEST = math.log(16)  # a channel that the text left idle may be busy in another
_TOKENS = 2048  # that stand for the activations' ranges


@dataclass(frozen=True)
class Fold:
    """What becomes of the channels that each group reads, by its first matrix's name.

    A scale multiplies the matrices' columns, and divides what feeds them. A basis is
    [kv heads, head_dim, head_dim]: a head's values become basis @ values.
    """

    groups: Sequence[Group]
    scales: Mapping[str, Tensor]
    bases: Mapping[str, Tensor]

    def apply(self, layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
        new = dict(layer)
        for group in self.groups:
            if (scale := self.scales.get(group.names[0])) is not None:
                new |= {name: (new[name].t() / scale).t().contiguous() for name in group.scaled}
                new |= {name: new[name] * scale for name in group.names}
            if (basis := self.bases.get(group.names[0])) is not None:
                new |= {n: _by_head(new[n].t(), basis.mT).t().contiguous() for n in group.values}
                new |= {name: _by_head(new[name], _inverse(basis)) for name in group.names}
        return new

    def inputs(self, name: str, x: Tensor) -> Tensor:
        """What the folded matrix reads where the original read `x`."""
        first = next(group.names[0] for group in self.groups if name in group.names)
        x = x / self.scales.get(first, 1.0)
        return _by_head(x, self.bases[first].mT) if first in self.bases else x

    def gradients(self, name: str, gradient: Tensor) -> Tensor:
        """Likewise for the gradient at its output."""
        for group in self.groups:
            if name in group.scaled:
                gradient = gradient * self.scales[group.names[0]]
            if name in group.values:
                gradient = _by_head(gradient, _inverse(self.bases[group.names[0]]))
        return gradient


def _inverse(matrices: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.inv(matrices.double()).float()
    return inverse


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each head of the last axis by its KV head's matrix."""
    groups, width, _ = matrices.shape
    heads = x.reshape(-1, groups, x.shape[-1] // (groups * width), width)
    return torch.einsum("tghi,gij->tghj", heads, matrices).reshape(x.shape)


def value_basis(groups: int, v: Tensor, o: Tensor, importance: Tensor) -> Tensor:
    """Balance the weights that write each head's values against those that read them. Then rotate.

    The rotation is random, and spreads any large weight or value over the whole head.
    """

    width = len(v) // groups

    def moments(x: Tensor) -> Tensor:
        heads = x.view(len(x), groups, -1, width).transpose(0, 1).flatten(1, 2)
        found = (heads.mT @ heads).double()
        mean = found.diagonal(0, 1, 2).mean(1)[:, None, None]
        return found / (mean + 1e-30) + 0.02 * torch.eye(width, device=x.device)

    def power(matrices: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrices)
        result: Tensor = vectors * values[:, None] ** exponent @ vectors.mT
        return result

    read, written = moments(o * importance.sqrt()[:, None]), moments(v.T.contiguous())
    half = power(written, -0.5)
    root = power(written, 0.5)
    balanced = power(half @ power(root @ read @ root, 0.5) @ half, 0.5)
    noise = torch.randn(balanced.shape, generator=torch.Generator().manual_seed(0))
    basis: Tensor = torch.linalg.qr(noise.double().to(o.device)).Q @ balanced
    return basis.float()


@dataclass(frozen=True)
class Reader:
    """A quantized matrix, with the mean square gradient at each of its outputs."""

    weights: Tensor
    importance: Tensor
    form: Format


class _Peaks:
    """The weighted sum over rows of each group's largest square, as an 8-norm, which is smooth."""

    def __init__(self, values: Tensor, weights: Tensor, group: int) -> None:
        largest = values.abs().amax(1, keepdim=True).clamp(min=1e-20)
        powers = (values / largest).clamp_(-1, 1).square_().clamp_(min=1e-5).square_().square_()
        self._powers = powers.view(len(values), -1, group).transpose(0, 1).contiguous()
        self._weights = weights * largest[:, 0].square()

    def pull(self, log_scale: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """For the loss sum(peaks of values * scale) * sum(costs / scale**2) within each group:
        how fast it rises with each log scale through the peaks, and falls through the costs."""
        groups = len(self._powers)
        powered = (8 * log_scale).exp().view(groups, 1, -1)
        norms = torch.bmm(powered, self._powers.mT)  # [groups, 1, rows]
        peaks = norms.sqrt().sqrt() * self._weights
        left = (costs * (-2 * log_scale).exp()).view(groups, 1, -1)
        rises = torch.bmm(peaks / norms, self._powers) * powered * left.sum(2, keepdim=True)
        return rises.flatten(), (peaks.sum(2, keepdim=True) * left).flatten()


def column_scales(readers: Sequence[Reader], x: Tensor, costs: Tensor, rounded: bool) -> Tensor:
    """The scales with the least expected loss, for matrices that share the input `x`.

    A larger scale gives its column a finer grid and its group a coarser one. `costs` are those of
    a unit of squared error in each column. If `rounded`, the runtime's int8 activations count too.
    """
    log_scale = torch.zeros_like(costs)
    if not readers:
        return log_scale.exp()
    peaks = [
        _Peaks(r.weights, r.importance / r.form.limits[1] ** 2, r.form.group_size or len(costs))
        for r in readers
    ]
    sample = x[:: max(1, len(x) // _TOKENS)]
    ranges = _Peaks(sample, x.new_full([len(sample)], 2 / 127**2 / len(sample)), len(costs))
    reach = torch.stack([r.importance @ r.weights.square() for r in readers]).sum(0)
    for _ in range(_STEPS):
        pulls = [each.pull(log_scale, costs) for each in peaks]
        if rounded:
            pulls.append(ranges.pull(-log_scale, reach)[::-1])
        rises, falls = (torch.stack(side).sum(0) + 1e-30 for side in zip(*pulls, strict=True))
        log_scale = (log_scale + (falls.log() - rises.log()) / 10).clamp(-_FARTHEST, _FARTHEST)
    return log_scale.exp()
