"""Calls that PyTorch has answered, as the reference stage hands them to verify."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.spec import Floats

ARRAYS, _CALLS = "arrays.npz", "calls.json"


@dataclass(frozen=True)
class Answered:
    """`rounded` is the output with int8 activations, where the scheme has those."""

    method: str
    inputs: Sequence[NDArray[Any]]
    exact: Floats
    rounded: Floats


def write_script(out: Path, calls: Sequence[Answered]) -> None:
    """An array that many calls take is stored once."""
    arrays: dict[int, tuple[str, Any]] = {}

    def name(array: NDArray[Any]) -> str:
        return arrays.setdefault(id(array), (str(len(arrays)), array))[0]

    rows = [[c.method, [*map(name, c.inputs)], name(c.exact), name(c.rounded)] for c in calls]
    np.savez(out / ARRAYS, **dict(arrays.values()))
    (out / _CALLS).write_text(json.dumps(rows))


def named_calls(files: Mapping[str, Path]) -> list[Any]:
    """Each has a method, and the names in ARRAYS of its inputs and of its two outputs."""
    return list(json.loads(files[_CALLS].read_bytes()))


def read_script(files: Mapping[str, Path]) -> list[Answered]:
    with np.load(files[ARRAYS]) as stored:
        arrays = dict(stored)
    return [
        Answered(method, [arrays[name] for name in inputs], arrays[exact], arrays[rounded])
        for method, inputs, exact, rounded in named_calls(files)
    ]
