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
    name: Literal["local", "ray"] = doc(
        "Whether stages run in local processes or on a Ray cluster.", "local"
    )
    workers: int | None = doc(
        "How many stages run at once. With null, it is the number of cores.", None, minimum=1
    )
    memory_gb: float | None = doc(
        "The memory for all running stages. With null, it is the memory that is free.",
        None,
        minimum=0,
    )
    address: str | None = doc(
        "The Ray cluster's address. With null, edgemake looks for a running cluster.", None
    )


@dataclass(frozen=True)
class Store:
    shared: str | None = doc("The shared store's folder or s3:// URL.", None, path=True)


@dataclass(frozen=True)
class Sweep:
    over: dict[str, Any] = doc(
        "The keys or groups to vary, each with a list of values or an expression such as "
        "range(32,97,32).",
        dict,
    )
    where: tuple[str, ...] = doc(
        "The limits that the chosen point must meet, such as size_mb<=100.", ()
    )
    best: str = doc("The metric to choose by.", "kl")
    speed_runs: int = doc(
        "How many times to time each point. On a device the default is 3.", 1, minimum=0
    )
    device: str | None = doc("Time the points on this device: ssh://HOST or adb://SERIAL.", None)
    sensitivity: int = doc(
        "For this many of the best points, also measure how much each layer loses.", 1, minimum=0
    )
    max_points: int = doc("A sweep with more points than this is refused.", 2000, minimum=1)


@dataclass(frozen=True)
class Vocabulary:
    scripts: tuple[str, ...] = doc("Keep the tokens of these Unicode scripts, such as Latin.", ())
    text: str | None = doc(
        "Keep the tokens that occur in this file of plain text or JSONL.", None, path=True
    )
    common: int = doc(
        "Keep this many of the tokenizer's first tokens, which are the most frequent ones.",
        0,
        minimum=0,
    )


@dataclass(frozen=True)
class Export:
    context_length: int = doc(
        "The most tokens that a text may have. For a chat, this covers all the prompts and "
        "replies.",
        1024,
        minimum=2,
    )
    dtype: Literal["fp32", "fp16", "bf16"] = doc(
        "The type of the activations, and of the weights that stay float.", "fp32"
    )
    dynamic_shape: bool = doc(
        "Let a call take any number of tokens. With false, a text generator takes exactly one.",
        True,
    )
    prefill_chunk: int | None = doc(
        "The most tokens in one call. With null, the backend chooses.", None, minimum=1
    )
    logits: Literal["last", "all"] = doc(
        "Whether a call returns the logits of only its last token, or of all its tokens.", "last"
    )
    link: bool = doc(
        "Compile each distinct layer once, and link the weights in. With false, ExecuTorch's "
        "compiler lowers the whole model, which takes minutes.",
        True,
    )
    external_weights: bool = doc("Put the weights in model.ptd, beside the program.", False)
    min_runtime: str | None = doc(
        "The oldest ExecuTorch that must run the file, such as 1.2.", None
    )
    route: Literal["auto", "family", "exported"] = doc(
        "Whether to build through a family or through torch.export. auto takes the family if the "
        "model has one.",
        "auto",
    )
    shapes: dict[str, Any] = doc(
        "The shape of each input of your own module. An axis is a length, or a range such as "
        "1..512.",
        dict,
    )
    vocabulary: Vocabulary = doc("Which tokens to keep. By default all are kept.", Vocabulary)


@dataclass(frozen=True)
class Metadata:
    bos_id: int | None = doc(
        "The id of the token that begins a text. With null, it is read from the checkpoint.",
        None,
        minimum=0,
    )
    eos_ids: tuple[int, ...] | None = doc(
        "The ids of the tokens that end a text. With null, they are read from the checkpoint.", None
    )
    extra: dict[str, Any] = doc(
        "Values of your own. Each becomes a constant method of the file, which the app can call.",
        dict,
    )


@dataclass(frozen=True)
class Verify:
    enabled: bool = doc("Run and check the file before writing the artifact.", True)
    arm: bool = doc("Also run the file on ARM64, emulated if need be.", False)
    device: str | None = doc("Also run the file on this device: ssh://HOST or adb://SERIAL.", None)


@dataclass(frozen=True)
class Recipe:
    plugins: tuple[str, ...] = doc(
        "The plugins to use: Python files of the project, or the names of installed entry points.",
        (),
        path=True,
    )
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
    targets: dict[str, Any] = doc(
        "Builds several files from one checkpoint. Each target has a name, and the keys in which "
        "it differs from the recipe.",
        dict,
    )
    launcher: Launcher = doc("Where stages run.", Launcher)
    store: Store = doc("A store shared with other machines.", Store)
    sweep: Sweep = doc("What `edgemake sweep` varies, and how it chooses.", Sweep)
