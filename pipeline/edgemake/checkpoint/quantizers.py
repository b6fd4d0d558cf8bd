"""Finds the matrices that torchao, compressed-tensors and MLX quantized, by their parts' names.

Each matrix may have a format of its own, so that is read from its tensors wherever they show it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from edgemake.checkpoint.packing import Packing
from edgemake.checkpoint.row_scaled import RowIntegers, RowScaled
from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.discover import Files
from edgemake.formats.faults import some
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor
from edgemake.formats.views import Rows

Parts = dict[str, Stored]  # a module's tensors; a reader takes out those that it uses
Config = Mapping[str, Any]

_SAMPLE = 64  # rows that show a matrix's format; the others are held to it when they are read
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "k_scale", "v_scale")


def gather(stored: Mapping[str, Tensor], files: Files, notes: list[Problem]) -> dict[str, Tensor]:
    """Replace the parts of each quantized matrix by a lazy X.weight."""
    modules: dict[str, Parts] = {}
    for name, tensor in stored.items():
        if isinstance(tensor, Stored):
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = tensor
    result, config = dict(stored), None
    for module, parts in modules.items():
        if reader := _reader(parts):
            config, left = _config(files) if config is None else config, dict(parts)
            matrix = reader(module, left, config)
            for part in parts.keys() - left.keys():
                del result[f"{module}.{part}"]
            result[f"{module}.weight"] = matrix
    ranges = [name for name in result if name.rpartition(".")[2] in _OF_ACTIVATIONS]
    if ranges and config is not None:
        message = f"dropped the activations' scales, as the target finds its own: {some(ranges, 1)}"
        notes.append(Problem(message, severity="note"))
        return {name: tensor for name, tensor in result.items() if name not in ranges}
    return result


def packing_of(tensors: Mapping[str, Tensor]) -> Packing | None:
    """The commonest format among a model's gathered matrices, with each one's own."""
    tied = {"classifier": tensors["embedding"]} if "embedding" in tensors else {}
    wholes = {
        name: t.whole if isinstance(t, Rows) else t for name, t in {**tied, **tensors}.items()
    }
    matrices = {name: t.packing for name, t in wholes.items() if isinstance(t, RowScaled)}
    if not matrices:
        return None
    return replace(Counter(matrices.values()).most_common(1)[0][0], matrices=matrices)


def _config(files: Files) -> Config:
    names = [name for name in ("params/config.json", "config.json") if name in files]
    return read_json(names[0], files[names[0]]) if names else {}


def _reader(parts: Parts) -> Callable[[str, Parts, Config], RowScaled] | None:
    weight = parts["weight"].dtype if "weight" in parts else None
    if any(part.startswith("_weight_") for part in parts):
        return _torchao
    if weight == "I8" and any(names <= parts.keys() for names in map(set, _SWAPPED)):
        return _torchao_module
    if "weight_scale" in parts and ("weight_packed" in parts or weight in ("I8", "F8_E4M3")):
        return _compressed_tensors
    return _mlx if weight == "U32" and "scales" in parts else None


def _unreadable(module: str, what: str, instead: str | None = None) -> InputError:
    fix = "build from the float checkpoint that it was made from"
    message = f"{module} is quantized as {what}, which edgemake does not read"
    return refuse(message, f"{fix}, or {instead}" if instead else fix)


def _torchao(module: str, parts: Parts, config: Config) -> RowScaled:
    """A tensor subclass, flattened."""
    own = {part[8:]: parts.pop(part) for part in list(parts) if part.startswith("_weight_")}
    if own.keys() - {"zero_point"} != {"qdata", "scale"} or own["qdata"].dtype != "I8":
        held = ", ".join(f"{part} in {tensor.dtype}" for part, tensor in sorted(own.items()))
        instead = "convert it with Int8DynamicActivationIntxWeightConfig or IntxWeightOnlyConfig"
        raise _unreadable(module, f"a torchao tensor of {held}", instead)
    return _integers("torchao", module, own["qdata"], own["scale"], own.get("zero_point"))


_SWAPPED = (("scales", "zeros"), ("scale", "zero_point"))


def _torchao_module(module: str, parts: Parts, config: Config) -> RowScaled:
    """The linear and the embedding that torchao's QAT quantizers swap in."""
    names = next(names for names in _SWAPPED if set(names) <= parts.keys())
    scale, zero = map(parts.pop, names)
    return _integers("torchao", module, parts.pop("weight"), scale, zero)


