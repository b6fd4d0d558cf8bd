"""What the rest of the program knows of a model: its graph, and its tensors by name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.ops import Graph, Part, Role, Weight

Floats = NDArray[np.float32]
TEXT_TASK = "text"  # generating it; the other tasks are the modules of `edgemake.tasks`
DECODER = "text_decoder"  # the method that writes, to the speech runner and the multimodal one
PREPROCESSOR = "preprocessor"  # this method is the `forward` of a file of its own, of that name


@dataclass(frozen=True)
class Signature:
    """What a method takes. It gives its last part's outputs."""

    inputs: tuple[str, ...]
    chunk: int | None = None  # the most tokens in a call, where its runner decides that


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A family's subclass has the fields that decide its graph. Only the family reads those.

    A key covers the fields and the family's source, and so the graph.
    """

    dim: int
    n_layers: int
    vocab_size: int
    tied: bool = False  # "classifier" is "embedding"

    def build(self) -> Iterator[Part]:
        """The embedding's part, one for each layer, then one from "x" to "logits"."""
        raise NotImplementedError

    def for_context(self, length: int) -> Self:
        """The model as a file of this context computes it, if that differs."""
        return self

    @property
    def task(self) -> str:
        return TEXT_TASK

    @property
    def inputs(self) -> tuple[str, ...]:
        """What `forward` takes. It gives the last part's outputs."""
        return ("tokens", "input_pos")

    @property
    def methods(self) -> Mapping[str, Signature]:
        return {"forward": Signature(self.inputs)}

    @property
    def continues_text(self) -> bool:
        """Whether `forward` takes a position, and so gives the logits of the next token."""
        return "forward" in self.methods and "input_pos" in self.methods["forward"].inputs

    @property
    def shortest(self) -> int:
        """The least context that holds an input, and some text."""
        return 8

    @property
    def longest(self) -> int:
        """The most positions that the model can compute at all."""
        return 2**31

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        graphs: dict[Graph, Graph] = {}  # equal layers share one object
        return tuple(replace(p, graph=graphs.setdefault(p.graph, p.graph)) for p in self.build())

    def parts_of(self, method: str) -> list[Part]:
        return [part for part in self.parts if part.method == method]

    @property
    def blocks(self) -> tuple[Part, ...]:
        return self.parts[1:-1]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Every tensor by its canonical name, in running order, a tied classifier included."""
        return {p.prefix + weight.name: weight for p in self.parts for weight in p.graph.weights}

    def shapes(self, *roles: Role) -> dict[str, tuple[int, ...]]:
        """The tensors of these roles, or all."""
        return {n: w.shape for n, w in self.weights.items() if not roles or w.role in roles}

    @cached_property
    def block_weights(self) -> int:
        """How many weights the matrices of the largest block have."""
        return max(sum(m.shape[0] * m.shape[1] for m in p.graph.matrices) for p in self.blocks)

    @cached_property
    def widest(self) -> int:
        """The most columns of any matrix."""
        return max(columns for _, columns in self.shapes("matrix").values())

    @cached_property
    def windows_used(self) -> list[int]:
        return sorted({node.window for p in self.parts for node in p.graph.nodes if node.window})


class Weights(Protocol):
    """Lazy tensors by canonical name, as the graph's operations take them."""

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        """A new, writable float32 array of those rows. Safe to call from several threads."""
        ...
