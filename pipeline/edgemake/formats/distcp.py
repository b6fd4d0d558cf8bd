"""A folder that torch.distributed.checkpoint wrote, read without torch and without running it.

`.metadata` is a pickle that places every chunk of every tensor. A chunk is a `torch.save` of its
own, somewhere in one rank's `.distcp` file.
"""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.discover import Files
from edgemake.formats.faults import damaged, some, truncated
from edgemake.formats.json_file import read_bytes
from edgemake.formats.pickle_data import Call
from edgemake.formats.stored import FLOAT_DTYPES, Contents, Stored, Tensor, are_counts
from edgemake.formats.torch_archive import read_zip, unpickle
from edgemake.formats.torch_file import NESTS, stored_tensor
from edgemake.graph.spec import Floats

INDEX = ".metadata"
Chunks = Mapping[tuple[int, ...], Stored]  # by their offset in the whole tensor


@dataclass(frozen=True, eq=False)
class Tiled:
    shape: tuple[int, ...]
    chunks: Chunks

    def read(self, start: int, stop: int) -> Floats:
        out = np.empty((stop - start, *self.shape[1:]), np.float32)
        for (top, *others), chunk in self.chunks.items():
            first, last = max(start, top), min(stop, top + chunk.shape[0])
            if first < last:
                across = (slice(at, at + n) for at, n in zip(others, chunk.shape[1:], strict=True))
                out[first - start : last - start, *across] = chunk.read(first - top, last - top)
        return out


def is_distcp(names: list[str]) -> bool:
    return any(name == INDEX or name.endswith(".distcp") for name in names)


def read_distcp(files: Files) -> Contents:
    if INDEX not in files:
        fix = f"copy the hidden file {INDEX} too; a save that was cut short has none"
        raise refuse(f"the .distcp files have no {INDEX} beside them", fix)
    data = read_bytes(INDEX, files[INDEX])
    index = unpickle(INDEX, io.BytesIO(data), len(data)).value
    try:
        return _contents(index.state, files)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(INDEX, "it does not describe a distributed checkpoint") from error


def _counts(value: Any) -> tuple[int, ...]:
    counts = value.arguments[0] if isinstance(value, Call) else value  # a torch.Size
    if not are_counts(counts):
        raise ValueError
    return tuple(counts)


def _contents(index: Mapping[str, Any], files: Files) -> Contents:
    entries = index["state_dict_metadata"]
    paths = {key: (index.get("planner_data") or {}).get(key, (key,)) for key in entries}
    nests: dict[str, dict[str, tuple[int, ...]]] = {}
    for key, entry in entries.items():
        *nest, _ = paths[key]
        if entry.name.endswith(".TensorStorageMetadata") and (not nest or nest[-1] in NESTS):
            nests.setdefault(".".join(nest), {})[key] = _counts(entry.state["size"])
    shapes = max(nests.values(), key=len, default={})
    if not shapes:
        fix = 'save the weights at the top of its state dict, or under "model"'
        raise refuse("the distributed checkpoint holds no model", fix)
    chunks: dict[str, dict[tuple[int, ...], Stored]] = {key: {} for key in shapes}
    for place, where in index["storage_data"].items():
        if (key := place.state["fqn"]) in shapes:
            chunks[key][_counts(place.state["offset"])] = _chunk(key, where.state, files)
    tensors = {str(paths[key][-1]): _whole(key, shapes[key], chunks[key]) for key in shapes}
    others = sorted({str(paths[key][0]) for key in entries.keys() - shapes.keys()})
    message = f"the distributed checkpoint also holds {some(others, 8)}, which a build does not use"
    return Contents(tensors, notes=(Problem(message, severity="note"),) if others else ())


def _chunk(key: str, where: Mapping[str, Any], files: Files) -> Stored:
    name, (offset, length) = where["relative_path"], _counts((where["offset"], where["length"]))
    if name not in files:
        raise refuse(f"{name} is missing", "gather every rank's .distcp files in one folder")
    if where.get("transform_descriptors"):
        raise _consolidate(f"{name} is compressed or encrypted")
    if (size := files[name].stat().st_size) < offset + length:
        raise truncated(name, size, offset + length)
    archive = read_zip(name, files[name], (offset, length))
    return stored_tensor(key, archive.value, name, files[name], archive)


def _whole(key: str, shape: tuple[int, ...], chunks: Chunks) -> Tensor:
    """The chunks must be a grid that covers the tensor once."""
    filled = {at: chunk for at, chunk in chunks.items() if 0 not in chunk.shape}
    cuts = [sorted({(at[i], c.shape[i]) for at, c in filled.items()}) for i in range(len(shape))]
    gapless = all(
        [at for at, _ in cut] + [size] == [0] + [at + n for at, n in cut]
        for cut, size in zip(cuts, shape, strict=True)
    )
    ranks = {len(chunk.shape) for chunk in filled.values()} | {len(at) for at in filled}
    if not gapless or len(filled) != math.prod(map(len, cuts)) or ranks != {len(shape)}:
        raise _consolidate(f"the chunks of {key} do not cover it")
    if len(filled) == 1:
        return next(iter(filled.values()))
    if any(chunk.dtype not in FLOAT_DTYPES for chunk in filled.values()):
        raise _consolidate(f"{key} is sharded, and is not fp32, fp16 or bf16")
    return Tiled(shape, filled)


def _consolidate(message: str) -> InputError:
    tool = "python -m torch.distributed.checkpoint.format_utils dcp_to_torch DIR model.pt"
    return refuse(message, f"make one file of it: {tool}")
