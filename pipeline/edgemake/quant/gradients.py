"""How much the model's predictions hang on each matrix's output, found one layer at a time.

The gradient at the logits is noise with the softmax's Fisher matrix as its covariance. Half the
mean square of (gradient . error) is then the KL divergence that a small error causes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgemake.graph.ops import Part
from edgemake.graph.patterns import groups
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter.operations import ALL
from edgemake.interpreter.reference import Frame, Values, inputs_of, run_part, still_needed, tail
from edgemake.quant.device import Layer, chunk_size, linear, narrow, table_pieces

_LOGITS = 1 << 26  # held at once


@dataclass(frozen=True)
class Trace:
    """A block's tensors, and each matrix's inputs and output gradients, a row a token."""

    part: Part
    layer: dict[str, Tensor]
    inputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def tail_gradient(spec: ModelSpec, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient at the last block's output, the classifier's inputs, and its G's diagonal."""
    graph = spec.parts[-1].graph
    interpreter = Layer.load(weights, spec.parts[-1], x.device).interpreter()
    classifier, (logits,) = groups(graph)[-1], graph.outputs
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        normed = Frame(graph, [x]).get(classifier.source, interpreter).flatten(0, 1)

    def finished(product: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, and their slope, where a scale or a soft cap follows the classifier."""
        if classifier.linears == (logits,):
            return product, 1.0
        with torch.enable_grad():
            frame, product = Frame(graph), product.clone().requires_grad_()
            frame.put(classifier.linears[0], product)
            result = frame.get(logits, interpreter)
            return result.detach(), torch.autograd.grad(result.sum(), product)[0]

    h, random = normed.detach(), np.random.default_rng(0)
    back, variance = torch.zeros_like(h), h.new_zeros(spec.vocab_size)
    step = max(1, _LOGITS // spec.vocab_size)
    for inputs, into in zip(h.split(step), back.split(step), strict=True):
        values = h.new_empty(len(inputs), spec.vocab_size)
        for rows, table in table_pieces(spec, weights, x.device):
            values[:, rows] = linear(inputs, narrow(table))
        for bias in graph.nodes[classifier.linears[0]].weights[1:]:
            values += interpreter.read(bias.name, ALL)
        for row in values:
            scores, slope = finished(row)
            p = scores.softmax(-1)
            signs = np.unpackbits(np.frombuffer(random.bytes(len(p) // 8 + 1), np.uint8))
            noise = p.sqrt() * (2.0 * torch.from_numpy(signs[: len(p)]).to(x.device) - 1)
            torch.sub(noise, p * noise.sum(), out=row).mul_(slope)
            variance += p * (1 - p) * slope**2
        for rows, table in table_pieces(spec, weights, x.device):
            into += linear(values[:, rows], narrow(table).T)
    return torch.autograd.grad(normed, x, back)[0], h, variance / len(h)


def pooled_gradient(spec: ModelSpec, weights: Weights, x: Tensor) -> Tensor:
    """For a model without logits of a next token: white noise at its output, so that an error
    costs half the square of what it moves the output by."""
    interpreter = Layer.load(weights, spec.parts[-1], x.device).interpreter()
    with torch.enable_grad():
        output = tail(spec, interpreter.read, x := x.detach().requires_grad_(), interpreter.product)
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(output, x, noise.to(x.device))[0]


def _trace(part: Part, layer: Layer, given: Values, back: Values) -> Trace:
    """Moves the gradients in `back` from the part's outputs to its inputs."""
    plain, sharing = layer.interpreter(), groups(part.graph)
    inputs: dict[str, list[Tensor]] = {group.names[0]: [] for group in sharing}
    products: dict[str, Tensor] = {}
    found: dict[str, list[Tensor]] = {}

    def product(name: str, h: Tensor, weight: Tensor) -> Tensor:
        if name in inputs:
            inputs[name].append(narrow(h.detach()))
        products[name] = plain.product(name, h, weight)
        return products[name]

    ends = [back.pop(name) for name in part.outputs]
    back |= {name: torch.zeros_like(given[name]) for name in part.inputs if name not in back}
    step = chunk_size(ends[0].shape[1], layer.device)
    for rows in (slice(first, first + step) for first in range(0, len(ends[0]), step)):
        with torch.enable_grad():
            starts = [given[name][rows].detach().requires_grad_() for name in part.inputs]
            results = part.graph.walk(replace(plain, product=product), starts)
            wanted = [*starts, *products.values()]
            gradients = torch.autograd.grad(results, wanted, [end[rows] for end in ends])
        for name, gradient in zip(part.inputs, gradients, strict=False):
            back[name][rows] += gradient
        for name, gradient in zip(products, gradients[len(starts) :], strict=True):
            found.setdefault(name, []).append(narrow(gradient).clone())
    shared = {name: torch.cat(pieces).flatten(0, 1) for name, pieces in inputs.items()}
    read = {name: shared[group.names[0]] for group in sharing for name in group.names}
    written = {name: torch.cat(pieces).flatten(0, 1) for name, pieces in found.items()}
    return Trace(part, layer.tensors, read, written)


def trace_layers(
    spec: ModelSpec,
    weights: Weights,
    tokens: Tensor,
    device: torch.device,
    last: Callable[[Tensor], Tensor],
    scratch: Path,
) -> Iterator[Trace]:
    """From the last block to the first. `last` turns the last block's output into its gradient.

    The blocks' inputs wait in files in `scratch`.
    """
    chunks = [
        inputs_of(spec, ids, device) for ids in tokens.split(chunk_size(tokens.shape[1], device))
    ]
    with TemporaryDirectory(dir=scratch) as folder:
        for done, part in enumerate(spec.parts[:-1], 1):
            given = {name: torch.cat([each[name] for each in chunks]).cpu() for name in part.inputs}
            save_file(given, Path(folder, str(done)))
            interpreter = Layer.load(weights, part, device).interpreter()
            for at, values in enumerate(chunks):
                outputs = run_part(replace(part, prefix=""), interpreter, values)
                chunks[at] = still_needed(values | outputs, spec.parts[done:])
        back = {"x": last(torch.cat([values["x"] for values in chunks]))}
        for done, part in reversed(list(enumerate(spec.blocks, 2))):
            given = {n: t.to(device) for n, t in load_file(Path(folder, str(done))).items()}
            yield _trace(part, Layer.load(weights, part, device), given, back)
