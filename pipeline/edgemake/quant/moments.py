"""Second moments of activations and gradients."""

import torch
from torch import Tensor

from edgemake.errors import InputError, Problem
from edgemake.quant.device import linear

# Shares of the diagonal that are added to it. Gradients come from fewer tokens, and are wilder.
INPUT_DAMPING, OUTPUT_DAMPING = 0.1, 0.3
_BAND = 192  # rows of the lower triangle that are computed at once
_TOKENS = 1024
_LOUDEST = 4  # times the median token's size


class Moments:
    """The mean of x x.T over all the tokens that are added, in float32."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower, self._tokens = torch.zeros(width, width, device=device), 0

    def add(self, x: Tensor) -> None:
        channels = x.flatten(0, -2).float().T.contiguous()
        step = max(_BAND, len(channels) // 8)
        for first in range(0, len(channels), step):
            last = first + step
            self._lower[first:last, :last] += linear(channels[first:last], channels[:last])
        self._tokens += channels.shape[1]

    def mean(self) -> Tensor:
        if not self._lower.diagonal().isfinite().all():
            message = "the model's activations overflow float32 in calibration"
            raise InputError(Problem(message, "check the checkpoint and its params"))
        return self._lower.tril().add_(self._lower.tril(-1).T).div_(self._tokens)


def moments_of(x: Tensor) -> Tensor:
    moments = Moments(x.shape[1], x.device)
    for rows in x.split(_TOKENS):
        moments.add(rows)
    return moments.mean()


def damped(moments: Tensor, share: float) -> Tensor:
    """Trust the correlations less. A channel that was never active gets a small variance."""
    diagonal = moments.diagonal()
    floor = 1e-3 * diagonal.median() + 1e-7 * diagonal.mean() + 1e-30
    result = moments.clone()
    result.diagonal().add_(share * diagonal + floor)
    return result


def evening(*streams: Tensor) -> Tensor:
    """A factor for each token, [windows, tokens, 1], under 1 where a stream is far above its usual.

    A norm follows, so an error counts against its token's size. A first token can be a thousand
    times the others, and a fit of its errors at full weight would ruin theirs.
    """
    size = torch.stack([each.norm(dim=-1, keepdim=True) for each in streams]).amax(0)
    return ((_LOUDEST * size.median() + 1e-30) / (size + 1e-30)).clamp(max=1)
