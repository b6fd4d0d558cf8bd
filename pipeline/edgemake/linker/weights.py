"""The real tensors that replace a part's stand-ins."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.layout import Format
from edgemake.graph.rope import rope_tables
from edgemake.graph.spec import Floats, ModelSpec, Weights

_JOINED = re.compile(r"(layers\.\d+\.)(\w+(?:\+\w+)+)(.*)")  # such as layers.0.q+k+v:scale


class ModelTensors:
    """A model's tensors and its RoPE tables, as the decoder's modules hold them."""

    def __init__(self, spec: ModelSpec, tensors: Weights, context: int) -> None:
        self._tensors, self._shapes = tensors, spec.shapes()
        cos, sin = rope_tables(spec.rope, context)
        still = np.zeros((context, spec.head_dim - spec.rope.dim), np.float32)
        cos, sin = np.hstack([cos, cos, still + 1]), np.hstack([sin, sin, still])
        root = np.float32(spec.head_dim**-0.25)  # once in q and once in k
        self._tables = {"rope.cos": cos, "rope.sin": sin}
        self._tables |= {"scaled_rope.cos": cos * root, "scaled_rope.sin": sin * root}

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        if key in self._tables:
            return self._tables[key][rows]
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

    def whole(self, name: str, form: Format | None) -> Floats | Quantized:
        if form is None:
            return self.raw(name)
        assert isinstance(self._tensors, QuantizedFile)
        return self._tensors.quantized(name)
