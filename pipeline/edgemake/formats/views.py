"""Lazy tensors made of other tensors: a range of rows, joined shards, and reordered heads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.stored import Stored, Tensor
from edgemake.graph.spec import Floats


@dataclass(frozen=True)
class Rows:
    """One member of a fused matrix."""

    whole: Tensor
    first: int
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.whole.shape[1:])

    def read(self, start: int, stop: int) -> Floats:
        return self.whole.read(self.first + start, self.first + stop)


@dataclass(frozen=True, eq=False)
class Picked:
    """Some rows of a table, in any order."""

    whole: Tensor
    rows: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.whole.shape[1:])

    def sources(self, start: int, stop: int) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Short ranges of stored rows that hold those rows in turn, and their places in each."""
        rows = self.rows[start:stop]
        for run in np.split(rows, np.flatnonzero(np.diff(rows // 1024)) + 1):
            first, last = (int(run.min()), int(run.max()) + 1) if len(run) else (0, 0)
            yield first, last, run - first

    def read(self, start: int, stop: int) -> Floats:
        return np.concatenate([self.whole.read(a, b)[at] for a, b, at in self.sources(start, stop)])


@dataclass(frozen=True)
class Joined:
    """Tensors side by side along `axis`, such as model-parallel shards."""

    parts: tuple[Tensor, ...]
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    def read(self, start: int, stop: int) -> Floats:
        if self.axis:
            return np.concatenate([part.read(start, stop) for part in self.parts], self.axis)
        ends = pairwise(accumulate((part.shape[0] for part in self.parts), initial=0))
        ranges = [[min(max(row, a), b) - a for row in (start, stop)] for a, b in ends]
        return np.concatenate([p.read(*rows) for p, rows in zip(self.parts, ranges, strict=True)])


@dataclass(frozen=True)
class Transposed:
    """Every read takes all of the stored matrix."""

    matrix: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    def read(self, start: int, stop: int) -> Floats:
        return self.matrix.read(0, self.matrix.shape[0]).T[start:stop].copy()


@dataclass(frozen=True)
class PairsToHalves:
    """Rows of q or k, moved from Meta's RoPE order to Hugging Face's.

    Meta turns channels (2i, 2i + 1) of a head together, and Hugging Face (i, i + rope_dim / 2).
    The move is within a head, so k needs no head count of its own.
    """

    stored: Tensor
    head_dim: int
    rope_dim: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def sources(self, start: int, stop: int) -> tuple[int, int, NDArray[Any]]:
        """The range of stored rows that holds those rows, and the place of each in it."""
        width, turned = self.head_dim, self.rope_dim
        first, last = start // width * width, -(-stop // width) * width
        within = np.r_[0:turned:2, 1:turned:2, turned:width]
        rows = np.arange(start - first, stop - first)
        return first, last, rows // width * width + within[rows % width]

    def read(self, start: int, stop: int) -> Floats:
        first, last, order = self.sources(start, stop)
        moved: Floats = self.stored.read(first, last)[order]
        return moved


def same_values(a: Tensor, b: Tensor) -> bool:
    """Tensors that differ are told apart by their first rows; equal copies are read in full."""
    if a.shape != b.shape:
        return False
    step = max(1, (1 << 17) // a.shape[-1])
    ranges = ((at, min(at + step, a.shape[0])) for at in range(0, a.shape[0], step))
    if isinstance(a, Stored) and isinstance(b, Stored) and a.dtype == b.dtype:
        if (a.path, a.offset, a.strides) == (b.path, b.offset, b.strides):
            return True
        return all(a.raw(*rows).tobytes() == b.raw(*rows).tobytes() for rows in ranges)
    return a == b or all(np.array_equal(a.read(*rows), b.read(*rows)) for rows in ranges)


@dataclass(frozen=True, eq=False)
class Computed:
    """Every read calls `compute` for all of it."""

    shape: tuple[int, ...]
    compute: Callable[[], Floats]

    def read(self, start: int, stop: int) -> Floats:
        return self.compute()[start:stop].copy()


def mapped(tensor: Tensor, shape: tuple[int, ...], change: Callable[[Floats], Floats]) -> Tensor:
    """A small tensor, as `change` makes it of all its values."""
    return Computed(shape, lambda: change(tensor.read(0, tensor.shape[0])).reshape(shape))


def with_torch_filters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """MLX stores each channel's own filter as [channels, taps, 1], and PyTorch as [.., 1, taps]."""
    return {
        name: mapped(each, (each.shape[0], 1, each.shape[1]), np.asarray)
        if each.shape[2:] == (1,) and each.shape[1] > 1
        else each
        for name, each in tensors.items()
    }
