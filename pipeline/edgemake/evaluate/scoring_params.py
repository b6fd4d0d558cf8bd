"""The arguments of the scoring stages, apart from them so that planning imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from edgemake.graph.layout import Int8Inputs
from edgemake.graph.spec import ModelSpec


@dataclass(frozen=True)
class FloatModel:
    spec: ModelSpec
    rope_context: int | None  # the file's context, if that changes the maths

    @classmethod
    def at(cls, spec: ModelSpec, context_length: int) -> Self:
        return cls(spec, context_length if spec.for_context(1) != spec.for_context(2**31) else None)

    @property
    def as_trained(self) -> Self:
        """It follows each text's length, as in transformers, whatever context the file has."""
        return replace(self, rope_context=None)


@dataclass(frozen=True)
class Scoring:
    vocab_size: int
    model: FloatModel | None  # None: perplexity alone
    twin: bool = False
    constants: dict[str, Any] | None = None  # of a .bin that is not a link stage's output
    int8_activations: Int8Inputs = ()  # when tensors are scored in place of a file
    last_only: bool = False  # each whole window gives one score, for its last token
    file: str | None = None  # an adapter's, in place of the model

    def built(self, results: Mapping[str, Mapping[str, Any]]) -> Self:
        """With the constants that the link stage among a job's inputs gave."""
        runtime = results.get("model", {}).get("runtime", {})
        return replace(self, constants=self.constants or runtime.get("constants"))


@dataclass(frozen=True)
class Answering:
    scoring: Scoring
    eos_ids: tuple[int, ...]
    context_length: int  # 0 for the float model, which takes what the examples need


@dataclass(frozen=True)
class Harness:
    """`wanted` and `folder` are a `Suite`'s."""

    scoring: Scoring
    wanted: tuple[str, ...]
    folder: str
    limit: int | None
    context_length: int
    bos_id: int | None
    eos_ids: tuple[int, ...]


@dataclass(frozen=True)
class Timing:
    """A speed belongs to the kind of machine that measured it."""

    processor: str
    cores: int | None
    constants: dict[str, Any] | None = None  # as in `Scoring`
    moment: int | None = None  # makes the key new, for a figure that must be measured now
