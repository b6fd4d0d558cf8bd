"""A profile from native code: an app, a library, or the ExecuTorch that is installed here.

Backends and kernels register under their names, so those names survive in a stripped binary.
Nothing is loaded or unpacked; the bytes stream past.
"""

import functools
import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import IO

from edgemake.errors import refuse
from edgemake.formats.pte import wheel
from edgemake.inspection.delegates import QNN_VERSION
from edgemake.inspection.libraries import BACKENDS
from edgemake.inspection.package import NATIVE_CODE
from edgemake.inspection.profile import Profile
from edgemake.runtime.vendor_libraries import missing_extra

_CHUNK, _OVERLAP = 4 << 20, 512
_MOST_BYTES, _MOST_NAMES = 4 << 30, 100_000
_ABIS = ("arm64-v8a", "armeabi-v7a", "x86_64", "x86")
_OPERATOR_END = re.compile(rb"::\w{1,96}(\.\w{1,96})?\0")
_BACKEND_END = re.compile(rb"Backend\0")
_WORD_END = re.compile(rb"\w*\Z")
# The linker may store a name as the tail of a longer one, such as the profiler's label for it.
_LABEL = "native_call_"


@dataclass
class _Names:
    backends: set[str] = field(default_factory=set)
    operators: set[str] = field(default_factory=set)
    qnn_libraries: set[str] = field(default_factory=set)
    qnn_version: str | None = None
    room: int = _MOST_BYTES

    def scan(self, name: str, stream: IO[bytes]) -> None:
        if name.startswith("libQnn"):
            self.qnn_libraries.add(name)
            if name != "libQnnHtp.so":
                return
        chunk = b""
        while fresh := stream.read(_CHUNK):
            self.room -= len(fresh)
            if self.room < 0 or len(self.operators) + len(self.backends) > _MOST_NAMES:
                message = f"{name} holds more code than any app does"
                raise refuse(message, "name only the library with ExecuTorch in it")
            chunk = chunk[-_OVERLAP:] + fresh
            if name != "libQnnHtp.so":
                self.operators |= {
                    each.removeprefix(_LABEL) for each in _words(_OPERATOR_END, chunk)
                }
                self.backends |= _words(_BACKEND_END, chunk)
            elif found := QNN_VERSION.search(chunk):
                self.qnn_version = found[1].decode()
                return


def _words(ending: re.Pattern[bytes], chunk: bytes) -> set[str]:
    """Searching for the end and then looking back is many times faster than one pattern."""
    found = set()
    for match in ending.finditer(chunk):
        start = _WORD_END.search(chunk, max(0, match.start() - 64), match.start())
        found.add(chunk[start.start() if start else match.start() : match.end() - 1].decode())
    return found


def _one_abi(names: Iterable[str]) -> tuple[list[str], str | None]:
    """A device loads the libraries of one ABI only. Phones take the first of `_ABIS`."""
    parts = {name: PurePosixPath(name).parts for name in sorted(names)}
    for abi in _ABIS:
        if own := [name for name in parts if abi in parts[name]]:
            return own, abi
    return list(parts), None


def _scan_files(names: _Names, paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            names.scan(path.name, file)


def _scan_archive(names: _Names, path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members, abi = _one_abi(name for name in archive.namelist() if name.endswith(".so"))
            for member in members:
                with archive.open(member) as file:
                    names.scan(PurePosixPath(member).name, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        message = f"{path.name} is a damaged archive: {error}"
        raise refuse(message, "copy or build it again", where=path) from None
    return abi


def is_binary(path: Path) -> bool:
    """Whether `read_binaries` is the reader for it."""
    if path.is_dir() or path.suffix.lower() in (".aar", ".apk", ".aab", ".so"):
        return True
    with path.open("rb") as file:
        return file.read(8).startswith((*NATIVE_CODE, b"PK\x03\x04"))


def read_binaries(path: Path) -> Profile:
    """From an .aar, .apk or .aab, a folder of .so files, or one library."""
    names, abi, suffix = _Names(), None, path.suffix.lower()
    if path.is_dir():
        found = (each.relative_to(path).as_posix() for each in path.rglob("*.so") if each.is_file())
        members, abi = _one_abi(found)
        _scan_files(names, (path / member for member in members))
    elif suffix in (".aar", ".apk", ".aab") or zipfile.is_zipfile(path):
        abi = _scan_archive(names, path)
    else:
        _scan_files(names, [path])
    if not (names.backends & BACKENDS.keys() or any(o.endswith(".out") for o in names.operators)):
        raise refuse(
            f"{path.name} holds no ExecuTorch backends or kernels",
            "name the package or the folder that has all of the app's native libraries",
            "An app from a store keeps them in split_config.arm64_v8a.apk, not in base.apk."
            if suffix == ".apk"
            else None,
            where=path,
        )
    # Anything less than a whole app may get Qualcomm's libraries from another package.
    knows_qnn = suffix in (".apk", ".aab") or names.qnn_libraries
    return Profile(
        path.name,
        f"read from the names in its {abi + ' ' if abi else ''}native code, not run",
        "android" if abi else None,
        frozenset(names.backends),
        operators=frozenset(names.operators),
        scanned=any(name.startswith("executorch_prim::") for name in names.operators),
        qnn_libraries=frozenset(names.qnn_libraries) if knows_qnn else None,
        qnn_version=names.qnn_version,
    )


@functools.cache
def host_profile() -> Profile:
    """The runtime that `edgemake run` uses: the wheel's, with its LLM kernels and the extras."""
    names, kernels = _Names(), wheel.wheel_file(wheel.LLM_KERNELS)
    bindings = wheel.wheel_file("extension/pybindings/_C.*.so")
    _scan_files(names, [kernels, bindings, *wheel.wheel_file("lib").glob("libexecutorch*")])
    if not missing_extra("qnn"):
        sdk = metadata.distribution("onnxruntime-qnn").locate_file("onnxruntime_qnn")
        _scan_files(names, Path(str(sdk)).glob("libQnn*.so"))
    if missing_extra("openvino"):
        names.backends.discard("OpenvinoBackend")
    return Profile(
        "host",
        f"read from the libraries of the installed ExecuTorch {metadata.version('executorch')}",
        "host",
        frozenset(names.backends),
        operators=frozenset(names.operators),
        scanned=True,
        qnn_libraries=frozenset(names.qnn_libraries),
        qnn_version=names.qnn_version,
    )
