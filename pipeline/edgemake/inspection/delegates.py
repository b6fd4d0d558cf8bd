"""What each backend wrote into its delegates: settings, and the names of the weights it needs.

Only headers and graphs are read, never weights.
"""

import json
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from edgemake.formats.pte.flatbuffer import Buffer, Malformed, Table, window
from edgemake.formats.pte.outline import Delegate
from edgemake.inspection.codes import Code, Failure

# QcomChipset, in ExecuTorch's qc_compiler_spec.fbs.
CHIPS = {
    **{30: "SM8350", 36: "SM8450", 42: "SM8475", 43: "SM8550", 57: "SM8650", 68: "SM8635"},
    **{69: "SM8750", 70: "SM7675", 87: "SM8850", 97: "SM8845", 60: "SC8380XP", 88: "SC8480XP"},
    **{39: "SA8295", 52: "SA8255", 62: "SA8540", 72: "SA8797", 77: "QCS9100", 93: "QCM6490"},
    **{45: "SXR1230P", 53: "SXR2230P", 75: "SXR2330P", 46: "SSG2115P", 58: "SSG2125P"},
    **{95: "SAR2230P", 96: "SW6100"},
}
QNN_VERSION = re.compile(rb"v(\d\.\d{1,3}\.\d{1,3})\.\d{12}")
_QNN_PROCESSORS = {1: "gpu", 2: "htp", 3: "dsp", 4: "lpai"}
_IOS_BY_TARGET = {"4": 13, "5": 14, "6": 15, "7": 16, "8": 17, "9": 18, "10": 26}
_RECOPY = "copy the file again; if it is intact, export it with the app's ExecuTorch version"


@dataclass(frozen=True)
class Contents:
    """`keys` has the size of each named weight. `fault` is why the backend would refuse it."""

    settings: dict[str, Any]
    keys: dict[str, int] = field(default_factory=dict)
    fault: Failure | None = None


def read_contents(descriptor: int, delegate: Delegate) -> Contents:
    read, code = _READERS.get(delegate.backend, (None, None))
    try:
        return read(descriptor, delegate) if read else Contents(_plain_settings(delegate))
    except Malformed as error:
        cause = f"a delegate for {delegate.backend} is damaged or too new: {error}"
        return Contents(
            _plain_settings(delegate), fault=Failure(error.code or code, cause, _RECOPY)
        )


def _plain_settings(delegate: Delegate) -> dict[str, Any]:
    def plain(value: bytes) -> str | int:
        if re.fullmatch(rb"[ -~]{0,200}", value):
            return value.decode()
        if len(value) in (1, 4, 8):
            return int.from_bytes(value, "little")
        return f"{len(value):,} bytes"

    return {key: plain(value) for key, value in delegate.settings.items()}


def _start(descriptor: int, delegate: Delegate, size: int) -> bytes:
    return os.pread(descriptor, min(size, delegate.size), delegate.offset if delegate.size else 0)


def _graph_keys(
    descriptor: int, delegate: Delegate, magic: bytes, formats: tuple[bytes, ...], constants: int
) -> dict[str, int]:
    """XNNPACK and Vulkan both write a header, a flatbuffer with a list of constants, and data."""
    head, start, size = _start(descriptor, delegate, 30), 0, delegate.size
    if len(head) < 30:
        raise Malformed(f"it has only {len(head)} bytes", Code.InvalidArgument)
    if head[4:8] == magic:
        start, size, data_start, data_size = struct.unpack_from("<IIIQ", head, 10)
        if size < 8 or not start + size <= data_start <= delegate.size - data_size:
            raise Malformed("its header does not fit its size", Code.InvalidArgument)
    found = os.pread(descriptor, 4, delegate.offset + start + 4)
    if found not in formats:
        known = " or ".join(name.decode() for name in formats)
        raise Malformed(f"its format is {repr(found)[1:]}, not {known}")
    with window(descriptor, delegate.offset + start, size) as buffer:
        entries = buffer.root().tables(constants)
        return {key: entry.scalar(1, "Q") for entry in entries if (key := entry.string(2))}


