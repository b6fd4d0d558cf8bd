"""What a compile stage's key covers: all that shapes the code, and no weights or metadata."""

from dataclasses import dataclass
from typing import Any

from edgemake.graph.layout import Format, Layout, forms_of
from edgemake.graph.ops import Graph, Part
from edgemake.graph.rewrites import drop_long_windows
from edgemake.graph.spec import ModelSpec


@dataclass(frozen=True)
class Settings:
    xnnpack: bool  # else only portable kernels
    dtype: str
    context: int
    chunk: int  # the most tokens in a call; 1 makes shapes static
    last_only: bool = False
    last_block: bool = False  # only its output for a call's last token is read
    decode_path: bool = False  # blocks get code of their own for one token
    cache_bits: int | None = None  # if the KV cache is not in `dtype`
    table: str | None = None  # the type of a float table, if that is not `dtype`

    @property
    def quick_attention(self) -> bool:
        """Whether products may attend. In fp16 they would also sum in fp16, unlike the kernel."""
        return self.decode_path and self.dtype == "fp32" and self.cache_bits != 8


@dataclass(frozen=True)
class PartCompile:
    graph: Graph
    forms: tuple[tuple[str, Format], ...]
    settings: Settings

    @staticmethod
    def of(part: Part, layout: Layout, settings: Settings) -> "PartCompile":
        forms = tuple(forms_of(part, layout).items())
        return PartCompile(drop_long_windows(part.graph, settings.context), forms, settings)


# Of the whole model, as export.link=false lowers it.
WHOLE_OPERATIONS = (
    *("lookup", "linear", "norm", "rope", "cache", "attention", "reshape", "slice", "gain", "bias"),
    *("add", "subtract", "multiply", "scale", "mean", "sigmoid", "tanh", "gelu", "softplus"),
)


@dataclass(frozen=True)
class WholeCompile:
    spec: ModelSpec
    settings: Settings
    constants: dict[str, Any]
