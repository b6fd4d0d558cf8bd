"""Which library gives an app each backend and each operator, and what each platform calls it."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from edgemake.formats.pte import wheel


@dataclass(frozen=True)
class Library:
    """`android` is the stock Maven artifact that has it, and `ios` the Swift package's product."""

    name: str
    cmake: str | None = None
    android: str | None = None
    ios: str | None = None


_ANDROID = "executorch-android"
# By the id that a program gives. `name` is edgemake's own word for it.
BACKENDS = {
    "XnnpackBackend": Library("xnnpack", "xnnpack_backend", _ANDROID, "backend_xnnpack"),
    "QnnBackend": Library("qnn", "qnn_executorch_backend", f"{_ANDROID}-qnn"),
    "VulkanBackend": Library("vulkan", "vulkan_backend", f"{_ANDROID}-vulkan"),
    "CoreMLBackend": Library("coreml", "coremldelegate", ios="backend_coreml"),
    "MPSBackend": Library("mps", "mpsdelegate"),
    "OpenvinoBackend": Library("openvino", "openvino_backend"),
    "NeuropilotBackend": Library("mediatek", "neuron_backend"),
    "EnnBackend": Library("exynos", "enn_backend"),
    "CudaBackend": Library("cuda", "aoti_cuda_backend"),
    "MetalBackend": Library("metal", "metal_backend"),
    "MLXBackend": Library("mlx", "mlxdelegate", ios="backend_mlx"),
    "VgfBackend": Library("vgf", "vgf_backend"),
}
BACKEND_IDS = {library.name: backend for backend, library in BACKENDS.items()}

# The optimized library has every portable operator, and an app links only one of the two.
KERNELS = {
    "portable": Library("portable", "portable_ops_lib", _ANDROID, "kernels_optimized"),
    "optimized": Library(
        "optimized", "optimized_native_cpu_ops_lib", _ANDROID, "kernels_optimized"
    ),
    "quantized": Library("quantized", "quantized_ops_lib", _ANDROID, "kernels_quantized"),
    "llm": Library("llm", "custom_ops", _ANDROID, "kernels_llm"),
    "torchao": Library("torchao", "torchao_ops_executorch", ios="kernels_torchao"),
}
_LISTS = {"portable": "kernels/portable/functions.yaml", "quantized": "kernels/quantized/*.yaml"}
_UNLISTED = {
    "optimized": "aten::_fft_c2r.out aten::_fft_r2c.out aten::linear.out",
    "llm": "llama::custom_sdpa.out llama::custom_quantized_sdpa.out llama::sdpa_with_kv_cache.out "
    "llama::update_cache.out llama::update_cache_with_indices.out llama::fallback.out "
    "llama::fast_hadamard_transform.out llama::quantized_moe_ffn.out "
    "llama::gated_delta_rule.out llama::channelwise_gated_delta_rule.out",
}
_BUILT_IN = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")


@functools.cache
def _libraries_by_operator() -> dict[str, str]:
    found = {name: library for library, names in _UNLISTED.items() for name in names.split()}
    for library, pattern in _LISTS.items():
        text = wheel.wheel_file(pattern).read_text()
        for name in re.findall(r"^- (?:op|func): ([\w:.]+)", text, re.MULTILINE):
            found[name if "::" in name else f"aten::{name}"] = library
    return found


def is_built_in(operator: str) -> bool:
    """Whether it is one of the few that the runtime itself registers."""
    return operator.startswith(_BUILT_IN)


def kernel_library(operator: str) -> str | None:
    """The smallest of ExecuTorch's libraries that has the operator, if any does."""
    if operator.startswith("torchao::"):
        return "torchao"
    return _libraries_by_operator().get(operator)


def backend_library(backend: str) -> Library:
    return BACKENDS.get(backend, Library(backend))


def needed_libraries(backends: Iterable[str], operators: Iterable[str]) -> dict[str, Library]:
    """What an app must link beside the runtime, by what it is for."""
    found = {backend: backend_library(backend) for backend in backends}
    called = sorted(operator for operator in operators if not is_built_in(operator))
    kernels = set(map(kernel_library, called))
    if "optimized" in kernels:
        kernels.discard("portable")
    found |= {f"{name} kernels": KERNELS[name] for name in KERNELS if name in kernels}
    return found | {name: Library(name) for name in called if not kernel_library(name)}
