"""Finds the state dict in what `torch.save` wrote, without torch and without running it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.faults import damaged, some
from edgemake.formats.pickle_data import Call, External, Name
from edgemake.formats.stored import DTYPES, Contents, Stored, are_counts
from edgemake.formats.torch_archive import Archive, describe_storage, read_legacy, read_zip

NESTS = ("model", "state_dict", "model_state_dict", "module")
_MAX_NESTING = 4
_SAVE = "save the weights with torch.save(model.state_dict(), FILE) or model.save_pretrained(DIR)"
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_NEWER_DTYPES = {
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.uint16": "U16",
    "torch.uint32": "U32",
    "torch.uint64": "U64",
}
# What llama2.c's model fixes, and its model_args leave out.
_LLAMA2C = {"norm_eps": 1e-5, "rope_theta": 10000.0}


def read_torch(name: str, path: Path, *, zipped: bool) -> Contents:
    archive = (read_zip if zipped else read_legacy)(name, path)
    state, beside = _state_dict(name, archive.value)
    calls = dict(
        part for key in state if _is_tensor(state[key]) for part in _parts(key, state[key])
    )
    if meta := [key for key, call in calls.items() if "meta_tensor" in call.name]:
        raise refuse(
            f"{name} has no values for {len(meta)} of its tensors, which are meta tensors",
            'load the model without device_map="auto" or offloading, and save it again',
            f"They were on the meta device when it was saved: {some(meta)}.",
        )
    tensors = {key: stored_tensor(key, call, name, path, archive) for key, call in calls.items()}
    beside |= {key: value for key, value in state.items() if not _is_tensor(value)}
    params = _model_args(beside.pop("model_args")) if "model_args" in beside else {}
    notes = []
    if unused := [key for key in beside if isinstance(key, str)]:
        message = f"{name} also holds {some(unused, 8)}, which a build does not use"
        notes.append(Problem(message, severity="note"))
    return Contents(tensors, params, tuple(notes))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.name.startswith("torch.") and "._rebuild" in value.name


def _items(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else value.items if isinstance(value, Call) else {}


def _state_dict(name: str, value: Any) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The innermost dict of tensors, and what lay beside it."""
    beside: dict[Any, Any] = {}
    for _ in range(_MAX_NESTING):
        if isinstance(value, Call) and "_modules" in _items(value.state):
            raise refuse(
                f"{name} holds a whole pickled model, a {value.name}, not a state dict",
                _SAVE,
                "Loading it would run code from the file, which edgemake never does.",
            )
        items = _items(value)
        nests = [key for key in NESTS if isinstance(items.get(key), dict | Call)]
        if not (nests := [key for key in nests if not _is_tensor(items[key])]):
            break
        nest = max(nests, key=lambda key: any(map(_is_tensor, _items(items[key]).values())))
        beside |= {key: item for key, item in items.items() if key != nest}
        value = items[nest]
    items = {key: item for key, item in _items(value).items() if isinstance(key, str)}
    if not any(map(_is_tensor, items.values())):
        raise refuse(
            f"{name} is a torch.save of {_describe(value)}, not of a model's weights",
            _SAVE,
            f"A state dict is looked for at the top, and under {', '.join(NESTS)}.",
        )
    return items, beside


def _describe(value: Any) -> str:
    if isinstance(value, str):
        return f"a string ({value[:60]!r}{'…' * (len(value) > 60)})"
    if isinstance(value, dict):
        keys = [key for key in value if isinstance(key, str)]
        return f"a dict without tensors (its keys: {some(keys, 8) or 'none'})"
    if isinstance(value, Call):
        return "a single tensor" if _is_tensor(value) else f"a {value.name} object"
    return "None" if value is None else f"a Python {type(value).__name__}"


def _model_args(value: Any) -> Mapping[str, Any]:
    items = _items(value) or _items(getattr(value, "state", None))
    plain = (bool, int, float, str, type(None))
    stated = {k: v for k, v in items.items() if isinstance(k, str) and isinstance(v, plain)}
    return _LLAMA2C | stated if "dropout" in stated and "multiple_of" in stated else stated


def _parts(key: str, call: Call) -> list[tuple[str, Call]]:
    """A torchao tensor is flattened, under the names that torchao gives it in safetensors."""
    module, _, parameter = key.rpartition(".")
    held = _torchao_attributes(call)
    for wrapped in ("original_weight_tensor", "tensor_impl"):  # in the torchao that torchtune needs
        held = _torchao_attributes(held[wrapped]) if held.keys() == {wrapped} else held
    return [
        (f"{module}._{parameter}_{'qdata' if part == 'int_data' else part}", _unwrapped(tensor))
        for part, tensor in held.items()
    ] or [(key, _unwrapped(call))]


def _torchao_attributes(call: Call) -> dict[str, Call]:
    match call.arguments:
        case (_, Name(kind), _, dict(state)) if kind.startswith("torchao."):
            return {k: v for k, v in state.items() if isinstance(k, str) and _is_tensor(v)}
    return {}


def _unwrapped(call: Call) -> Call:
    """The tensor inside a Parameter, or inside a tensor with attributes."""
    for _ in range(_MAX_NESTING):
        match call.name.rpartition(".")[2], call.arguments:
            case (function, (Call() as inner, *_)) if function in _PARAMETERS:
                call = inner
            case ("_rebuild_device_tensor_from_cpu_tensor", (Call() as inner, *_)):
                call = inner
            case ("_rebuild_from_type_v2", (Name(function), _, tuple(arguments), *_)):
                call = Call(function, arguments)
    return call


def stored_tensor(key: str, call: Call, name: str, path: Path, archive: Archive) -> Stored:
    function = call.name.rpartition(".")[2]
    if function not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        raise _not_plain(key, name, function.removeprefix("_rebuild_"))
    match call.arguments:
        case (External() as external, first, shape, strides, *more) if (
            are_counts([first]) and are_counts(shape) and are_counts(strides)
        ) and len(shape) == len(strides):
            storage, dtype = describe_storage(name, external)
        case _:
            raise damaged(name, f"{key} has no valid shape and storage")
    if function == "_rebuild_tensor_v3":
        kind = more[2].text if len(more) > 2 and isinstance(more[2], Name) else "no known type"
        if kind not in _NEWER_DTYPES:
            raise _not_plain(key, name, kind)
        dtype = _NEWER_DTYPES[kind]
    if storage not in archive.places:
        raise damaged(name, f"the values of {key} are missing")
    offset, length = archive.places[storage]
    width, count = np.dtype(DTYPES[dtype]).itemsize, math.prod(shape)
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if count else 0
    if (first + max(span, count)) * width > length:
        raise damaged(name, f"{key} is {list(shape)}, and its storage has only {length:,} bytes")
    row_major = all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
    steps = None if row_major else tuple(strides)
    return Stored(key, name, path, offset + first * width, dtype, tuple(shape), steps)


def _not_plain(key: str, name: str, kind: str) -> InputError:
    return refuse(
        f"{key} in {name} is a quantized, sparse or distributed tensor ({kind})",
        "save a full state dict of plain fp32, fp16 or bf16 tensors",
    )
