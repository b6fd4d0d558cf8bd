"""The `backend` section for ExecuTorch's CPU targets and the flat-file runners."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class CpuOptions:
    name: Literal["xnnpack", "portable"] = doc("The backend.", "xnnpack")
    kv_cache_bits: Literal[8, 16, 32] | None = doc(
        "A KV cache of int8, fp16 or fp32. null is fp16 in a quantized text model that it fits.",
        None,
    )
    decode_path: bool = doc("On xnnpack, one-token calls get faster code of their own.", True)


@dataclass(frozen=True)
class Llama2cOptions:
    name: Literal["llama2c"] = doc("The backend.", "llama2c")
    version: Literal[0, 1, 2] | None = doc("File version; null is 0 for float, 2 for q8_0.", None)
    allow_constants: tuple[Literal["rope_theta", "norm_eps", "bos_id", "eos_ids"], ...] = doc(
        "Constants that you will change in run.c, so the model may differ in them.", ()
    )


@dataclass(frozen=True)
class Llama2rsOptions:
    name: Literal["llama2rs"] = doc("The backend.", "llama2rs")
    allow_constants: tuple[Literal["rope_theta"], ...] = doc(
        "Constants that you will change in llama2.rs, so the model may differ in them.", ()
    )


FlatFileOptions = Llama2cOptions | Llama2rsOptions


@dataclass(frozen=True)
class PluginOptions:
    """The section of a plugin's backend. Its `Options` is a subclass, with keys of its own."""

    name: str
