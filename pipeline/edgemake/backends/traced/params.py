"""What the compile stage's keys cover, importable without torch."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from edgemake.backends.traced.parts import Block, Head, Part, Use
from edgemake.graph.spec import ModelSpec


@dataclass(frozen=True)
class Lowering:
    xnnpack: bool  # else only portable kernels
    dtype: str
    most_tokens: int  # 1 makes shapes static
    decode_path: bool = False  # blocks get code of their own for one token


@dataclass(frozen=True)
class PartCompile:
    part: Part
    lowering: Lowering


def with_few_tokens(part: Part, most_tokens: int) -> tuple[Part, int | None]:
    """The part for a small vocabulary, and its size: one that no other extent of the part has."""
    if isinstance(part, Block):
        return part, None
    table = part.embedding if isinstance(part, Head) else part.classifier
    others = (part.head_dim, part.context, *part.windows) if isinstance(part, Head) else ()
    rows = next(n for n in count(37, 2) if table.columns % n and n not in (most_tokens, *others))
    small = replace(table, rows=rows)
    if isinstance(part, Head):
        return replace(part, embedding=small), rows
    return replace(part, classifier=small), rows


@dataclass(frozen=True)
class WholeCompile:
    spec: ModelSpec
    uses: tuple[Use, ...]
    context: int
    lowering: Lowering
    constants: dict[str, Any]
