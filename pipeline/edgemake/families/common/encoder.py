"""The post-norm encoder: an embedder, a reranker, or a classifier of texts or of their tokens."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from edgemake.errors import refuse
from edgemake.families.common.family import Tensors, setting
from edgemake.families.common.pooled import Pooled
from edgemake.families.common.stated import ONE_MODEL, Found, heads_of
from edgemake.formats.fields import LABELS, one_of
from edgemake.formats.views import Rows
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part, Weight

ACTIVATION = one_of(
    {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu"}
)
_PROBLEMS = ("regression", "single_label_classification", "multi_label_classification")
_TASKS = {"sequence": "text-classification", "token": "token-classification"}
Head = Literal["sequence", "token"] | None


@dataclass(frozen=True, kw_only=True)
class Encoder(Pooled):
    """A head is the tensors "pooler" and "score". It is small and decides, so it stays float."""

    HEADS = "Model|ForMaskedLM|ForPreTraining|For(Sequence|Token)Classification"
    FIELDS: ClassVar[Collection[str]] = (
        "dim",
        "hidden_dim",
        "n_layers",
        "n_heads",
        "vocab_size",
        "norm_eps",
        "max_seq_len",
    )
    DEFAULTS = {"num_attention_heads": 12, "layer_norm_eps": 1e-12}
    SPELLINGS = {"layer_norm_eps": "norm_eps"}
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    HARMLESS = (
        r"(bos|eos|cls|mask)_token_ids?|.*dropout.*|tie_.*|type_vocab_size|finetuning_task|pooler_.*"
        r"|directionality|output_past|num_labels|sentence_transformers|sbert_ce_default_.*"
    )
    AUTO_MAP = "error"  # such code often computes something else on the same tensors
    SIZING = {"embedding": 2, "positions": 2, "up": 2}

    hidden_dim: int
    n_heads: int
    norm_eps: float
    activation: str = setting(ACTIVATION, "exact_gelu", "hidden_act")
    n_positions: int  # the rows of that table, if it has one
    n_types: int  # likewise; a single text reads only the first
    head: Head = None
    score: str | None = None  # a reranker's: "logit" or "sigmoid"
    labels: tuple[str, ...] = setting(LABELS, (), "id2label")  # by id
    problem_type: str | None = setting(one_of({name: name for name in _PROBLEMS}), None)

    @property
    def task(self) -> str:
        return "reranking" if self.score else _TASKS.get(self.head or "", super().task)

    def for_task(self, task: str | None) -> Self:
        """A head with one label ranks pairs, unless the recipe asks for a single text's value."""
        alone = replace(self, score=None)
        return alone if alone.task == task else self

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs, "token_type_ids") if self.score else super().inputs

    @property
    def pair_types(self) -> int | None:
        return self.n_types if self.score and self.n_types else None

    @property
    def first_position(self) -> int:
        """The row of the table of positions that a text's first token has."""
        return 0

    @property
    def longest(self) -> int:
        return self.n_positions - self.first_position if self.n_positions else super().longest

    # The graph

    def build(self) -> Iterator[Part]:
        b = Builder()
        b.output("x", self.norm(self.embed(b), "embedding_norm"))
        b.output("padding", b.input("attention_mask").apply("padding", shape=(1,)))
        yield b.part()
        for layer in range(self.n_layers):
            b = Builder(("q", "k", "v", "o", "up", "down"))
            b.output("x", self.block(b.input("x", self.dim), b.input("padding", 1), layer))
            yield b.part(f"layers.{layer}.")
        yield self.last_part()

    def embed(self, b: Builder) -> Value:
        x = b.input("tokens").lookup("embedding", self.vocab_size, self.dim)
        types = (Weight("types", (self.pair_types or 1, self.dim), "constant"),)
        ids = b.input("token_type_ids") if self.score else None  # every reranker takes them
        if ids and self.pair_types:
            x = x + ids.apply("lookup", shape=x.shape, weights=types)
        elif self.n_types:
            x = x.apply("bias", weights=types)
        positions = Weight("positions", (self.longest, self.dim), "constant")
        return x.apply("add_positions", weights=(positions,)) if self.n_positions else x

    def block(self, x: Value, padding: Value, layer: int) -> Value:
        width = self.dim // self.n_heads
        q, k, v = (each.heads(width) for each in [x.linear(name, self.dim) for name in "qkv"])
        x = self.norm(x + self.attend(q, k, v, padding).flat().linear("o", self.dim), "attn_norm")
        wide = x.linear("up", self.hidden_dim).apply(self.activation)
        return self.norm(x + wide.linear("down", self.dim), "ffn_norm")

    def attend(self, q: Value, k: Value, v: Value, padding: Value, **more: Any) -> Value:
        return q.apply("full_attention", k, v, padding, value=q.shape[1] ** -0.5, **more)

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps)

    def pool(self, x: Value) -> Value:
        return x if self.head == "token" else super().pool(x)

    def before_score(self, x: Value) -> Value:
        pooled = self.head == "sequence"
        return (
            x.linear("pooler", self.dim, role="constant", bias=True).apply("tanh") if pooled else x
        )

    def finish(self, row: Value) -> Value:
        if not self.head:
            return super().finish(row)
        logits = self.before_score(row).linear("score", self.width, role="constant", bias=True)
        return logits.apply("sigmoid") if self.score == "sigmoid" else logits

    # The checkpoint

    def arranged(self, tensors: Tensors) -> Tensors:
        ends = ("classifier", "pooler", "score")
        kept = {n: t for n, t in tensors.items() if n in self.weights or not n.startswith(ends)}
        if self.n_positions:
            kept["positions"] = Rows(kept["positions"], self.first_position, self.longest)
        return kept | (
            {"types": Rows(kept["types"], 0, self.pair_types or 1)} if self.n_types else {}
        )

    @classmethod
    def infer(cls, found: Found) -> Self:
        """As its head's task, or else as a bare network, which `Modules` makes an embedder."""
        usual, fields = found.usual, cls.read_settings(found)
        (vocab_size, dim), hidden_dim = usual["embedding"], usual["up"][0]
        sizes = {
            "dim": dim,
            "hidden_dim": hidden_dim,
            "vocab_size": vocab_size,
            "n_layers": found.n_layers,
        }
        for name, actual in sizes.items():
            found.agree(name, actual)
        head, count = _head(found), usual.get("score", (1,))[0]
        numbered = [f"LABEL_{at}" for at in range(max(count, len(fields["labels"])))]
        if (
            "score" in usual
            and len(fields["labels"]) != count
            and {*fields["labels"]} - {*numbered}
        ):
            rest = f", but the model has {count} labels"
            found.object_to("labels", rest, "list them by id in params.labels")
        fields |= sizes | {
            "pooling": "cls",
            "n_heads": heads_of(found.stated, "n_heads", dim),
            "norm_eps": found.value("norm_eps", 1e-12),
            "n_positions": usual.get("positions", (0,))[0],
            "n_types": usual["types"][0] if "types" in cls.SIZING else 0,
            "head": head,
            "score": "logit" if head == "sequence" and count == 1 else None,
            "labels": fields["labels"]
            if len(fields["labels"]) == count
            else tuple(numbered[:count]),
            "width": count,
        }
        spec = cls(**cls.read(found, fields))
        if spec.longest < 1:
            raise refuse("the table of positions has no row for a token", ONE_MODEL)
        return spec

    @classmethod
    def read(cls, found: Found, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields, given those that every encoder has."""
        return fields


def _head(found: Found) -> Head:
    named = "".join(found.value("architectures", ())[:1])
    if named.endswith("classification"):
        return "token" if named.endswith("tokenclassification") else "sequence"
    return ("sequence" if "pooler" in found.usual else "token") if "score" in found.usual else None
