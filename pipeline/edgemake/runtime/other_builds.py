"""Other builds of ExecuTorch than the installed one: an older release, and ARM64's under qemu.

Each is installed once, among the store's downloads, and runs `guest` in a process of its own.
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.engine import disk, locks
from edgemake.engine.store import default_root
from edgemake.errors import EdgemakeError, Problem
from edgemake.formats.pte import wheel
from edgemake.runtime import guest
from edgemake.runtime.releases import OLDER

PLATFORMS = {  # that ExecuTorch has a wheel for, by system and machine, in uv's names
    ("Linux", "x86_64"): "x86_64-manylinux_2_28",
    ("Linux", "aarch64"): "aarch64-manylinux_2_28",
    ("Darwin", "arm64"): "aarch64-apple-darwin",
}
_QEMUS = ("qemu-aarch64", "qemu-execve-aarch64")  # the second is conda-forge's
_SME2_FROM = (10, 1)
_NUMPY = "numpy==2.4.6"
_DEBIAN = ("python3-minimal", "libpython3-stdlib", "libstdc++6")
# torch's CPU library is linked to these two, whether or not there is a GPU.
_CUDA = ("nvidia-cuda-runtime==13.2.86", "nvidia-cuda-cupti==13.2.86")
_CURAND = "nvidia-curand==10.4.0.35; sys_platform == 'linux'"  # the installed torch lacks only this
# A package state of its own, so that apt needs no rights and changes nothing on the machine.
_APT = """#clear APT::Architectures;
#clear APT::Update;
APT::Architecture "arm64"; APT::Architectures "arm64"; APT::Install-Recommends "false";
Dir::State "{0}"; Dir::State::status "{0}/status"; Dir::Cache "{0}"; Debug::NoLocking "true";
"""


@dataclass(frozen=True)
class Build:
    python: tuple[str, ...]
    environment: Mapping[str, str]

    def run(self, **request: Any) -> dict[str, Any]:
        """What `guest` answers, with its "logits". Raises RuntimeError with what it printed."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "EXECUT"))}
        command = [*self.python, "-P", guest.__file__]
        environment = inherited | {**self.environment}
        done = subprocess.run(
            command, env=environment, input=request_of(request), capture_output=True
        )
        return answer_of(done.returncode, done.stdout, done.stderr.decode(errors="replace"))


def request_of(request: Mapping[str, Any], place: Callable[[Path], str] = str) -> bytes:
    """For `guest`, which finds each file at its `place`."""
    kernels = wheel.LLM_KERNELS, wheel.QUANTIZED_KERNELS
    return json.dumps({**request, "kernels": kernels}, default=place).encode()


def answer_of(status: int, output: bytes, log: str) -> dict[str, Any]:
    if status:
        raise RuntimeError(f"{_last_lines(log)}\nIts exit status is {status}.")
    arrays = dict(np.load(io.BytesIO(output)))
    return {**json.loads(str(arrays.pop("answer"))), **arrays}


def installed() -> Build:
    return Build((sys.executable,), {})


def older_release(release: str) -> Build:
    """It borrows the installed numpy, and CUDA's libraries where they fit, to spare gigabytes."""
    wheels = OLDER[release]
    pins = (f"executorch=={wheels.executorch}", f"pytorch-tokenizers=={wheels.tokenizers}")
    folders = [_wheels(pins), *(_torch(wheels.torch) if wheels.torch else ())]
    borrowed = (spec := find_spec("nvidia")) and spec.submodule_search_locations
    nvidia = [*(folder / "nvidia" for folder in folders), *map(Path, borrowed or ())]
    libraries = [str(library) for folder in nvidia for library in folder.glob("*/lib")]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    paths = {"PYTHONPATH": map(str, folders), "LD_LIBRARY_PATH": libraries}
    return Build((sys.executable,), {name: os.pathsep.join(path) for name, path in paths.items()})


def _torch(version: str) -> list[Path]:
    """With the CUDA libraries that it cannot be imported without, and cannot borrow."""
    cpu_only = metadata.version("torch").endswith("+cpu")
    torch = _wheels((f"torch=={version}", "--torch-backend=cpu" if cpu_only else _CURAND))
    (found,) = metadata.distributions(name="torch", path=[str(torch)])
    older = [pin for pin in found.requires or () if "-cu12==" in pin]
    return [torch, *([_wheels(older)] if older else ())]


def pins_for(platform: str) -> tuple[str, ...]:
    """The installed release's wheels that `guest` needs there."""
    own = (f"{n}=={metadata.version(n).partition('+')[0]}" for n in ("executorch", "torch"))
    return (*own, _NUMPY, *(_CUDA if "linux" in platform else ()))


