"""Samples in an .npz file: an array for each input, whose axis 0 counts the samples."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import refuse
from edgemake.formats.faults import damaged, reading

MAX_BYTES = 2 << 30  # once unpacked
_SAVE = "save an array for each input with numpy.savez(FILE, NAME=ARRAY), samples along axis 0"


@dataclass(frozen=True)
class TensorSpec:
    """An argument of forward. It is traced at `shape`, and takes `least` to `most`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    least: tuple[int, ...]
    most: tuple[int, ...]

    def __str__(self) -> str:
        ends = zip(self.least, self.most, strict=True)
        return f"{self.dtype} [{', '.join(f'{a}..{b}' if a < b else str(a) for a, b in ends)}]"

    def takes(self, shape: Sequence[int]) -> bool:
        ends = zip(self.least, shape, self.most, strict=False)
        return len(shape) == len(self.shape) and all(a <= n <= b for a, n, b in ends)


def read_arrays(path: Path, name: str | None = None) -> dict[str, NDArray[Any]]:
    """Finite numbers, with equally many samples in each array. Nothing is unpickled."""
    name = name or path.name
    with reading(), path.open("rb") as file:
        if file.read(2) != b"PK":
            raise refuse(f"{name} is not an .npz file", _SAVE)
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                if (size := sum(each.file_size for each in archive.zip.infolist())) > MAX_BYTES:
                    message = f"{name} unpacks to {size:,} bytes; the limit is {MAX_BYTES:,}"
                    raise refuse(message, "save fewer samples")
                arrays = dict(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
            if "pickle" in str(error):
                message = f"{name} holds Python objects, such as samples of unequal length"
                raise refuse(message, f"{_SAVE}; pad them to one length") from None
            raise damaged(name, str(error)) from None
    if not arrays:
        raise refuse(f"{name} holds no arrays", _SAVE)
    for key, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise refuse(f"{key} in {name} is not an array of real numbers", _SAVE)
        if not (array.ndim and array.size):
            raise refuse(f"{key} in {name} has no samples: its shape is {array.shape}", _SAVE)
        if not np.isfinite(array).all():
            raise refuse(f"{key} in {name} holds NaN or an infinite value", "remove those samples")
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{key} has {len(array)}" for key, array in arrays.items())
        raise refuse(f"the arrays of {name} differ in their number of samples: {counts}", _SAVE)
    return arrays


def _samples(array: NDArray[Any], spec: TensorSpec, where: str) -> NDArray[Any]:
    """A sample keeps its axis of one, unless the array has an axis more than the argument."""
    samples = array if array.ndim > len(spec.shape) else array[:, None]
    if not spec.takes(samples.shape[1:]):
        message = f"a sample of {where} is {list(samples.shape[1:])}, and the model takes {spec}"
        raise refuse(message, "save samples of that shape, along axis 0")
    with np.errstate(all="ignore"):
        cast = samples.astype(spec.dtype, order="C")
    if not (np.isfinite(cast).all() if cast.dtype.kind == "f" else (cast == samples).all()):
        raise refuse(f"{where} has values that do not fit {spec.dtype}", f"save it as {spec.dtype}")
    return cast


def calls_of(
    arrays: Mapping[str, NDArray[Any]], specs: Sequence[TensorSpec], name: str
) -> list[list[NDArray[Any]]]:
    """For each sample, the arguments of forward. Arrays saved without names go in their order."""
    names, numbered = [spec.name for spec in specs], [f"arr_{at}" for at in range(len(specs))]
    keys = next((each for each in (names, numbered) if arrays.keys() == set(each)), None)
    if keys is None:
        message = f"{name} holds {', '.join(arrays)}, and the model takes {', '.join(names)}"
        raise refuse(message, _SAVE)
    pairs = zip(keys, specs, strict=True)
    columns = [_samples(arrays[key], spec, f"{key} in {name}") for key, spec in pairs]
    return [[np.asarray(x) for x in call] for call in zip(*columns, strict=True)]


def at_bounds(call: Sequence[NDArray[Any]], specs: Sequence[TensorSpec]) -> list[list[Any]]:
    """The call cut to the least shapes and repeated to the largest, if any shape varies."""

    def resized(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        return array[
            np.ix_(*(np.arange(n) % has for n, has in zip(shape, array.shape, strict=True)))
        ]

    ends = [[spec.least for spec in specs], [spec.most for spec in specs]]
    return [[*map(resized, call, shapes)] for shapes in ends if ends[0] != ends[1]]