def _compressed_tensors(module: str, parts: Parts, config: Config) -> RowScaled:
    method, settings = "compressed-tensors", config.get("quantization_config")
    if isinstance(settings, dict) and settings.get("transform_config"):
        raise _unreadable(module, f"{method} with a transform_config")
    scale, zero = parts.pop("weight_scale"), parts.pop("weight_zero_point", None)
    group = parts.pop("weight_g_idx", None)
    if "weight_packed" not in parts:
        values = parts.pop("weight")
        if values.dtype == "I8":
            return _integers(method, module, values, scale, zero, group)
        packing = _packing(method, module, values.shape, scale, 8)
        return RowScaled(replace(packing, values="fp8"), values.shape, values, scale)
    words, size = parts.pop("weight_packed"), parts.pop("weight_shape", None)
    if words.dtype != "I32" or not size or (size.shape, size.dtype[0]) != ((2,), "I"):
        raise _unreadable(module, f"{method} that is not integers, such as NVFP4")
    shape = tuple(map(int, size.raw()))
    bits = words.shape[-1] * 32 // max(shape[1], 1) if words.shape else 0
    if not 1 <= bits <= 8 or words.shape != (shape[0], math.ceil(shape[1] * bits / 32)):
        raise _misfit(module, words, shape)
    return _integers(method, module, words, scale, zero, group, shape, bits)


def _mlx(module: str, parts: Parts, config: Config) -> RowScaled:
    settings = config.get("quantization")
    if isinstance(settings, dict) and isinstance(settings.get(module), dict):
        settings = settings[module]
    if not isinstance(settings, dict) or settings.get("bits") not in range(1, 9):
        message = f"{module} is quantized by MLX, but config.json does not give its bits"
        raise refuse(message, "use the config.json that mlx_lm.convert wrote")
    if "biases" not in parts:
        raise _unreadable(module, f"MLX's {settings.get('mode', 'floats')}")
    words, scale, bias = (parts.pop(part) for part in ("weight", "scales", "biases"))
    if len(scale.shape) != 2 or (bias.shape, bias.dtype) != (scale.shape, scale.dtype):
        raise _misfit(module, bias, scale.shape)
    bits = int(settings["bits"])
    shape = (scale.shape[0], math.prod(words.shape[1:]) * 32 // bits)
    if words.shape != (shape[0], shape[1] * bits / 32):
        raise _misfit(module, words, shape)
    packing = _packing("MLX", module, shape, scale, bits)
    return RowScaled(replace(packing, values="offset"), shape, words, scale, bias)


def _integers(
    method: str,
    module: str,
    values: Stored,
    scale: Stored,
    zero: Stored | None,
    group: Stored | None = None,
    shape: tuple[int, ...] | None = None,
    bits: int | None = None,
) -> RowIntegers:
    shape = shape or values.shape
    packing = _packing(method, module, shape, scale, bits or 8)
    rows = min(_SAMPLE, shape[0])
    if not bits and -8 <= (sample := values.raw(0, rows)).min() <= sample.max() < 8:
        packing = replace(packing, bits=4)
    if zero:
        packed = zero.dtype == values.dtype == "I32"
        words = (math.ceil(shape[0] * packing.bits / 32), *scale.shape[1:])
        if zero.shape != (words if packed else scale.shape) or (packed and len(words) != 2):
            raise _misfit(module, zero, shape)
    if group and group.shape != shape[1:]:
        raise _misfit(module, group, shape)
    matrix = RowIntegers(packing, shape, values, scale, zero=zero, group=group)
    zeros = matrix.quantized(0, rows).zero if zero else None
    symmetric = zeros is None or bool((zeros == 1 << packing.bits - 1).all())
    negative = bool((matrix.per_row(scale, 0, rows) < 0).any())
    packing = replace(packing, symmetric=symmetric, activation_order=bool(group))
    return replace(matrix, packing=replace(packing, negative_scales=negative))


def _packing(method: str, module: str, shape: tuple[int, ...], scale: Stored, bits: int) -> Packing:
    rows, groups, *more = (*scale.shape, *[1] * (2 - len(scale.shape)))
    tiles = len(shape) == 2 and min(*shape, rows, groups) > 0 and not more
    if not tiles or shape[0] % rows or shape[1] % groups or scale.dtype not in FLOAT_DTYPES:
        raise _misfit(module, scale, shape)
    size = shape[1] // groups if groups > 1 else None
    return Packing(method, bits, size, True, False, scale_dtype=scale.dtype)


def _misfit(module: str, part: Stored, shape: tuple[int, ...]) -> InputError:
    return refuse(
        f"{part.name} in {part.file} is {part.dtype} {list(part.shape)}, which does not fit "
        f"{module} of {list(shape)}",
        "download it again, or build from the float checkpoint that it was made from",
    )
