"""A model with a LoRA that is not merged, so that its own weights stay as they are."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from edgemake.graph.ops import Part
from edgemake.graph.rewrites import add_lora
from edgemake.graph.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Adapted(ModelSpec):
    """`ranks` has the matrices that the adapter changes, by canonical name."""

    base: ModelSpec
    ranks: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, base: ModelSpec, ranks: dict[str, int]) -> Self:
        sizes = {name: getattr(base, name) for name in ("dim", "n_layers", "vocab_size", "tied")}
        return cls(**sizes, base=base, ranks=tuple(sorted(ranks.items())))

    def build(self) -> Iterator[Part]:
        ranks = dict(self.ranks)
        for part in self.base.parts:
            names = (matrix.name for matrix in part.graph.matrices)
            own = {name: ranks[part.prefix + name] for name in names if part.prefix + name in ranks}
            yield replace(part, graph=add_lora(part.graph, own)) if own else part

    def for_context(self, length: int) -> Self:
        return replace(self, base=self.base.for_context(length))

    @property
    def longest(self) -> int:
        return self.base.longest
