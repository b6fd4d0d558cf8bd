"""The `quant` section of a recipe."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class Table:
    bits: Literal[4, 8, 16, 32] | None = doc(
        "Bits for each weight. 16 and 32 mean the float type of export.dtype.", None
    )
    group_size: int | None = doc("Weights that share a scale.", None, minimum=1)


@dataclass(frozen=True)
class Rule:
    match: str = doc("A glob over tensor names, such as layers.*.down.", "")
    bits: Literal[4, 8, 16, 32] | None = doc("Width of the tensors that match.", None)
    group_size: int | None = doc("Group size of the tensors that match.", None, minimum=1)


@dataclass(frozen=True)
class Calibration:
    text: str | None = doc(
        "Plain text or JSONL; null lets the model write the text.", None, path=True
    )
    tokens: int = doc("How many tokens to calibrate on.", 16384, minimum=2)
    seed: int = doc("Seed of the generated text.", 0, minimum=0)


@dataclass(frozen=True)
class Quant:
    scheme: Literal[
        "auto",
        "none",
        "8da8w",
        "8da4w",
        "qc4w",
        "8a8w",
        "4w",
        "8w",
        "16a8w",
        "16a4w",
        "q8_0",
        "gptq4",
    ] = doc("Widths of activations and weights. A group of conf/quant sets it.", "none")
    group_size: int | None = doc("Weights of a row that share a scale.", None, minimum=1)
    method: Literal["rtn", "mse", "gptq", "guided"] | str = doc(
        "How scales and integers are chosen. gptq and guided calibrate; plugins add more.", "rtn"
    )
    embedding: Table = doc("The embedding table; float unless stated.", Table)
    classifier: Table = doc(
        "The LM head. Unless stated, it follows a tied embedding, or else the blocks.", Table
    )
    rules: tuple[Rule, ...] = doc("Widths by tensor name. A later rule wins.", ())
    outlier_columns: int | None = doc(
        "Columns that get 8 bits and an activation range of their own; 0 is none.", None, minimum=0
    )
    budget_mb: float | None = doc(
        "Largest file, in 10^6 bytes. Spare room goes to 8-bit columns.", None, minimum=0
    )
    budget_share: float | None = doc(
        "Without budget_mb, how much the file may grow for 8-bit columns: 0.1 is a tenth.",
        None,
        minimum=0,
    )
    calibration: Calibration = doc("Text for the methods that need it.", Calibration)
    requantize: bool = doc("Allow quantizing a checkpoint that is quantized already.", False)
