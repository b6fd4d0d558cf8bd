"""The real tensors that replace a part's stand-ins."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.spec import ModelSpec, Weights

_JOINED = re.compile(r"(.*?)(\w+(?:\+\w+)+)(.*)")  # such as layers.0.q+k+v:scale


class ModelTensors:
    """A model's tensors as parts hold them: joined, or as NAME@TAP, one tap of a filter."""

    def __init__(
        self, spec: ModelSpec, tensors: Weights, updates: Mapping[str, NDArray[Any]] | None = None
    ) -> None:
        self._tensors, self._shapes, self._updates = tensors, spec.shapes(), updates or {}

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        if key in self._updates:
            return self._updates[key][rows]
        if "@" in key:
            name, _, tap = key.partition("@")
            return self._tensors.read(name, rows)[:, 0, int(tap)]
        if joined := _JOINED.fullmatch(key):
            prefix, members, suffix = joined.groups()
            return self._stacked([prefix + name for name in members.split("+")], suffix, rows)
        if isinstance(self._tensors, QuantizedFile):
            return self._tensors.raw(key, rows)
        return self._tensors.read(key, rows)

    def _stacked(self, names: list[str], suffix: str, rows: slice) -> NDArray[Any]:
        counts = [self._shapes[name][0] for name in names]
        first, last, _ = rows.indices(sum(counts))
        pieces = []
        for name, count in zip(names, counts, strict=True):
            if first < count and last > 0:
                pieces.append(self.raw(name + suffix, slice(max(first, 0), min(last, count))))
            first, last = first - count, last - count
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
