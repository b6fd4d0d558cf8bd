"""The typed form of a recipe. A key's comment in the JSON Schema comes from `doc`."""

from dataclasses import dataclass
from typing import Any, Literal

from edgemake.recipe.schema.accelerators import AcceleratorOptions
from edgemake.recipe.schema.backend import CpuOptions, FlatFileOptions
from edgemake.recipe.schema.evaluation import Eval, Gates
from edgemake.recipe.schema.fields import doc
from edgemake.recipe.schema.launcher import Launcher, Store
from edgemake.recipe.schema.quant import Quant
from edgemake.recipe.schema.source import Source
from edgemake.recipe.schema.sweep import Sweep

# Told apart by `name`.
BackendOptions = CpuOptions | FlatFileOptions | AcceleratorOptions


@dataclass(frozen=True)
class Vocabulary:
    scripts: tuple[str, ...] = doc("Keep the tokens of these Unicode scripts, such as Latin.", ())
    text: str | None = doc("Keep the tokens of this plain text or JSONL.", None, path=True)


@dataclass(frozen=True)
class Export:
    context_length: int = doc("Positions that the KV cache holds.", 1024, minimum=2)
    dtype: Literal["fp32", "fp16", "bf16"] = doc("Type of activations and float weights.", "fp32")
    dynamic_shape: bool = doc("Take many tokens a call; false takes exactly one.", True)
    prefill_chunk: int | None = doc("Most tokens in one call; null picks it.", None, minimum=1)
    logits: Literal["last", "all"] = doc("Positions whose logits a call returns.", "last")
    link: bool = doc("Compile each part once and link; false lowers the whole model.", True)
    external_weights: bool = doc("Put the weights in model.ptd, beside the program.", False)
    min_runtime: str | None = doc("The oldest ExecuTorch that must run it, such as 1.2.", None)
    route: Literal["auto", "family", "exported"] = doc(
        "Build through a family, or through torch.export; auto takes a family if there is one.",
        "auto",
    )
    shapes: dict[str, Any] = doc("For each input, its axes: a length, or LEAST..MOST.", dict)
    vocabulary: Vocabulary = doc("The tokens to keep; by default all.", Vocabulary)


@dataclass(frozen=True)
class Metadata:
    bos_id: int | None = doc("Beginning-of-text id; null takes the checkpoint's.", None, minimum=0)
    eos_ids: tuple[int, ...] | None = doc("Ids that end a text; null takes the checkpoint's.", None)
    extra: dict[str, Any] = doc("More constant methods for the app to read.", dict)


@dataclass(frozen=True)
class Verify:
    enabled: bool = doc("Run the artifact before publishing it.", True)
    arm: bool = doc("Also run it on ARM64, emulated if need be.", False)
    device: str | None = doc("Also run it there: ssh://HOST or adb://SERIAL.", None)


@dataclass(frozen=True)
class Recipe:
    plugins: tuple[str, ...] = doc("Python files of the project, or entry points.", (), path=True)
    task: str | None = doc("What the model does, where the checkpoint doesn't say.", None)
    source: Source = doc("Where the checkpoint is.", Source)
    params: dict[str, Any] = doc("Model parameters in Meta's names, such as rope_theta.", dict)
    quant: Quant = doc("How weights are quantized.", Quant)
    backend: BackendOptions = doc("The target runtime.", CpuOptions)
    export: Export = doc("The program's signature.", Export)
    metadata: Metadata = doc("What the app reads from the program.", Metadata)
    verify: Verify = doc("The run that proves the artifact.", Verify)
    eval: Eval = doc("Measuring quality during the build.", Eval)
    gates: Gates = doc("Limits that fail the build.", Gates)
    targets: dict[str, Any] = doc("Several files, each with the keys in which it differs.", dict)
    launcher: Launcher = doc("Where stages run.", Launcher)
    store: Store = doc("A store shared with other machines.", Store)
    sweep: Sweep = doc("What `edgemake sweep` varies, and how it chooses.", Sweep)
