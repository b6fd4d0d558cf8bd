"""Models that listen or look: an encoder of a fixed length, and a decoder that writes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from edgemake.errors import Problem
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import Family, Tensors
from edgemake.families.common.stated import Shapes, Stated
from edgemake.formats.views import Computed, mapped
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part
from edgemake.graph.spec import Floats

ATTENTION = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "out_proj": "o"}  # transformers' names


@dataclass(frozen=True)
class AudioSettings:
    """How mono samples become features. A window is `chunk_length` seconds."""

    sampling_rate: int
    chunk_length: int
    n_fft: int
    hop_length: int
    feature_size: int

    @property
    def n_samples(self) -> int:
        return self.sampling_rate * self.chunk_length


@dataclass(frozen=True, kw_only=True)
class TileSettings:
    """How a picture becomes square tiles, and the texts around them. `resample` is Pillow's."""

    longest_edge: int
    tile_edge: int
    tile_tokens: int
    do_image_splitting: bool
    resample: int
    rescale_factor: float
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    image_token: str
    before_tile: str
    before_whole: str
    after_whole: str
    chat_format: str = ""  # of a picture and a question, {user}

    @property
    def most_tokens(self) -> int:
        """Of one picture."""
        side = -(-self.longest_edge // self.tile_edge) if self.do_image_splitting else 1
        return (side**2 * (side > 1) + 1) * (self.tile_tokens + 3)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A pre-norm encoder, in which each of `rows` sees all the others."""

    rows: int
    dim: int
    hidden_dim: int
    n_heads: int
    n_layers: int
    norm_eps: float
    activation: str
    biases: tuple[str, ...]

    def blocks(self, prefix: str, method: str) -> Iterator[Part]:
        for layer in range(self.n_layers):
            b = Builder(self.biases)
            x = b.input("x", self.dim, rows=self.rows)
            q, v, k = self.project(x.layer_norm("attn_norm", self.norm_eps), "q", "v", "k")
            mixed = self.attend(q, self.by_head(k), self.by_head(v))
            b.output("x", self.feed_forward(x + mixed.linear("o", self.dim)))
            yield b.part(f"{prefix}layers.{layer}.", method)

    def project(self, x: Value, *names: str) -> list[Value]:
        products = [x.linear(name, self.dim) for name in names]
        return [product.heads(self.dim // self.n_heads) for product in products]

    def by_head(self, x: Value) -> Value:
        return x.apply("heads_as_rows", shape=(self.rows, x.shape[1]))

    def attend(self, q: Value, k: Value, v: Value) -> Value:
        return q.apply("attend_to_all", k, v, value=q.shape[1] ** -0.5).flat()

    def feed_forward(self, x: Value) -> Value:
        wide = x.layer_norm("ffn_norm", self.norm_eps).linear("up", self.hidden_dim)
        return x + wide.apply(self.activation).linear("down", self.dim)


def count_layers(shapes: Shapes, prefix: str) -> int:
    numbers = (name.removeprefix(f"{prefix}layers.").partition(".")[0] for name in shapes)
    return 1 + max(int(number) for number in numbers if number.isdigit())


@dataclass(frozen=True, kw_only=True)
class Media(Family):
    HEADS = "ForConditionalGeneration|ForVisionText2Text|Model"
    TYPES: ClassVar[tuple[str, ...]]  # its model_types
    TASK: ClassVar[str]
    PARAMS: ClassVar[tuple[str, ...]]  # the fields that a recipe's `params` may state
    TEXT_FAMILY: ClassVar[type[Decoder] | None] = None  # the family of a text model inside it

    @property
    def task(self) -> str:
        return self.TASK

    @property
    def blocks(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.is_block)

    def notes(self, stated: Stated) -> Iterator[Problem]:
        """Where the build departs from what the configs state."""
        yield from ()

    def ids(self, stated: Stated) -> tuple[int | None, tuple[int, ...]]:
        """The id that opens a text, if the config decides it, and those that end one."""
        raise NotImplementedError

    def with_template(self, render: Callable[[list[dict[str, Any]]], str]) -> Self:
        """The model with what it takes from a chat that `render` writes. Raises InputError."""
        return self

    def computed(self) -> dict[str, Floats]:
        """The tensors that follow from the config."""
        return {}

    def filter_order(self, values: Floats) -> Floats:
        """A convolution's filters, with their axes in the order of the matrix that they become."""
        return values

    def arranged(self, tensors: Tensors) -> Tensors:
        filters = {
            name: mapped(each, (each.shape[0], math.prod(each.shape[1:])), self.filter_order)
            for name, each in tensors.items()
            if len(each.shape) > 2
        }
        computed = {name: Computed(x.shape, x.view) for name, x in self.computed().items()}
        return {**tensors, **filters, **computed}
