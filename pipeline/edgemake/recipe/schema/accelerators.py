"""The `backend` section for GPUs and NPUs."""

from dataclasses import dataclass
from typing import Literal

from edgemake.recipe.schema.fields import doc

_SHARD = "The largest size of one shard's weights, in 10^6 bytes. A layer is never split between "
"shards."


@dataclass(frozen=True)
class QnnOptions:
    name: Literal["qnn"] = doc("The backend.", "qnn")
    soc: str | None = doc("A chip such as SM8550, or a phone such as galaxy-s23.", None)
    shard_mb: float = doc(_SHARD, 128.0, minimum=0)


@dataclass(frozen=True)
class CoremlOptions:
    name: Literal["coreml"] = doc("The backend.", "coreml")
    compute_units: Literal["all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"] = doc(
        "What Core ML may use. It chooses among them on the device.", "all"
    )
    minimum_os: Literal["ios17", "ios18", "ios26"] = doc(
        "The oldest iOS that must run the file. The three values also stand for macOS 14, 15 and "
        "26.",
        "ios18",
    )
    shard_mb: float = doc(_SHARD, 256.0, minimum=0)


@dataclass(frozen=True)
class VulkanOptions:
    name: Literal["vulkan"] = doc("The backend.", "vulkan")


@dataclass(frozen=True)
class OpenvinoOptions:
    name: Literal["openvino"] = doc("The backend.", "openvino")
    shard_mb: float = doc(_SHARD, 256.0, minimum=0)


AcceleratorOptions = QnnOptions | CoremlOptions | VulkanOptions | OpenvinoOptions
