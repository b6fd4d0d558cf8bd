"""What the stages of the exported route are given. Planning imports this, so it has no torch."""

from dataclasses import dataclass
from typing import Any

from edgemake.families.common.pooled import Dense
from edgemake.formats.arrays import TensorSpec
from edgemake.formats.picture import PictureSettings
from edgemake.plugins.code import Code
from edgemake.recipe.schema import BackendOptions
from edgemake.recipe.schema.quant import Rule, Table

PROGRAM, SAMPLES, MODEL = "program.pt2", "samples.npz", "model.pte"


@dataclass(frozen=True)
class Network:
    """How the float model is made from the source's weights.

    It is transformers' class `architecture`, or what the function `builder` of `code` returns.
    With neither, the source is a .pt2.
    """

    inputs: tuple[TensorSpec, ...]
    architecture: str = ""
    code: Code | None = None
    builder: str = ""
    config: str = "{}"  # JSON: transformers' config, or the builder's arguments
    outputs: tuple[str, ...] = ()  # the fields of the model's result; none means all
    mean: tuple[float, ...] = ()  # of a picture's channels
    std: tuple[float, ...] = ()
    bgr: bool = False
    pooling: str = ""  # of the tokens' states, by sentence-transformers' name
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    width: int | None = None  # how many of an embedding's first values are kept
    sigmoid: bool = False
    padded: bool = False  # the model computes every text at the largest length


@dataclass(frozen=True)
class Calibrate:
    inputs: tuple[TensorSpec, ...]
    picture: PictureSettings | None


@dataclass(frozen=True)
class Quantize:
    inputs: tuple[TensorSpec, ...]
    scheme: str
    method: str
    group_size: int | None
    embedding: Table
    rules: tuple[Rule, ...]
    backend: str
    chip: str | None = None  # Qualcomm's, whose own quantizer then takes the model


@dataclass(frozen=True)
class Lower:
    inputs: tuple[TensorSpec, ...]
    backend: BackendOptions
    dtype: str
    quantized: bool
    constants: dict[str, Any]
    labels: int = 0  # if not 0, the last axis of the first output has one for each
    cpu: tuple[str, ...] = ()  # the instruction sets, for a backend that compiles for this CPU
