"""The `quant` section of a recipe."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class Table:
    bits: Literal[4, 8, 16, 32] | None = doc(
        "Bits for each weight. 16 and 32 mean the float type of export.dtype.", None
    )
    group_size: int | None = doc("How many weights of a row share one scale.", None, minimum=1)


@dataclass(frozen=True)
class Rule:
    match: str = doc("A glob over tensor names, such as layers.*.down.", "")
    bits: Literal[4, 8, 16, 32] | None = doc(
        "The bits for each weight of the tensors that match.", None
    )
    group_size: int | None = doc("The group size of the tensors that match.", None, minimum=1)


@dataclass(frozen=True)
class Calibration:
    text: str | None = doc(
        "A file of plain text or JSONL. With null, the model writes the text itself.",
        None,
        path=True,
    )
    tokens: int = doc("How many tokens to calibrate on.", 16384, minimum=2)
    seed: int = doc("The random seed for the text that the model writes.", 0, minimum=0)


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
    ] = doc(
        "The widths of the activations and the weights. Usually you choose it with quant=NAME, "
        "which also brings the scheme's usual settings.",
        "none",
    )
    group_size: int | None = doc("How many weights of a row share one scale.", None, minimum=1)
    method: Literal["rtn", "mse", "gptq", "guided"] | str = doc(
        "How the stored numbers are chosen. gptq and guided need calibration. A plugin can add "
        "other methods.",
        "rtn",
    )
    embedding: Table = doc(
        "The format of the embedding table. It stays float unless the scheme or the recipe gives "
        "it bits.",
        Table,
    )
    classifier: Table = doc(
        "The format of the LM head. By default, an LM head that is tied to the embedding may "
        "share that table, and any other is quantized as the layers are.",
        Table,
    )
    rules: tuple[Rule, ...] = doc(
        "Gives other widths to some tensors, by their names. A later rule wins over an earlier "
        "one.",
        (),
    )
    outlier_columns: int | None = doc(
        "How many of a matrix's columns get 8 bits and an activation range of their own. 0 turns "
        "this off, and null lets edgemake choose.",
        None,
        minimum=0,
    )
    budget_mb: float | None = doc(
        "The size that the file may have, in 10^6 bytes. edgemake spends the spare bytes on 8-bit "
        "weights where they help most.",
        None,
        minimum=0,
    )
    budget_share: float | None = doc(
        "A budget as a share: with 0.1, the file may grow by a tenth for 8-bit weights. budget_mb "
        "overrules it.",
        None,
        minimum=0,
    )
    calibration: Calibration = doc("The sample text for the methods that calibrate.", Calibration)
    requantize: bool = doc("Allow quantizing a checkpoint that is quantized already.", False)
