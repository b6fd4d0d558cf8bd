"""ExecuTorch's pinned wheel on a device that has only Python, and needs no pip or network."""

import json
import re
import shlex
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from edgemake.devices.shell import Shell
from edgemake.engine.digests import digest_text
from edgemake.errors import refuse
from edgemake.runtime import guest, other_builds

_ASK = (
    "import json, platform, sys; print(json.dumps([sys.executable, sys.version_info[:2], "
    "platform.system(), platform.machine(), platform.libc_ver()]))"
)
_OLDEST_PYTHON, _OLDEST_GLIBC = (3, 11), (2, 28)
# Of the gigabytes in those wheels, all that `guest` loads.
_USED = re.compile(
    r"numpy(\.libs)?/(?!.*(tests|__pycache__)/)|executorch-[^/]*/METADATA"
    r"|(executorch/|torch(/lib|/\.dylibs|\.libs)/(?!.*(cuda|nvshmem|python))|nvidia/.*(cudart|cupti))"
    r".*\.(so|dylib)(\.[\d.]+)?$"
)


def platform_of(shell: Shell) -> tuple[str, str, str]:
    """The device's Python, its version, and its platform as uv names that."""
    device = shell.device
    reply = shell.run(shlex.join([device.python, "-S", "-c", _ASK]))
    if not reply.status:
        python, version, system, machine, (libc, libc_version) = json.loads(reply.lines[-1])
    if reply.status or tuple(version) < _OLDEST_PYTHON:
        message = f"{device} has no Python 3.11 or later under the name {device.python}"
        fix = f"install one there, and name it: {device}?python=PATH"
        raise refuse(message, fix, reply.last_lines or None)
    platform = other_builds.PLATFORMS.get((system, machine))
    is_new = libc == "glibc" and tuple(map(int, libc_version.split(".")[:2])) >= _OLDEST_GLIBC
    if not platform or (system == "Linux" and not is_new):
        message = f"ExecuTorch has no wheel for {system} on {machine} {libc} {libc_version}"
        fix = "use 64-bit Linux with glibc 2.28 or later, or a Mac with Apple silicon"
        raise refuse(message.strip(), fix)
    return python, "{}.{}".format(*version), platform


def _pack(packages: Iterable[metadata.Distribution], path: Path) -> None:
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for file in (file for package in packages for file in package.files or ()):
            if _USED.match(str(file)):
                archive.write(file.locate(), str(file))


def _set_up(shell: Shell, version: str, platform: str) -> str:
    """The folder of the wheels. It appears whole, or not at all."""
    pins = other_builds.pins_for(platform)
    folder = f"runtime-{digest_text(repr((pins, version, platform, _USED.pattern)))[:16]}"
    if shell.run(f"test -d {folder}").status:
        with tempfile.TemporaryDirectory() as temporary:
            _pack(other_builds.packages_for(platform, version), path := Path(temporary, "wheels"))
            (place,) = shell.copy([path]).values()
        unpack = f"{shlex.quote(shell.device.python)} -S -B -m zipfile -e {place} $draft"
        script = f"rm -rf scratch/runtime-*; draft=scratch/runtime-$$; {unpack}"
        script = f"test -d {folder} || {{ {script} && mv $draft {folder}; }} && rm -f {place}"
        shell.require(script, "unpack ExecuTorch")
    return folder


def _paths(value: Any) -> set[Path]:
    if isinstance(value, dict | list | tuple):
        return set().union(*map(_paths, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, Path) else set()


@dataclass(frozen=True)
class RemoteBuild:
    """As `other_builds.Build`. Each `Path` in a request is copied to the device."""

    shell: Shell

    def run(self, **request: Any) -> dict[str, Any]:
        python, version, platform = platform_of(self.shell)
        wheels, program = _set_up(self.shell, version, platform), Path(guest.__file__)
        places = self.shell.copy({program, *_paths(request)})
        # Core ML keeps its compiled models under the home folder.
        homes = " ".join(
            f'{name}="$PWD/scratch"' for name in ("HOME", "TMPDIR", "CFFIXED_USER_HOME")
        )
        settings = f"{homes} PYTHONPATH={wheels} {guest.OUTPUTS}=executorch"
        script = f"{settings} {shlex.quote(python)} -S -P -B {places[program]}"
        reply = self.shell.run(script, other_builds.request_of(request, places.__getitem__))
        return other_builds.answer_of(reply.status, reply.output, reply.log)
