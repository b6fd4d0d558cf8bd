"""Models that read a whole text in one call, and give one row for it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import Family, Tensors
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part
from edgemake.graph.spec import Floats

# sentence-transformers' modes, and their operations.
POOLINGS = {
    "mean": "mean_of_tokens",
    "cls": "first_token",
    "lasttoken": "last_token",
    "max": "max_of_tokens",
}
_SHORTEST = 1e-12  # a shorter vector is not stretched to length 1


@dataclass(frozen=True)
class Dense:
    """A matrix after the pooling, which sentence-transformers keeps in a `file` of its own."""

    file: str
    rows: int
    columns: int
    bias: bool
    activation: str | None


@dataclass(frozen=True, kw_only=True)
class Pooled(Family):
    pooling: str = "mean"
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None  # the values that are kept, after normalising
    width: int = 0  # of the result
    similarity: str = "cosine"  # how embeddings are meant to be compared

    @property
    def task(self) -> str:
        return "embedding"

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("tokens", "attention_mask")

    @property
    def pair_types(self) -> int | None:
        """How many token types it tells apart, if it reads pairs of texts by their types."""
        return None

    def last_part(self) -> Part:
        b = Builder()
        row = self.pool(self.last_states(b.input("x", self.dim)))
        b.output("result", self.finish(row).apply("as_float32"))
        return b.part()

    def last_states(self, x: Value) -> Value:
        return x

    def pool(self, x: Value) -> Value:
        return x.apply(POOLINGS[self.pooling], x.builder.input("attention_mask"))

    def finish(self, row: Value) -> Value:
        for at, each in enumerate(self.dense):
            row = row.linear(f"dense{at}", each.rows, bias=each.bias)
            row = row.apply(each.activation) if each.activation else row
        if self.normalize:
            row = row.norm(None, _SHORTEST**2 / row.shape[0]) * row.shape[0] ** -0.5
        return row.slice(0, self.truncate_dim) if self.truncate_dim else row


@dataclass(frozen=True, kw_only=True)
class PooledDecoder(Pooled):
    """A decoder of any family, with pooling in its classifier's place."""

    decoder: Decoder

    @property
    def longest(self) -> int:
        return self.decoder.longest

    @property
    def body(self) -> Family:
        return self.decoder

    def with_table(self, vocab_size: int, tied: bool) -> Self:
        return replace(
            self, vocab_size=vocab_size, decoder=self.decoder.with_table(vocab_size, tied)
        )

    def arranged(self, tensors: Tensors) -> Tensors:
        found = self.decoder.arranged(tensors).items()
        return {name: tensor for name, tensor in found if not name.startswith("classifier")}

    def converted(self, name: str, values: Floats) -> Floats:
        return self.decoder.converted(name, values) if name in self.decoder.weights else values

    def ignores(self, name: str) -> bool:
        return self.decoder.ignores(name)

    def build(self) -> Iterator[Part]:
        yield from self.decoder.parts[:-1]
        yield self.last_part()

    def last_states(self, x: Value) -> Value:
        return self.decoder.norm(x, "norm")

    def for_context(self, length: int) -> Self:
        return replace(self, decoder=self.decoder.for_context(length))
