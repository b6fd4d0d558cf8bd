"""A device's POSIX shell, through the system's `ssh` or `adb`, and the files that are copied to it.

    FOLDER/files/SHA256     each file once
    FOLDER/runtime-DIGEST   ExecuTorch's wheel
    FOLDER/scratch          the home and the temporary folder of whatever runs

A script is one line, with every value quoted, so that any login shell hands it on unchanged.
"""

import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgemake.devices.address import Device, Facts
from edgemake.engine import locks
from edgemake.engine.digests import digest_file, digest_text
from edgemake.engine.disk import format_size
from edgemake.engine.store import default_root
from edgemake.errors import EdgemakeError, Problem, refuse

_SSH = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")
_PACKAGES = {"ssh": "openssh-client", "adb": "adb"}
# A login may print a greeting, and the client's exit status may be its own.
_BEGIN, _END = "edgemake-begin", "edgemake-status="
_FRAMED = re.compile(rf"{_BEGIN}\n(.*){_END}(\d+)\n".encode(), re.DOTALL)
_PAUSE = 2.0  # seconds between attempts
_SPARE_BYTES = 200_000_000
_PROCESSORS = (
    "getprop ro.soc.model",
    "sysctl -n machdep.cpu.brand_string",
    "LC_ALL=C lscpu | sed -n 's/^ *Model name: *//p'",
    "sed -n -e 's/^model name[^:]*: //p' -e 's/^Hardware[^:]*: //p' /proc/cpuinfo",
    "getprop ro.board.platform",
)
_ZONES = "for z in /sys/class/thermal/thermal_zone*; do echo $(cat $z/type $z/temp); done"
_OF_PROCESSOR = re.compile(r"(?im)^\S*(?:cpu|soc|pkg|big)\S* (\d{4,6})$")  # in thousandths
_OF_BATTERY = re.compile(r"(?m)^ *temperature: (\d{2,3})$")  # in tenths


class UnreachableError(EdgemakeError):
    """The device gave no answer. What it was asked is not at fault."""


@dataclass(frozen=True)
class Reply:
    status: int
    output: bytes
    log: str

    @property
    def lines(self) -> list[str]:
        return self.output.decode(errors="replace").splitlines()

    @property
    def last_lines(self) -> str:
        return "\n".join(self.log.strip().splitlines()[-5:])


def _note(device: Device, kind: str) -> Path:
    (folder := default_root() / "devices").mkdir(parents=True, exist_ok=True)
    return folder / f"{digest_text(str(device))[:16]}.{kind}"


