"""What forward takes: as a .pt2 or a .pte declares it, as the samples show it, as a recipe says."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.arrays import TensorSpec
from edgemake.formats.faults import damaged
from edgemake.formats.pte.outline import Outline
from edgemake.linker.one_call import SCHEMA

Shapes = dict[str, tuple[int, ...]]  # of the weights, by name

# torch.export's numbers for the types that NumPy has too.
_PT2_TYPES = dict(
    enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)
)
_PT2_TYPES[12] = "bool"
_NUMPY_TYPES = set(_PT2_TYPES.values())
_LARGEST_GRAPH, _MOST_VALUES = 256 << 20, 1 << 28
_UNBOUNDED = 1 << 31
_RANGE = re.compile(r"(\d+)(?:\s*\.\.\s*(\d+))?")


def of_samples(arrays: Mapping[str, NDArray[Any]]) -> tuple[TensorSpec, ...]:
    """One sample a call. Floats of any width become float32."""

    def spec(name: str, array: NDArray[Any]) -> TensorSpec:
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        shape = (1, *array.shape[1:])
        return TensorSpec(name, dtype if dtype in _NUMPY_TYPES else "int64", shape, shape, shape)

    return tuple(map(spec, arrays, arrays.values()))


def of_pt2(name: str, path: Path) -> tuple[tuple[TensorSpec, ...], Shapes]:
    """From the graph's JSON alone, so no pickle is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            (entry,) = (e for e in archive.infolist() if e.filename.endswith("models/model.json"))
            if entry.file_size > _LARGEST_GRAPH:
                raise ValueError
            document = json.loads(archive.read(entry))
        module, ranges = document["graph_module"], document["range_constraints"]
        tensors, inputs, weights = module["graph"]["tensor_values"], [], {}

        def axis(size: Mapping[str, Any]) -> tuple[int, int, int]:
            if "as_int" in size:
                return (size["as_int"],) * 3
            symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size["as_expr"]["expr_str"])
            bounds = ranges[symbol[1]] if symbol else {}
            least = bounds.get("min_val") or 0  # PyTorch states 2 for a length that may be 1
            hint, most = size["as_expr"]["hint"]["as_int"], bounds.get("max_val") or _UNBOUNDED
            return hint, least if least > 2 else 1, most

        for each in module["signature"]["input_specs"]:
            if "parameter" in each:
                sizes = tensors[each["parameter"]["arg"]["name"]]["sizes"]
                weights[each["parameter"]["parameter_name"]] = tuple(axis(n)[0] for n in sizes)
            elif "user_input" in each:
                own = each["user_input"]["arg"].get("as_tensor", {}).get("name")
                if not own or tensors[own]["dtype"] not in _PT2_TYPES:
                    message = f"{name} takes an argument that is no tensor of a type that NumPy has"
                    raise refuse(message, "export it with tensors of float32 or integers alone")
                axes = [*map(axis, tensors[own]["sizes"])]
                shapes = (tuple(each[at] for each in axes) for at in range(3))
                inputs.append(TensorSpec(own, _PT2_TYPES[tensors[own]["dtype"]], *shapes))
    except (zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fix = "save it again with torch.export.save, in the PyTorch that edgemake has"
        raise refuse(f"{name} is not a program that torch.export.save wrote", fix) from None
    return tuple(inputs), weights


def of_pte(name: str, outline: Outline, names: Sequence[str]) -> tuple[TensorSpec, ...]:
    """A .pte has no names, and only the upper bounds of its shapes, unless it has a schema too."""
    if not (forward := outline.method("forward")) or not forward.inputs:
        methods = ", ".join(method.name for method in outline.methods)
        raise refuse(f"{name} has no forward that takes inputs", "export one", f"It has {methods}.")
    if any(value.dtype not in _NUMPY_TYPES for value in (*forward.inputs, *forward.outputs)):
        message = f"forward of {name} takes or returns what is no tensor of a type that NumPy has"
        raise refuse(message, "export it with tensors of float32 or integers alone")
    if len(names) != len(forward.inputs):
        names = [f"input_{at}" for at in range(len(forward.inputs))]
    specs = []
    for at, value in enumerate(forward.inputs):
        least, most = (1,) * len(value.shape), (_UNBOUNDED,) * len(value.shape)
        if not value.dynamic:
            least = most = value.shape
        elif schema := outline.metadata.get(SCHEMA):
            try:
                axes = json.loads(schema)["forward"]["inputs"][at]["shape"]
                least, most = (
                    tuple(int(n.get("value") or n["range"]["min"]) for n in axes),
                    value.shape,
                )
            except (ValueError, LookupError, TypeError, AttributeError):
                raise damaged(name, f"its {SCHEMA} does not give the ranges of forward") from None
        specs.append(TensorSpec(names[at], str(value.dtype), value.shape, least, most))
    return tuple(specs)


def bounded(
    declared: Sequence[TensorSpec], samples: Mapping[str, NDArray[Any]], problems: list[Problem]
) -> Iterator[TensorSpec]:
    """An axis whose range the source leaves open gets the one length that the samples have."""
    for at, spec in enumerate(declared):
        array = samples.get(spec.name, samples.get(f"arr_{at}"))
        seen = spec.shape if array is None else (1, *array.shape[1:])[-len(spec.shape) :]
        if _UNBOUNDED in spec.most:
            ends = zip(spec.least, seen, spec.most, strict=False)
            axes = [(n, n) if b == _UNBOUNDED else (a, b) for a, n, b in ends]
            spec = _within(spec, axes) if len(axes) == len(spec.shape) else spec
            message = f"the source does not say how {spec.name} may vary, so it is taken as {spec}"
            fix = f"give its ranges in export.shapes.{spec.name}"
            problems.append(Problem(message, fix, key="source.uri", severity="note"))
        yield spec


def _within(spec: TensorSpec, axes: Sequence[tuple[int, int]]) -> TensorSpec:
    """A length that varies is traced at 2 or more, since PyTorch takes a 1 for a constant."""
    shape = tuple(min(max(n, a, 2), b) for n, (a, b) in zip(spec.shape, axes, strict=True))
    return replace(spec, shape=shape, least=(*(a for a, _ in axes),), most=(*(b for _, b in axes),))


def with_shapes(specs: Sequence[TensorSpec], stated: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    """`stated` is the recipe's `export.shapes`."""
    found = {spec.name: spec for spec in specs}
    for name, value in stated.items():
        key = f"export.shapes.{name}"
        if name not in found:
            fix = f"use one of {', '.join(found)}"
            raise InputError(Problem(f"{key} names no input of the model", fix, key=key))
        parsed = (
            [_RANGE.fullmatch(str(n).strip()) for n in value] if isinstance(value, list) else []
        )
        axes = [(int(each[1]), int(each[2] or each[1])) for each in parsed if each]
        size, spec = 1, found[name]
        for least, most in axes:
            size *= most if 0 < least <= most else 0
        if not (len(parsed) == len(axes) == len(spec.shape) and 0 < size <= _MOST_VALUES):
            fix = f"list a length or LEAST..MOST for each axis of {list(spec.shape)}"
            detail = f"An input may have 1 to {_MOST_VALUES:,} values."
            if len(parsed) != len(spec.shape):
                detail = f"{name} has {len(spec.shape)} axes, and the first is the batch of 1."
            raise InputError(Problem(f"{key} is {value}", fix, detail, key))
        found[name] = _within(spec, axes)
    return tuple(found.values())
