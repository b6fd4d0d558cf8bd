"""GPTQ and AWQ matrices as lazy tensors, which give either their weights or their integers."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from edgemake.checkpoint.packing import Packing
from edgemake.errors import InputError, refuse
from edgemake.formats.quantized import Quantized
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor
from edgemake.formats.views import PairsToHalves, Picked, Rows
from edgemake.graph.spec import Floats

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # where each of eight rows lies


@runtime_checkable
class HasIntegers(Protocol):
    def quantized(self, start: int, stop: int) -> Quantized: ...


def stored_integers(tensor: Tensor, start: int, stop: int) -> Quantized | None:
    """Those rows as the checkpoint quantized them; None if it holds them as floats."""
    if isinstance(tensor, Rows):
        return stored_integers(tensor.whole, tensor.first + start, tensor.first + stop)
    if isinstance(tensor, PairsToHalves):
        return _gathered(tensor.stored, [tensor.sources(start, stop)])
    if isinstance(tensor, Picked):
        return _gathered(tensor.whole, tensor.sources(start, stop))
    return tensor.quantized(start, stop) if isinstance(tensor, HasIntegers) else None


def _gathered(tensor: Tensor, sources: Iterable[tuple[int, int, Any]]) -> Quantized | None:
    parts = []
    for first, last, order in sources:
        if (held := stored_integers(tensor, first, last)) is None:
            return None
        parts.append([each[order] for each in (held.q, held.scale, held.zero) if each is not None])
    q, scale, *zero = map(np.concatenate, zip(*parts, strict=True))
    return Quantized(q, scale, zero[0] if zero else None, held.group if held else None)


@dataclass(frozen=True, eq=False)
class Packed:
    """The file holds the transpose: GPTQ packs inputs into a word, and AWQ outputs."""

    packing: Packing
    shape: tuple[int, ...]  # [out, in]
    qweight: Stored
    qzeros: Stored
    scales: Stored
    g_idx: Stored | None

    def read(self, start: int, stop: int) -> Floats:
        if start == stop:
            return np.empty((0, self.shape[1]), np.float32)
        return self.quantized(start, stop).dequantize()

    def quantized(self, start: int, stop: int) -> Quantized:
        """8-bit integers come as uint8, the only type that holds them."""
        words, zero, scale, group = _load(self)
        if self.packing.method == "AWQ":
            first = start // 8
            rows = _split(words[:, first : -(-stop // 8)], self.packing).T
            q = np.ascontiguousarray(rows[start - 8 * first : stop - 8 * first])
        else:
            q = _split(np.ascontiguousarray(words[:, start:stop].T), self.packing)
        integers: NDArray[Any] = q if self.packing.bits == 8 else q.view(np.int8)
        return Quantized(integers, scale[start:stop], zero[start:stop], group)


def _split(words: NDArray[np.uint32], packing: Packing) -> NDArray[np.uint8]:
    """The integers of each word, along the last axis."""
    bits = packing.bits
    places = _AWQ_NIBBLES if packing.method == "AWQ" else np.arange(32 // bits, dtype=np.uint32)
    values = (words[..., None] >> places * np.uint32(bits)).astype(np.uint8)
    return values.reshape(len(words), -1) & np.uint8(2**bits - 1)


# A run of rows is a run of the file's columns, so the few matrices being read are held whole.
@functools.lru_cache(maxsize=2)
def _load(
    tensor: Packed,
) -> tuple[NDArray[np.uint32], NDArray[np.uint8], Floats, NDArray[np.int32]]:
    packing, columns, groups = tensor.packing, tensor.shape[1], tensor.scales.shape[0]
    mask, words = 2**packing.bits - 1, tensor.qzeros.raw().view(np.uint32)
    if packing.zeros == "word less ones":
        words = words + np.uint32(0xFFFFFFFF // mask)
    zero = _split(words, packing)
    if packing.zeros == "less one":
        zero = (zero + np.uint8(1)) & np.uint8(mask)  # a zero point of 0 wraps around
    group = np.arange(columns) // (packing.group_size or columns)
    if tensor.g_idx is not None:
        group = tensor.g_idx.raw()
        if not 0 <= group.min() <= group.max() < groups:
            raise _fault(tensor.g_idx, f"names groups outside 0 to {groups - 1}")
    scale = tensor.scales.read(0, groups)
    return tensor.qweight.raw().view(np.uint32), zero.T, scale.T, group.astype(np.int32)


def _fault(tensor: Stored, fault: str, detail: str | None = None) -> InputError:
    fix = "check that the quantization settings are this checkpoint's, or download it again"
    return refuse(f"{tensor.name} in {tensor.file} {fault}", fix, detail)


def _packed(prefix: str, parts: Mapping[str, Stored], packing: Packing) -> Packed:
    qweight, per_word = parts["qweight"], 32 // packing.bits
    needed = _PARTS if packing.activation_order else _PARTS[:3]
    if missing := [f"{prefix}.{part}" for part in needed if part not in parts]:
        raise _fault(qweight, f"comes without {' or '.join(missing)}")
    if len(qweight.shape) != 2:
        raise _fault(qweight, f"has the shape {list(qweight.shape)}, which is no matrix's")
    a, b = qweight.shape
    rows, columns = (b * per_word, a) if packing.method == "AWQ" else (b, a * per_word)
    groups = -(-columns // (packing.group_size or columns))
    expected = {
        "qweight": (qweight.shape, ("I32",)),
        "scales": ((groups, rows), FLOAT_DTYPES),
        "qzeros": ((groups, rows / per_word), ("I32",)),
        "g_idx": ((columns,), ("I32", "I64")),
    }
    for part, tensor in parts.items():
        shape, dtypes = expected[part]
        if tensor.shape != shape or tensor.dtype not in dtypes:
            wanted = f"{dtypes[0] if part != 'scales' else 'float'} {[int(n) for n in shape]}"
            detail = f"The settings say {packing}, which needs {wanted}."
            raise _fault(tensor, f"is {tensor.dtype} {list(tensor.shape)}", detail)
    return Packed(
        packing, (rows, columns), qweight, parts["qzeros"], parts["scales"], parts.get("g_idx")
    )


def unpack(tensors: Mapping[str, Tensor], packing: Packing | None) -> dict[str, Tensor]:
    """Replace each X.qweight, with its qzeros, scales and g_idx, by a lazy X.weight."""
    result = dict(tensors)
    prefixes = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    if packing is None or packing.method not in ("GPTQ", "AWQ"):
        if prefixes:
            raise refuse(
                f"{prefixes[0]}.qweight is quantized, but no file says how",
                "put the checkpoint's quantize_config.json beside it, or add its "
                "quantization_config to config.json",
            )
        return result
    if not prefixes:
        raise refuse(
            f"the settings say {packing}, but no tensor of the checkpoint is quantized",
            "remove quantize_config.json, and quantization_config from config.json",
        )
    for prefix in prefixes:
        names = {part: f"{prefix}.{part}" for part in _PARTS}
        parts = {
            part: t for part, name in names.items() if isinstance(t := result.get(name), Stored)
        }
        if "qweight" in parts and f"{prefix}.weight" not in result:
            result[f"{prefix}.weight"] = _packed(prefix, parts, packing)
            for part in parts:
                del result[names[part]]
    for name in _placeholder_biases(result, prefixes):
        del result[name]
    return result


def _placeholder_biases(tensors: Mapping[str, Tensor], prefixes: list[str]) -> list[str]:
    """AutoGPTQ gives every linear a bias, which is zero in all layers where the model has none."""
    names = [f"{prefix}.bias" for prefix in prefixes]
    if not all(name in tensors and len(tensors[name].shape) == 1 for name in names):
        return []
    kinds = {name: re.sub(r"\.\d+\.", ".", name) for name in names}
    real = {kinds[name] for name in names if tensors[name].read(0, tensors[name].shape[0]).any()}
    return [name for name in names if kinds[name] not in real]