class Shell:
    def __init__(self, device: Device) -> None:
        self.device, self._was_reached = device, device.facts is not None
        self._needed: set[str] = set()
        self._away = _note(device, "away")  # it stayed away, so the next step does not wait too
        if not shutil.which(device.scheme):
            message = f"{device} needs the program {device.scheme}, which this machine lacks"
            raise refuse(message, f"sudo apt-get install {_PACKAGES[device.scheme]}")

    def _client(self) -> list[str]:
        if self.device.scheme == "adb":
            return ["adb", "-s", self.device.place, "shell", "-T"]
        return ["ssh", "-T", *(f"-o{option}" for option in _SSH), f"ssh://{self.device.place}"]

    def _attempt(self, script: str, given: bytes | Path) -> subprocess.CompletedProcess[bytes]:
        folder = shlex.quote(self.device.folder)
        inside = f"umask 077 && mkdir -p {folder} && cd {folder} && mkdir -p files scratch"
        framed = f"echo {_BEGIN}; ({inside} && {{ {script}; }}); echo {_END}$?"
        command = [*self._client(), f"sh -c {shlex.quote(framed)}"]
        if isinstance(given, bytes):
            return subprocess.run(command, input=given, capture_output=True)
        with given.open("rb") as file:
            return subprocess.run(command, stdin=file, capture_output=True)

    def run(self, script: str, given: bytes | Path = b"") -> Reply:
        """Runs in the device's folder, with `given` as its input; again, if the line drops."""
        device, deadline = self.device, None
        while not (found := _FRAMED.search((done := self._attempt(script, given)).stdout)):
            deadline = deadline or time.monotonic() + device.wait
            if not self._was_reached or self._away.exists() or time.monotonic() >= deadline:
                self._away.touch()
                message = f"{device} {'dropped out' if self._was_reached else 'cannot be reached'}"
                check = f"`ssh {device} true`" if device.scheme == "ssh" else "`adb devices`"
                fix = f"check it with {check}, and run this again; finished results are kept"
                detail = done.stderr.decode(errors="replace").strip()[-600:]
                raise UnreachableError(Problem(message, fix, detail or None))
            time.sleep(_PAUSE)
        self._was_reached = True
        self._away.unlink(missing_ok=True)
        return Reply(int(found[2]), found[1], done.stderr.decode(errors="replace"))

    def require(self, script: str, doing: str, given: bytes | Path = b"") -> Reply:
        if (reply := self.run(script, given)).status:
            fix = f"check that {self.device.folder} can be written there, and has room"
            raise EdgemakeError(Problem(f"{self.device} cannot {doing}", fix, reply.last_lines))
        return reply

    def facts(self) -> Facts:
        if self.device.facts:
            return self.device.facts
        asked = ("uname -s", "uname -m", "nproc || sysctl -n hw.ncpu", "getprop ro.product.model")
        script = "; ".join(f'echo "$( ({c}) 2>/dev/null | head -n 1)"' for c in asked + _PROCESSORS)
        system, architecture, cores, phone, *names = self.require(script, "be used").lines
        processor = next((name for name in names if name.strip(" -")), architecture)
        system = "Android" if self.device.scheme == "adb" else system.replace("Darwin", "macOS")
        processor = f"{processor} in a {phone}" if phone else processor
        return Facts(processor, system, architecture, int(cores) if cores.isdecimal() else 0)

    def temperature(self) -> float | None:
        return read_temperature("\n".join(self.run(f"{_ZONES}; dumpsys battery").lines))

    def copy(self, paths: Collection[Path]) -> dict[Path, str]:
        """Where each file lies on the device. One that is there already is not sent again."""
        places = {path: f"files/{digest_file(path)}" for path in paths}
        self._needed |= {*places.values()}
        free, *there = self.require("echo $(df -Pk . | tail -n 1); ls files", "be used").lines
        missing = {place: path for path, place in places.items() if Path(place).name not in there}
        size = sum(path.stat().st_size for path in missing.values())
        room = re.search(r"(\d+) \d+%", free)
        if missing and room and int(room[1]) * 1024 < size + _SPARE_BYTES:
            kept = " ".join(f"! -name {Path(place).name}" for place in self._needed)
            self.require(f"find files -type f {kept} -exec rm {{}} +", "make room")
        for place, path in missing.items():
            # A dropped line looks like the end of the file, so only a whole one gets its name.
            whole = f"(sha256sum $part || shasum -a 256 $part) | grep -q ^{Path(place).name}"
            script = f"part=files/part-$$; cat >$part && {whole} && mv $part {place}"
            doing = f"take {path.name} ({format_size(path.stat().st_size)})"
            self.require(f"{script} || {{ rm -f $part; false; }}", doing, path)
        return places


def read_temperature(said: str) -> float | None:
    """In °C: that of the processor's hottest sensor, or else of a phone's battery."""
    degrees = [int(each) / 1000 for each in _OF_PROCESSOR.findall(said)]
    degrees = degrees or [int(each) / 10 for each in _OF_BATTERY.findall(said)]
    return max((round(each, 1) for each in degrees if each < 150), default=None)


@contextmanager
def connected(device: Device) -> Iterator[Shell]:
    """This store's builds take turns on a device, so that none slows another's timing."""
    with locks.hold(_note(device, "lock"), shared=False):
        yield Shell(device)
