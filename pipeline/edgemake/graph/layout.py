"""How each matrix is stored. A layout says nothing of the values, so parts compile from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Format:
    """Integers with a scale per `group_size` weights of a row, or per row when that is None.

    Symmetric integers lie in [-8, 7] or [-127, 127]. `affine` ones are unsigned, with a zero point
    per group, and their columns may belong to the groups in any order.
    """

    bits: Literal[4, 8]
    group_size: int | None = None
    scale_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"  # scales are rounded to this first
    affine: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        if self.affine:
            return 0, 2**self.bits - 1
        return (-8, 7) if self.bits == 4 else (-127, 127)

    def groups(self, columns: int) -> int:
        return columns // self.group_size if self.group_size else 1

    def size(self, rows: int, columns: int) -> int:
        """Bytes of the integers and scales in an artifact."""
        scale = 4 if self.scale_dtype == "fp32" else 2
        return rows * (columns * self.bits // 8 + self.groups(columns) * scale)


# By canonical tensor name. A tensor that is absent stays float.
Layout = Mapping[str, Format]
