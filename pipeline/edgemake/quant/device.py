"""Where calibration computes: the device, weights brought to it, and its fastest matrix product."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from edgemake.graph.spec import ModelSpec, Weights
from edgemake.interpreter.reference import load_layer

_TABLE_CHUNK = 1 << 22  # elements of a table held at once


def best_device() -> torch.device:
    """A CUDA or ROCm GPU if torch sees one. An empty CUDA_VISIBLE_DEVICES hides them."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load(weights: Weights, spec: ModelSpec, index: int, device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in load_layer(weights, spec, index).items()}


def table_rows(spec: ModelSpec) -> list[slice]:
    step = max(1, _TABLE_CHUNK // spec.dim)
    return [slice(first, first + step) for first in range(0, spec.vocab_size, step)]


def table_pieces(
    spec: ModelSpec, weights: Weights, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """The classifier, a few rows at a time."""
    for rows in table_rows(spec):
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
    x = x.to(weight.dtype)
    plain = x.dtype == torch.float32 and x.is_cpu and not x.requires_grad
    if plain and torch.cpu.get_capabilities().get("avx512_f"):
        # MKL, which F.linear calls for float32, leaves AVX-512 unused on AMD's CPUs.
        x, weight = x.contiguous(), weight.contiguous()
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return result
    return F.linear(x, weight).float()
