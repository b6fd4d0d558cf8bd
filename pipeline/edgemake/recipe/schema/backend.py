"""The `backend` section for ExecuTorch's CPU targets and the flat-file runners."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class CpuOptions:
    name: Literal["xnnpack", "portable"] = doc("The backend.", "xnnpack")
    kv_cache_bits: Literal[8, 16, 32] | None = doc(
        "The KV cache's type: int8, fp16 or fp32. With null, a quantized text model gets fp16 if "
        "no text can overflow it, and otherwise fp32.",
        None,
    )
    decode_path: bool = doc(
        "On xnnpack, add faster attention, and faster code for calls with a single token.", True
    )


@dataclass(frozen=True)
class Llama2cOptions:
    name: Literal["llama2c"] = doc("The backend.", "llama2c")
    version: Literal[0, 1, 2] | None = doc(
        "The version of the file format. With null, a float file gets 0 and a q8_0 file gets 2.",
        None,
    )
    allow_constants: tuple[Literal["rope_theta", "norm_eps", "bos_id", "eos_ids"], ...] = doc(
        "The constants that you will edit in run.c, such as rope_theta. A model may then have "
        "other values for them.",
        (),
    )


@dataclass(frozen=True)
class Llama2rsOptions:
    name: Literal["llama2rs"] = doc("The backend.", "llama2rs")
    allow_constants: tuple[Literal["rope_theta"], ...] = doc(
        "The constants that you will edit in llama2.rs, such as rope_theta. A model may then have "
        "other values for them.",
        (),
    )


FlatFileOptions = Llama2cOptions | Llama2rsOptions


@dataclass(frozen=True)
class PluginOptions:
    """The section of a plugin's backend. Its `Options` is a subclass, with keys of its own."""

    name: str
