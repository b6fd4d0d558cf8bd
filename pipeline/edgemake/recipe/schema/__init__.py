"""The typed form of a recipe. A key's comment in the JSON Schema comes from `doc`."""

from dataclasses import dataclass
from typing import Any, Literal

from edgemake.recipe.schema.accelerators import AcceleratorOptions
from edgemake.recipe.schema.backend import CpuOptions, FlatFileOptions
from edgemake.recipe.schema.evaluation import Eval, Gates
from edgemake.recipe.schema.fields import doc
from edgemake.recipe.schema.quant import Quant
from edgemake.recipe.schema.source import Source

# Told apart by `name`.
BackendOptions = CpuOptions | FlatFileOptions | AcceleratorOptions


@dataclass(frozen=True)
class Launcher:
    name: Literal["local", "ray"] = doc("Local processes, or a Ray cluster.", "local")
    workers: int | None = doc("Stages at once; null follows the cores.", None, minimum=1)
    memory_gb: float | None = doc("Memory for stages; null takes what is free.", None, minimum=0)
    address: str | None = doc("The Ray cluster's address; null finds a running one.", None)


@dataclass(frozen=True)
class Store:
    shared: str | None = doc("A folder or s3:// URL.", None, path=True)


@dataclass(frozen=True)
class Sweep:
    over: dict[str, Any] = doc("Keys or groups, each with a list or a sweep expression.", dict)
    where: tuple[str, ...] = doc("What the chosen point must meet, such as size_mb<=100.", ())
    best: str = doc("The metric to choose by.", "kl")
    speed_runs: int = doc(
        "How many times to time each point. On a device the default is 3.", 1, minimum=0
    )
    device: str | None = doc("Time the points on this device: ssh://HOST or adb://SERIAL.", None)
    sensitivity: int = doc("How many points to measure layer by layer.", 1, minimum=0)
    max_points: int = doc("A larger sweep is refused.", 2000, minimum=1)


@dataclass(frozen=True)
class Vocabulary:
    scripts: tuple[str, ...] = doc("Keep the tokens of these Unicode scripts, such as Latin.", ())
    text: str | None = doc("Keep the tokens of this plain text or JSONL.", None, path=True)
    common: int = doc(
        "Keep so many of the first tokens, which are the most frequent.", 0, minimum=0
    )


@dataclass(frozen=True)
class Export:
    context_length: int = doc("Most tokens in a text, and so in the KV cache.", 1024, minimum=2)
    dtype: Literal["fp32", "fp16", "bf16"] = doc("Type of activations and float weights.", "fp32")
    dynamic_shape: bool = doc("Take many tokens a call; false takes exactly one.", True)
    prefill_chunk: int | None = doc(
        "Most tokens in one call; null lets the backend choose.", None, minimum=1
    )
    logits: Literal["last", "all"] = doc("Positions whose logits a call returns.", "last")
    link: bool = doc("Compile each part once and link; false lowers the whole model.", True)
    external_weights: bool = doc("Put the weights in model.ptd, beside the program.", False)
    min_runtime: str | None = doc(
        "The oldest ExecuTorch that must run the file, such as 1.2.", None
    )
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
    enabled: bool = doc("Run and check the file before writing the artifact.", True)
    arm: bool = doc("Also run the file on ARM64, emulated if need be.", False)
    device: str | None = doc("Also run the file on this device: ssh://HOST or adb://SERIAL.", None)


@dataclass(frozen=True)
class Recipe:
    plugins: tuple[str, ...] = doc("Python files of the project, or entry points.", (), path=True)
    task: str | None = doc("What the model does, where the checkpoint doesn't say.", None)
    source: Source = doc("Where the checkpoint is.", Source)
    params: dict[str, Any] = doc(
        "Settings that overrule the checkpoint's config, such as rope_theta.", dict
    )
    quant: Quant = doc("How weights are quantized.", Quant)
    backend: BackendOptions = doc("The library that runs the model on the device.", CpuOptions)
    export: Export = doc("The file's inputs, outputs and layout.", Export)
    metadata: Metadata = doc("What the app reads from the program.", Metadata)
    verify: Verify = doc("How the file is checked.", Verify)
    eval: Eval = doc("Measuring quality during the build.", Eval)
    gates: Gates = doc("Limits that fail the build.", Gates)
    targets: dict[str, Any] = doc("Several files, each with the keys in which it differs.", dict)
    launcher: Launcher = doc("Where stages run.", Launcher)
    store: Store = doc("A store shared with other machines.", Store)
    sweep: Sweep = doc("What `edgemake sweep` varies, and how it chooses.", Sweep)
