"""What a runtime offers to a program, and ExecuTorch's stock packages described that way."""

from dataclasses import dataclass

from edgemake.inspection.libraries import BACKENDS, KERNELS, is_built_in, kernel_library


@dataclass(frozen=True)
class Profile:
    """None means that a fact is unknown, and so cannot be checked."""

    name: str
    basis: str  # how all this is known
    platform: str | None = None  # "android", "ios" or "host"
    backends: frozenset[str] = frozenset()
    kernels: frozenset[str] = frozenset()  # whole libraries
    operators: frozenset[str] = frozenset()  # single ones, beside those
    scanned: bool = False  # then `operators` has the runtime's built-in ones too
    qnn_libraries: frozenset[str] | None = None
    qnn_version: str | None = None
    soc: str | None = None
    ios: int | None = None
    memory_mb: float | None = None
    react_native: bool = False

    def has_backend(self, backend: str) -> bool:
        return backend in self.backends

    def has_operator(self, operator: str) -> bool:
        library = kernel_library(operator)
        return (
            operator in self.operators
            or (is_built_in(operator) and not self.scanned)
            or library in self.kernels
            or (library == "portable" and "optimized" in self.kernels)
        )


_FROM_SOURCE = "read from ExecuTorch's build files, not run on a phone"


def _android(flavor: str = "") -> Profile:
    artifacts = {"executorch-android", f"executorch-android{flavor}"}
    return Profile(
        f"android{flavor}",
        f"org.pytorch:executorch-android{flavor}, {_FROM_SOURCE}",
        "android",
        frozenset(name for name, library in BACKENDS.items() if library.android in artifacts),
        frozenset(name for name, library in KERNELS.items() if library.android),
    )


_IOS = Profile(
    "ios",
    f"the Swift package with every product linked, {_FROM_SOURCE}",
    "ios",
    frozenset(name for name, library in BACKENDS.items() if library.ios),
    frozenset(name for name, library in KERNELS.items() if library.ios),
)


def _react_native(platform: str | None, *backends: str) -> Profile:
    """Without a platform, what it has on both."""
    return Profile(
        "-".join(filter(None, ("react-native", platform))),
        "react-native-executorch 0.10 with its default backends, read from its source, not run",
        platform,
        frozenset({"XnnpackBackend", *backends}),
        frozenset({"optimized", "quantized", "llm"}),
        react_native=True,
    )


_PROFILES = (
    *map(_android, ("", "-qnn", "-vulkan")),
    _IOS,
    _react_native(None),
    _react_native("android", "VulkanBackend"),
    _react_native("ios", "CoreMLBackend", "MLXBackend"),
)
STOCK = {each.name: each for each in _PROFILES}