def _xnnpack(descriptor: int, delegate: Delegate) -> Contents:
    keys = _graph_keys(descriptor, delegate, b"XH00", (b"XN00", b"XN01"), 8)
    return Contents(_plain_settings(delegate), keys)


def _vulkan(descriptor: int, delegate: Delegate) -> Contents:
    keys = _graph_keys(descriptor, delegate, b"VH00", (b"VK00",), 5)
    return Contents(_plain_settings(delegate), keys)


def _qnn_target(soc: Table | None) -> tuple[str, int]:
    if soc is None:
        raise Malformed("it names no chip")
    model, htp = soc.scalar(0, "i"), soc.table(1)
    return CHIPS.get(model, f"chip {model}"), htp.scalar(0, "i") if htp else 0


def _qnn(descriptor: int, delegate: Delegate) -> Contents:
    spec = delegate.settings.get("qnn_compile_spec", b"")
    options = Buffer(spec, len(spec)).root()
    several = options.table(13)
    socs = [target.table(0) for target in several.tables(0)] if several else []
    targets = [_qnn_target(soc) for soc in socs or [options.table(0)]]
    backend = options.table(1)
    settings: dict[str, Any] = {
        "soc": [chip for chip, _ in targets],
        "hexagon": [f"v{number}" for number in sorted({n for _, n in targets if n})],
        "processor": _QNN_PROCESSORS.get(backend.scalar(0, "i"), "unknown") if backend else "htp",
    }
    if htp := backend and backend.table(1):
        settings["precision"] = "fp16" if htp.scalar(2, "i") else "quantized"
    if options.scalar(4, "?"):
        settings["compiled_on_device"] = True
    if found := QNN_VERSION.search(_start(descriptor, delegate, 1 << 16)):
        settings["qnn_version"] = found[1].decode()
    return Contents(settings)


def qnn_libraries(settings: dict[str, Any], hexagon: str | None = None) -> list[str]:
    """Qualcomm's libraries that a phone needs for a delegate: for its Hexagon, or for `hexagon`."""
    names = [settings["processor"].capitalize(), "System"]
    if settings["processor"] == "htp":
        versions = [hexagon] if hexagon else settings["hexagon"]
        names += [f"Htp{each.upper()}{end}" for each in versions for end in ("Stub", "Skel")]
        names += ["HtpPrepare"] * settings.get("compiled_on_device", False)
    return [f"libQnn{name}.so" for name in names]


def _coreml(descriptor: int, delegate: Delegate) -> Contents:
    settings = _plain_settings(delegate)
    if "compute_units" in settings:  # Core ML may still place any operation on the CPU
        settings["compute_units_requested"] = settings.pop("compute_units")
    if version := _IOS_BY_TARGET.get(settings.get("min_deployment_target", "")):
        del settings["min_deployment_target"]
        settings["minimum_ios"] = version
    start = _start(descriptor, delegate, 4096)
    if not start.startswith(b"CMJR"):
        return Contents(settings)
    try:
        return Contents(settings, {str(json.loads(start[4:])["key"]): 0})
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Malformed("it does not name its model") from None


def _openvino(descriptor: int, delegate: Delegate) -> Contents:
    settings = _plain_settings(delegate)
    if found := re.search(rb"ov=([\d.]+)", _start(descriptor, delegate, 256)):
        settings["openvino_version"] = found[1].decode()
    return Contents(settings)


# With the code that each backend gives for damage.
_READERS: dict[str, tuple[Callable[[int, Delegate], Contents], Code | None]] = {
    "XnnpackBackend": (_xnnpack, Code.DelegateInvalidCompatibility),
    "VulkanBackend": (_vulkan, Code.DelegateInvalidCompatibility),
    "QnnBackend": (_qnn, None),
    "CoreMLBackend": (_coreml, Code.InvalidProgram),
    "OpenvinoBackend": (_openvino, None),
}
