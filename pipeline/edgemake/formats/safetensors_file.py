"""The header of a safetensors file: a length, then JSON that places each tensor."""

import json
import math
from pathlib import Path

import numpy as np

from edgemake.errors import refuse
from edgemake.formats.faults import damaged, truncated
from edgemake.formats.stored import DTYPES, Contents, Stored, are_counts

MAX_HEADER_BYTES = 16 << 20  # a 70B model in one file has under 0.1 MB


def read_safetensors(name: str, path: Path) -> Contents:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise refuse(
                f"{name} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}",
                "download or save it again",
            )
        if 8 + length > size:
            raise truncated(name, size, 8 + length)
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError) as error:
            raise damaged(name, "its safetensors header is not JSON") from error
    header.pop("__metadata__", None)
    tensors, spans = {}, []
    for key, entry in header.items():
        if not isinstance(entry, dict):
            raise damaged(name, f"its header does not describe {key}")
        dtype, shape, span = entry.get("dtype"), entry.get("shape", 0), entry.get("data_offsets", 0)
        if not isinstance(dtype, str) or dtype not in DTYPES:
            raise refuse(
                f"{key} in {name} has the type {dtype}, which edgemake does not read",
                "use a checkpoint in fp32, fp16 or bf16",
            )
        if not (are_counts(shape) and are_counts(span) and len(span) == 2):
            raise damaged(name, f"its header gives {key} no valid shape and place")
        if span[1] - span[0] != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
            raise damaged(name, f"{key} has {span[1] - span[0]} bytes, not {dtype} {shape}")
        tensors[key] = Stored(key, name, path, 8 + length + span[0], dtype, tuple(shape))
        spans.append((*span, key))
    end = 0
    for start, stop, key in sorted(spans):
        if start != end:
            raise damaged(name, f"{key} does not start where the tensor before it ends")
        end = stop
    if 8 + length + end > size:
        raise truncated(name, size, 8 + length + end)
    if 8 + length + end < size:
        raise damaged(name, f"{size - 8 - length - end:,} bytes follow its last tensor")
    return Contents(tensors)
