"""Puts the channels that matter most first, where a format has its outlier columns. No torch.

The order changes neither the graph nor what it computes. It lies beside the quantized weights,
so that they can be compared with the checkpoint's.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.checkpoint.weights import open_tensors, open_weights
from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.formats.discover import Files
from edgemake.graph.channels import free_channels, stream_readers
from edgemake.graph.patterns import groups
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.quant.rounding import column_costs

FILE_NAME = "orders.json"  # each set's channels in their new order, by `Channels.name`
_GUESS = Stage("order", f"{__name__}:guess", ("numpy",), light=True)
_ROWS = 256  # of a matrix, which tell enough of its columns


@dataclass(frozen=True)
class Reordered:
    """`orders` are by a tensor's name and axis."""

    weights: Weights
    orders: Mapping[tuple[str, int], NDArray[np.intp]]

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        if (order := self.orders.get((name, 0))) is None:
            values = self.weights.read(name, rows)
        else:
            first, last = int(order[rows].min()), int(order[rows].max())
            values = self.weights.read(name, slice(first, last + 1))[order[rows] - first]
        for axis in range(1, values.ndim):
            if (order := self.orders.get((name, axis))) is not None:
                values = values.take(order, axis)
        return values


def reordered(weights: Weights, spec: ModelSpec, files: Files) -> Reordered:
    """In the order that `files` hold, if they hold one."""
    if FILE_NAME not in files:
        return Reordered(weights, {})
    saved = {name: np.array(x) for name, x in json.loads(files[FILE_NAME].read_text()).items()}
    sets = (each for each in free_channels(spec) if each.name in saved)
    return Reordered(weights, {axis: saved[each.name] for each in sets for axis in each.axes})


def open_ordered(job: Job[Any], spec: ModelSpec) -> Reordered:
    """A job's "weights", in the order of its input "orders". That order is copied to its output."""
    files = job.files.get("orders", {})
    if files:
        shutil.copyfile(files[FILE_NAME], job.out / FILE_NAME)
    return reordered(open_weights(job.files["weights"], spec), spec, files)


def open_both(files: Mapping[str, Files], spec: ModelSpec) -> tuple[Weights, Weights]:
    """A job's float "weights" and its quantized "tensors", with their channels in one order."""
    original, quantized = (open_tensors(files[name], spec) for name in ("weights", "tensors"))
    return reordered(original, spec, files["tensors"]), quantized


def save_orders(folder: Path, scores: Mapping[str, NDArray[Any]]) -> None:
    orders = {name: np.argsort(-each, kind="stable").tolist() for name, each in scores.items()}
    (folder / FILE_NAME).write_text(json.dumps(orders))


def guess_step(spec: ModelSpec, weights: Input) -> Step:
    return Step(_GUESS, spec, {"weights": weights}, memory=50 << 20)


def guess(job: Job[ModelSpec]) -> dict[str, Any]:
    """The residual stream's order, from the weights alone, and so the same on every CPU.

    The same few channels are large in every layer, so the layers vote. Of the matrices that share
    an input, the last one (v, up) shows them best.
    """
    spec, readers = job.params, stream_readers(job.params)
    weights = open_weights(job.files["weights"], spec)
    last = {block.prefix + g.names[-1] for block in spec.blocks for g in groups(block.graph)}
    votes = np.zeros(spec.weights[readers[0]].shape[1])
    for name in filter(last.__contains__, readers):
        votes += column_costs([weights.read(name, slice(0, _ROWS))])
    save_orders(job.out, {readers[0]: votes})
    return {}
