"""A model as a head, block variants and a tail. Each description is a compile key: it holds all
that shapes the compiled code, and nothing of the weights' values or the metadata."""

from dataclasses import dataclass

from edgemake.graph.layout import Format, Layout
from edgemake.graph.spec import LINEARS, ModelSpec


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    form: Format | None
    bias: bool = False


@dataclass(frozen=True)
class Head:
    """tokens, input_pos -> x, cos, sin, and a mask for each window."""

    embedding: Matrix
    head_dim: int
    context: int
    windows: tuple[int, ...]  # the context length stands for plain causal attention
    prescaled: bool = False  # cos and sin also give q and k attention's scale


@dataclass(frozen=True)
class Block:
    """x, input_pos, cos, sin, and a mask if `masked` -> x."""

    linears: tuple[Matrix, ...]  # in the order of LINEARS
    head_dim: int
    rope_dim: int
    norm_eps: float
    qk_norm: bool
    context: int
    masked: bool
    int8_cache: bool = False


@dataclass(frozen=True)
class Tail:
    """x -> logits."""

    classifier: Matrix
    norm_eps: float
    last_only: bool


Part = Head | Block | Tail


@dataclass(frozen=True)
class Use:
    """A part's place in the model. Its tensors are the model's under `prefix`."""

    part: Part
    prefix: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def split(
    spec: ModelSpec,
    layout: Layout,
    context: int,
    *,
    last_only: bool,
    always_mask: bool,
    int8_cache: bool = False,
    prescaled: bool = False,
) -> tuple[Use, ...]:
    """The parts in running order. Fused attention is causal by itself, and needs a mask only for
    a window shorter than the context."""
    windows = [min(spec.window(i) or context, context) for i in range(spec.n_layers)]
    masks = tuple(sorted({window for window in windows if always_mask or window < context}))
    shapes, table = spec.linear_shapes(), (spec.vocab_size, spec.dim)
    head = Head(Matrix(*table, layout.get("embedding")), spec.head_dim, context, masks, prescaled)
    outputs = ("x", "cos", "sin", *(f"mask{window}" for window in masks))
    uses = [Use(head, "", ("tokens", "input_pos"), outputs)]
    for i, window in enumerate(windows):
        prefix, masked = f"layers.{i}.", window in masks
        linears = tuple(
            Matrix(*shapes[n], layout.get(prefix + n), n in spec.biases) for n in LINEARS
        )
        block = Block(
            linears,
            spec.head_dim,
            spec.rope.dim,
            spec.norm_eps,
            spec.qk_norm,
            context,
            masked,
            int8_cache,
        )
        inputs = ("x", "input_pos", "cos", "sin", *([f"mask{window}"] if masked else []))
        uses.append(Use(block, prefix, inputs, ("x",)))
    tail = Tail(Matrix(*table, layout.get("classifier")), spec.norm_eps, last_only)
    return (*uses, Use(tail, "", ("x",), ("logits",)))
