"""What a backend is asked to build, and the steps that it may build on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemake.engine.step import File, Input, Step
from edgemake.formats.discover import KEPT_IDS
from edgemake.graph.layout import Int8Inputs, Layout
from edgemake.graph.spec import ModelSpec
from edgemake.quant.schemes import int8_inputs
from edgemake.recipe.schema import BackendOptions, Export
from edgemake.recipe.schema.backend import CpuOptions


@dataclass(frozen=True)
class Target:
    """What to build, with every default resolved."""

    spec: ModelSpec
    scheme: str
    layout: Layout
    export: Export
    options: BackendOptions
    bos_id: int | None
    eos_ids: tuple[int, ...]
    extra: Mapping[str, Any]
    tokenizer_kind: str | None  # "huggingface", "sentencepiece", "tiktoken" or "llama2c"
    memory: int | None = None  # bytes that running the file may take on the build machine

    @property
    def cache_bits(self) -> int | None:
        """None for a cache of the file's float type."""
        bits = self.options.kv_cache_bits if isinstance(self.options, CpuOptions) else None
        return None if bits == 32 else bits

    @property
    def int8_inputs(self) -> Int8Inputs:
        return int8_inputs(self.scheme, self.layout)


@dataclass(frozen=True)
class Uncut:
    """The model that a file with a cut vocabulary is scored against, as its source has it."""

    spec: ModelSpec
    weights: Mapping[str, File]
    tokenizer: Step
    kept: File

    @property
    def reordered(self) -> dict[str, File]:
        """Its weights, which then take the file's ids. See `Kept.order`."""
        return {**self.weights, KEPT_IDS: self.kept}


@dataclass(frozen=True)
class Upstream:
    """Steps that a backend may build on. One that it does not use never runs."""

    weights: Input  # the float checkpoint; open either with `open_tensors`
    tensors: Input  # the weights in the target's layout
    tokenizer: Step | None  # the tokenizer's files, as shipped
    reference: Step  # what `tensors` should compute; see `verify.steps`
    calibration: Step  # tokens.npy, int64 [windows, length]
    uncut: Uncut | None = None  # with export.vocabulary, whose tokens alone the others have
