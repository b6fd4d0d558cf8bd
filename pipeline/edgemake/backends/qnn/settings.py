"""What the keys of QNN's own stages cover."""

from dataclasses import dataclass

from edgemake.backends.qnn.chips import HEXAGON
from edgemake.graph.spec import ModelSpec


@dataclass(frozen=True)
class Settings:
    chip: str
    quantized: bool

    @property
    def cache_bits(self) -> int:
        """Before v73, the NPU cannot multiply two matrices of 16-bit integers."""
        return 8 if self.quantized and HEXAGON[self.chip] < 73 else 16


@dataclass(frozen=True)
class Calibrate:
    spec: ModelSpec
    context_length: int
