"""The post-norm encoder, as an embedder or as a reranker of a query and a document."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from edgemake.families.common.family import Tensors, setting
from edgemake.families.common.pooled import Pooled
from edgemake.families.common.stated import Found, heads_of
from edgemake.formats.faults import refuse
from edgemake.formats.fields import TEXT, Kind
from edgemake.formats.views import Rows
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part, Weight

ACTIVATIONS = {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
ACTIVATION = Kind(
    f"one of {', '.join(ACTIVATIONS)}, as edgemake does not implement others",
    lambda value: ACTIVATIONS.get(TEXT.read(value)),
)
_MATRICES = ("q", "k", "v", "o", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Encoder(Pooled):
    HEADS = "Model|ForMaskedLM|ForPreTraining|ForSequenceClassification"
    FIELDS = ("dim", "hidden_dim", "n_layers", "n_heads", "vocab_size", "norm_eps", "max_seq_len")
    DEFAULTS = {"num_attention_heads": 12, "layer_norm_eps": 1e-12}
    SPELLINGS = {"layer_norm_eps": "norm_eps"}
    NEUTRAL = {"position_embedding_type": ("absolute",), "is_decoder": (False,)}
    HARMLESS = (
        r".*_token_ids?|.*dropout.*|tie_.*|type_vocab_size|finetuning_task|directionality|pooler_.*"
        r"|output_past|problem_type|sentence_transformers|sbert_ce_default_activation_function"
    )
    AUTO_MAP = "error"  # such code often computes something else on the same tensors
    SIZING = {"embedding": 2, "positions": 2, "types": 2, "up": 2}

    hidden_dim: int
    n_heads: int
    norm_eps: float
    activation: str = setting(ACTIVATION, "exact_gelu", "hidden_act")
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
    def pair_types(self) -> int | None:
        return self.n_types if self.score else None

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

    def finish(self, row: Value) -> Value:
        """The head runs once a text and decides the score, so no scheme quantizes it."""
        if not self.score:
            return super().finish(row)
        pooled = row.linear("pooler", self.dim, role="constant", bias=True).apply("tanh")
        logit = pooled.linear("score", 1, role="constant", bias=True)
        return logit.apply("sigmoid") if self.score == "sigmoid" else logit

    def arranged(self, tensors: Tensors) -> Tensors:
        unused = ("classifier", *["pooler"] * (not self.score))
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}
        return kept | {"types": Rows(tensors["types"], 0, self.n_types)}

    @classmethod
    def infer(cls, found: Found) -> Self:
        usual, scores = found.usual, "score" in found.usual
        if scores and usual["score"][0] != 1:
            message = f"this model is a classifier of {usual['score'][0]} labels"
            raise refuse(message, "use an embedding model, or a reranker, which has one label")
        (vocab_size, dim), hidden_dim = usual["embedding"], usual["up"][0]
        sizes: dict[str, Any] = {"dim": dim, "hidden_dim": hidden_dim, "vocab_size": vocab_size}
        for name, actual in (sizes := sizes | {"n_layers": found.n_layers}).items():
            found.agree(name, actual)
        return cls(
            **sizes,
            **cls.read_settings(found),
            pooling="cls",
            n_heads=heads_of(found.stated, "n_heads", dim),
            norm_eps=found.value("norm_eps", 1e-12),
            n_positions=usual["positions"][0],
            n_types=usual["types"][0] if scores else 1,
            score="logit" if scores else None,
        )
