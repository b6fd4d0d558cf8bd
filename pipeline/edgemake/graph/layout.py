"""How each matrix is stored. A layout says nothing of the values, so parts compile from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from edgemake.graph.ops import Part

OUTLIERS = ":outliers"  # after a matrix's name, for the piece that holds those columns


@dataclass(frozen=True)
class Format:
    """Integers with a scale per `group_size` weights of a row, or per row when that is None.

    Symmetric integers lie in [-8, 7] or [-127, 127]. `affine` ones are unsigned, with a zero point
    per group, and their columns may belong to the groups in any order.

    The first `outliers` columns are a matrix of their own, of 8 bits with one scale a row. Its
    product is added to that of the rest, and its activations get their own range.
    """

    bits: Literal[4, 8]
    group_size: int | None = None
    scale_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"  # scales are rounded to this first
    affine: bool = False
    outliers: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        if self.affine:
            return 0, 2**self.bits - 1
        return (-8, 7) if self.bits == 4 else (-127, 127)

    def groups(self, columns: int) -> int:
        return columns // self.group_size if self.group_size else 1

    def pieces(self, columns: int) -> list[tuple[str, "Format", range]]:
        """What follows the name of each stored matrix, its format, and its columns."""
        rest = "", replace(self, outliers=0), range(self.outliers, columns)
        return [(OUTLIERS, Format(8), range(self.outliers)), rest] if self.outliers else [rest]

    def size(self, rows: int, columns: int) -> int:
        """Bytes of the integers and scales in an artifact."""
        if self.outliers:
            return sum(form.size(rows, len(own)) for _, form, own in self.pieces(columns))
        scale = 4 if self.scale_dtype == "fp32" else 2
        return rows * (columns * self.bits // 8 + self.groups(columns) * scale)


# By canonical tensor name. A tensor that is absent stays float.
Layout = Mapping[str, Format]
# The matrices whose inputs the runtime rounds to int8, each with its count of outlier columns.
Int8Inputs = tuple[tuple[str, int], ...]


def forms_of(part: Part, layout: Layout) -> dict[str, Format]:
    """By the names that the part's own graph has for them."""
    names = (weight.name for weight in part.graph.weights)
    return {name: layout[part.prefix + name] for name in names if part.prefix + name in layout}
