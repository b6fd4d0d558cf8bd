"""Where calibration computes: the device, weights brought to it, and its fastest matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from edgemake.graph.ops import Part
from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter.operations import Interpreter, plain_linear, table_rows

_CHUNK = 512  # tokens at a time, whose activations stay in a CPU's cache


def best_device() -> torch.device:
    """A CUDA or ROCm GPU if torch sees one. An empty CUDA_VISIBLE_DEVICES hides them."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chunk_size(length: int, device: torch.device) -> int:
    """How many windows of `length` tokens to work on at once."""
    return max(1, _CHUNK * (1 if device.type == "cpu" else 8) // length)


@dataclass
class Layer:
    """A part's tensors on the device, by their short names. Tables stay in `weights`."""

    tensors: dict[str, Tensor]
    weights: Weights
    device: torch.device

    @classmethod
    def load(cls, weights: Weights, part: Part, device: torch.device) -> "Layer":
        held = (w.name for w in part.graph.weights if w.role != "table" and w.name != "classifier")
        tensors = {n: torch.from_numpy(weights.read(part.prefix + n)).to(device) for n in held}
        return cls(tensors, weights, device)

    def interpreter(self) -> Interpreter:
        """On the tensors as they are now, with the fastest product."""
        narrowed = cache(lambda name: narrow(self.tensors[name]))

        def read(name: str, rows: slice) -> Tensor:
            if name in self.tensors:
                return self.tensors[name][rows]
            return torch.from_numpy(self.weights.read(name, rows)).to(self.device)

        return Interpreter(read, product=lambda name, x, _: linear(x, narrowed(name)))


def table_pieces(
    spec: ModelSpec, weights: Weights, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """The classifier, a few rows at a time."""
    for rows in table_rows(spec.vocab_size, spec.dim):
        yield rows, torch.from_numpy(weights.read("classifier", rows)).to(device)


@cache
def _fast_type(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def narrow(values: Tensor) -> Tensor:
    """bfloat16 where the hardware multiplies it. Its error is a 30th of a 4-bit weight's."""
    return values.to(_fast_type(values.device))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, multiplied in the weight's type and returned as float32."""
    return plain_linear("", x.to(weight.dtype), weight).float()
