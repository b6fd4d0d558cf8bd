"""Samples in an .npz file: an array for each input, whose axis 0 counts the samples."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.faults import damaged, reading, refuse

MAX_BYTES = 2 << 30  # once unpacked
_SAVE = "save an array for each input with numpy.savez(FILE, NAME=ARRAY), samples along axis 0"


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
