"""The quantization methods that need no data. A plugin adds one in the same way."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from edgemake.errors import InputError, Problem
from edgemake.formats.quantized import Quantized
from edgemake.graph.layout import Format
from edgemake.graph.spec import Floats
from edgemake.plugins.registry import Registry
from edgemake.quant.rounding import round_rows, round_scale


@dataclass(frozen=True)
class Method:
    """Chooses a matrix's integers and scales, a run of rows at a time and on several threads."""

    NAME: ClassVar[str]

    def round(self, rows: Floats, form: Format, costs: Floats | None) -> Quantized:
        """`costs` are those of an error in each column, if `weighs` asked for them."""
        raise NotImplementedError

    def weighs(self, name: str, form: Format) -> bool:
        """Whether the matrix of that name is read once more, to guess its columns' costs."""
        return False

    def rounded(self, rows: Floats, form: Format, costs: Floats | None = None) -> Quantized:
        """What `round` gives, if a file can hold it. Packing would hide a fault from verify."""
        if count := form.outliers:
            first = self.rounded(np.ascontiguousarray(rows[:, :count]), Format(8))
            rest, costs = rows[:, count:].copy(), None if costs is None else costs[count:]
            return replace(self.rounded(rest, replace(form, outliers=0), costs), outliers=first)
        found, (low, high) = self.round(rows, form, costs), form.limits
        groups = len(rows), form.groups(rows.shape[1])
        is_whole = isinstance(found, Quantized) and found.q.shape == rows.shape
        if not is_whole or found.q.dtype != np.int8:
            wanted = f"a Quantized whose q is int8, of shape {rows.shape}"
        elif found.q.min() < low or found.q.max() > high:
            wanted = f"integers from {low} to {high}"
        elif (
            found.scale.shape != groups or getattr(found.zero, "shape", ()) != groups * form.affine
        ):
            wanted = f"scales of shape {groups}, with zero points only if form.affine"
        elif not np.array_equal(round_scale(found.scale, form.scale_dtype), found.scale):
            wanted = "scales that have passed through round_scale(scale, form.scale_dtype)"
        else:
            return found
        message = f"the method {self.NAME} gave what a file cannot hold"
        raise InputError(Problem(message, f"return {wanted}", key="quant.method"))


class RoundToNearest(Method):
    NAME = "rtn"

    def round(self, rows: Floats, form: Format, costs: Floats | None) -> Quantized:
        return round_rows(rows, form, "rtn")


class LeastSquaredError(Method):
    NAME = "mse"

    def round(self, rows: Floats, form: Format, costs: Floats | None) -> Quantized:
        return round_rows(rows, form, "mse", costs)

    def weighs(self, name: str, form: Format) -> bool:
        return form.bits == 4 and name.startswith("layers.")


METHODS = Registry[Method]("method", Method, __name__)
