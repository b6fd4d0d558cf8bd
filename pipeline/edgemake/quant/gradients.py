"""How much the model's predictions hang on each matrix's output, found one layer at a time.

The gradient at the logits is noise with the softmax's Fisher matrix as its covariance. Half the
mean square of (gradient . error) is then the KL divergence that a small error causes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from edgemake.graph.spec import LINEARS, ModelSpec, Weights
from edgemake.interpreter.reference import rms_norm
from edgemake.quant.device import linear, load, narrow, table_pieces
from edgemake.quant.sublayers import Block, chunk_size, projector

_LOGITS = 1 << 26  # held at once


@dataclass(frozen=True)
class Trace:
    """A layer's tensors, and each matrix's inputs and output gradients, a row a token."""

    index: int
    layer: dict[str, Tensor]
    inputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def tail_gradient(spec: ModelSpec, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient at the last block's output, the classifier's inputs, and its G's diagonal."""
    norm = torch.from_numpy(weights.read("norm")).to(x.device)
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        normed = rms_norm(x, norm, spec.norm_eps).flatten(0, 1)
    h, random = normed.detach(), np.random.default_rng(0)
    back, variance = torch.zeros_like(h), h.new_zeros(spec.vocab_size)
    step = max(1, _LOGITS // spec.vocab_size)
    for inputs, into in zip(h.split(step), back.split(step), strict=True):
        values = h.new_empty(len(inputs), spec.vocab_size)
        for rows, table in table_pieces(spec, weights, x.device):
            values[:, rows] = linear(inputs, narrow(table))
        for row in values:
            p = row.softmax(-1)
            signs = np.unpackbits(np.frombuffer(random.bytes(len(p) // 8 + 1), np.uint8))
            noise = p.sqrt() * (2.0 * torch.from_numpy(signs[: len(p)]).to(x.device) - 1)
            torch.sub(noise, p * noise.sum(), out=row)
            variance += p * (1 - p)
        for rows, table in table_pieces(spec, weights, x.device):
            into += linear(values[:, rows], narrow(table).T)
    return torch.autograd.grad(normed, x, back)[0], h, variance / len(h)


def _trace(
    block: Block, index: int, layer: dict[str, Tensor], x: Tensor, gradient: Tensor
) -> Trace:
    """Moves `gradient` from the block's output to its input."""
    plain, step = projector(layer, LINEARS), chunk_size(x)
    inputs: dict[str, list[Tensor]] = {name: [] for name in ("q", "o", "gate", "down")}
    outputs: dict[str, Tensor] = {}
    found: list[list[Tensor]] = []

    def project(name: str, h: Tensor) -> Tensor:
        if name in inputs:
            inputs[name].append(narrow(h.detach()))
        outputs[name] = plain(name, h)
        return outputs[name]

    for rows, back in zip(x.split(step), gradient.split(step), strict=True):
        with torch.enable_grad():
            start = rows.detach().requires_grad_()
            end = block(project, layer.__getitem__, start)
            first, *rest = torch.autograd.grad(end, [start, *(outputs[n] for n in LINEARS)], back)
        found.append([narrow(each).clone() for each in rest])
        back.copy_(first)
    joined = {name: torch.cat(parts).flatten(0, 1) for name, parts in inputs.items()}
    joined |= {"k": joined["q"], "v": joined["q"], "up": joined["gate"]}
    gradients = [torch.cat(parts).flatten(0, 1) for parts in zip(*found, strict=True)]
    return Trace(index, layer, joined, dict(zip(LINEARS, gradients, strict=True)))


def trace_layers(
    spec: ModelSpec,
    weights: Weights,
    x: Tensor,
    tail: Callable[[Tensor], Tensor],
    scratch: Path,
) -> Iterator[Trace]:
    """From the last layer to the first. `tail` turns the last block's output into its gradient.

    The layers' inputs wait in a file in `scratch`. `x` is the embedded text, and is overwritten.
    """
    blocks = Block.all_of(spec, x.shape[1], x.device)
    with TemporaryFile(dir=scratch) as spilled:
        for index, block in enumerate(blocks):
            spilled.write(x.cpu().numpy().data)
            layer = load(weights, spec, index, x.device)
            project = projector(layer, LINEARS)
            for rows in x.split(chunk_size(x)):
                rows.copy_(block(project, layer.__getitem__, rows))
        gradient, kept = tail(x), np.empty(x.shape, np.float32)
        for index in reversed(range(spec.n_layers)):
            spilled.seek(index * kept.nbytes)
            spilled.readinto(kept.data)
            layer = load(weights, spec, index, x.device)
            yield _trace(blocks[index], index, layer, torch.from_numpy(kept).to(x.device), gradient)