def _wheels_for(platform: str, python: str) -> Path:
    return _wheels(
        (*pins_for(platform), f"--python-platform={platform}", f"--python-version={python}")
    )


def packages_for(platform: str, python: str) -> list[metadata.Distribution]:
    """Those of `pins_for`, for a Python such as 3.12. A machine like this one gets its own."""
    here = PLATFORMS.get((os.uname().sysname, os.uname().machine)), sysconfig.get_python_version()
    if (platform, python) != here:
        return list(metadata.distributions(path=[str(_wheels_for(platform, python))]))
    names = (pin.partition("==")[0] for pin in pins_for(platform))
    return [each for name in names for each in islice(metadata.distributions(name=name), 1)]


def emulated_arm(cpu: str) -> Build:
    """The installed release's ARM64 wheel, on the distribution's ARM64 Python."""
    system = _installed(_DEBIAN, _unpack_debian)
    python = (system / "usr/bin/python3").resolve()
    environment = {
        "PYTHONHOME": str(system / "usr"),
        "PYTHONPATH": str(_wheels_for(PLATFORMS["Linux", "aarch64"], python.name[6:])),
        guest.OUTPUTS: "executorch",
    }
    return Build((_qemu()[1], "-cpu", cpu, "-L", str(system), str(python), "-s"), environment)


def _qemu() -> tuple[tuple[int, ...], str]:
    """The newest one here: its version, and its path."""
    found: list[tuple[tuple[int, ...], str]] = [((), _QEMUS[0])]
    for path in filter(None, map(shutil.which, _QEMUS)):
        if said := re.search(rb"version (\d+)\.(\d+)", _call([path, "--version"]).stdout):
            found.append((tuple(map(int, said.groups())), path))
    return max(found)


def qemu_has_sme2() -> bool:
    return _qemu()[0] >= _SME2_FROM


def lacks_for_arm() -> list[str]:
    """The programs that `emulated_arm` needs and does not find."""
    return [name for name in (_qemu()[1], "apt-get", "dpkg-deb") if not shutil.which(name)]


def _installed(what: Sequence[str], install: Callable[[Path], None]) -> Path:
    """The folder that `install` filled. It appears whole, or not at all."""
    digest = hashlib.sha256(repr((*what, sys.implementation.cache_tag)).encode()).hexdigest()
    folder = default_root().absolute() / "downloads" / f"runtime-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with locks.hold(folder, shared=False):
        if not (folder / "files").exists():
            disk.remove(draft := folder / "draft")
            draft.mkdir()
            install(draft)
            draft.rename(folder / "files")
    os.utime(folder)  # `cache gc` goes by it
    return folder / "files"


def _wheels(arguments: Sequence[str]) -> Path:
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--quiet"]
    uv += ["--system-certs", "--no-cache", "--no-deps", "--only-binary=:all:"]
    fix = "check the network, and that this release has a wheel for this system and this Python"
    return _installed(
        arguments, lambda to: _install([*uv, "--target", to, *arguments], arguments[0], fix)
    )


def _unpack_debian(folder: Path) -> None:
    what, fix = "an ARM64 Python", "check the network, and that apt's sources have arm64 packages"
    with tempfile.TemporaryDirectory() as temporary:
        state = Path(temporary)
        for name in ("lists", "archives"):
            (state / name / "partial").mkdir(parents=True)
        (state / "status").touch()
        (state / "apt.conf").write_text(_APT.format(state))
        apt = ["apt-get", "-qq", "-c", str(state / "apt.conf")]
        _install([*apt, "update"], what, fix)
        _install([*apt, "install", "--yes", "--download-only", *_DEBIAN], what, fix)
        for package in sorted(state.glob("archives/*.deb")):
            _install(["dpkg-deb", "--extract", package, folder], what, fix)
    if not (folder / "lib").exists():  # newer releases leave this link to the installer
        (folder / "lib").symlink_to("usr/lib")


def _call(command: Sequence[str | Path]) -> subprocess.CompletedProcess[bytes]:
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}  # that of ExecuTorch's wheel
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)


def _last_lines(log: str) -> str:
    """Without the frames of a traceback, which are indented."""
    lines = log.splitlines()
    if any(line.startswith("Traceback") for line in lines):
        lines = [line for line in lines if line and not line.startswith((" ", "Traceback"))]
    return "\n".join(lines[-5:])


def _install(command: Sequence[str | Path], what: str, fix: str) -> None:
    if (done := _call(command)).returncode:
        detail = _last_lines(done.stderr.decode(errors="replace"))
        raise EdgemakeError(Problem(f"{what} could not be installed", fix, detail))
