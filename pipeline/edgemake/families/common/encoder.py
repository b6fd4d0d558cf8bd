"""The post-norm encoder, as an embedder or as a reranker of a query and a document."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from edgemake.families.common.naming import Scheme
from edgemake.families.common.pooled import Pooled
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part, Weight
from edgemake.graph.spec import Floats

ACTIVATIONS = {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_MATRICES = ("q", "k", "v", "o", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Encoder(Pooled):
    NAME: ClassVar[str]  # its model_type
    CLASSES: ClassVar[str]  # how its `architectures` begin
    SCHEME: ClassVar[Scheme]
    DROPPED: ClassVar[Mapping[str, str]]  # stored tensors that no task reads, by what they are

    hidden_dim: int
    n_heads: int
    norm_eps: float
    activation: str
    n_positions: int
    n_types: int  # an embedder reads only the first
    score: str | None = None  # a reranker's: "logit" or "sigmoid"

    @property
    def task(self) -> str:
        return "reranking" if self.score else super().task

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs, "token_type_ids") if self.score else super().inputs

    @property
    def longest(self) -> int:
        return self.n_positions

    def build(self) -> Iterator[Part]:
        b = Builder()
        b.output("x", self.norm(self.embed(b), "embedding_norm"))
        b.output("padding", b.input("attention_mask").apply("padding", shape=(1,)))
        yield b.part()
        for layer in range(self.n_layers):
            b = Builder(_MATRICES)
            b.output("x", self.block(b.input("x", self.dim), b.input("padding", 1)))
            yield b.part(f"layers.{layer}.")
        yield self.last_part()

    def embed(self, b: Builder) -> Value:
        x = b.input("tokens").lookup("embedding", self.vocab_size, self.dim)
        types = (Weight("types", (self.n_types, self.dim), "constant"),)
        if self.score:
            x = x + b.input("token_type_ids").apply("lookup", shape=x.shape, weights=types)
        else:
            x = x.apply("bias", weights=types)
        positions = Weight("positions", (self.n_positions, self.dim), "constant")
        return x.apply("add_positions", weights=(positions,))

    def block(self, x: Value, padding: Value) -> Value:
        width = self.dim // self.n_heads
        q, k, v = (each.heads(width) for each in [x.linear(name, self.dim) for name in "qkv"])
        mixed = q.apply("full_attention", k, v, padding, value=width**-0.5)
        x = self.norm(x + mixed.flat().linear("o", self.dim), "attn_norm")
        wide = x.linear("up", self.hidden_dim).apply(self.activation)
        return self.norm(x + wide.linear("down", self.dim), "ffn_norm")

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps)

    def converted(self, name: str, values: Floats) -> Floats:
        """A stored tensor's rows, as the graph takes them."""
        return values

    def finish(self, row: Value) -> Value:
        if not self.score:
            return super().finish(row)
        logit = _float_linear(_float_linear(row, "pooler", self.dim).apply("tanh"), "score", 1)
        return logit.apply("sigmoid") if self.score == "sigmoid" else logit


def _float_linear(x: Value, name: str, rows: int) -> Value:
    """It runs once a text and decides the score, so no scheme quantizes it."""
    weights = Weight(name, (rows, *x.shape), "constant"), Weight(f"{name}.bias", (rows,), "bias")
    return x.apply("linear", shape=(rows,), weights=weights)
