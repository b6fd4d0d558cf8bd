"""What the stages of the calibrated methods are told. Planning imports this, and no torch."""

import math
from dataclasses import dataclass

from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.graph.state import states
from edgemake.quant.schemes import OUTLIER_STEP

FILE_NAME = "tokens.npy"
WIDE = Format(8)  # what a size budget buys
HELD_WEIGHTS = 1 << 30  # bytes kept while the model writes; the others are read at each token
_KV_CACHE = 3 << 28
_WINDOW = 256
_OUTLIER_SHARES = (1 / 9, 1 / 5, 1 / 3, 1 / 2, 2 / 3)


def outlier_counts(name: str, form: Format, width: int) -> list[int]:
    """The counts among which a budget chooses. The LM head's few serve its activations."""
    step = math.lcm(OUTLIER_STEP, form.group_size or 1)
    shares = () if name == "classifier" else _OUTLIER_SHARES
    counts = {0, step, 2 * step, *(round(share * width / step) * step for share in shares)}
    return sorted(count for count in counts if count < width)


def windows_of(tokens: int, longest: int) -> tuple[int, int]:
    """How many windows of what length. Under one token a window is left over."""
    count = math.ceil(tokens / min(_WINDOW, longest))
    return count, tokens // count


@dataclass(frozen=True)
class TextParams:
    tokens: int
    longest: int
    bos_id: int | None
    jsonl: bool


@dataclass(frozen=True)
class SamplingParams:
    spec: ModelSpec
    windows: int
    length: int
    bos_id: int | None
    seed: int

    @property
    def _window_bytes(self) -> int:
        return 4 * sum(state.size for state in states(self.spec.parts, self.length, self.length))

    @property
    def batch(self) -> int:
        """Windows that are written side by side."""
        return max(1, min(self.windows, _KV_CACHE // max(self._window_bytes, 1)))

    @property
    def memory(self) -> int:
        sizes = [4 * math.prod(shape) for shape in self.spec.shapes().values()]
        streamed = 4 * self.spec.dim * self.spec.widest
        held = min(sum(sizes), HELD_WEIGHTS)
        return (400 << 20) + held + streamed + self.batch * self._window_bytes


@dataclass(frozen=True)
class SensitivityParams:
    spec: ModelSpec
    layout: Layout
    tokens: int  # at most so many of the text's are used
    rounded: bool  # the runtime rounds each matrix's input to int8
    compensated: bool  # GPTQ will round the weights
    guided: bool  # guides are wanted


@dataclass(frozen=True)
class GptqParams:
    spec: ModelSpec
    layout: Layout
