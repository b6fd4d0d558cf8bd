"""A device as the user names it, and what it has said of itself."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from edgemake.engine.digests import digest_file
from edgemake.errors import InputError, Problem

LLAMA_MAIN, EXECUTOR_RUNNER = "llama_main", "executor_runner"
_ADDRESS = re.compile(
    r"(?P<scheme>ssh|adb)://(?P<place>\w[\w.@:%+\[\]-]*|\[[\w:%]+\](:\d+)?)"
    r"(?P<folder>/[^?]*)?(\?(?P<options>.*))?"
)
_FORM = "write ssh://[USER@]HOST[:PORT], or adb://SERIAL?runner=PATH/llama_main"
_FOLDERS = {"ssh": ".edgemake", "adb": "/data/local/tmp/edgemake"}  # ssh starts in the home folder
_OPTIONS = {"ssh": ("python", "wait"), "adb": ("runner", "wait")}


@dataclass(frozen=True)
class Facts:
    """They name no address, so a manifest may hold them."""

    processor: str
    system: str
    architecture: str
    cores: int

    def __str__(self) -> str:
        return f"{self.processor} ({self.system}, {self.architecture}, {self.cores} cores)"


@dataclass(frozen=True)
class Device:
    """`facts` are known once it has been reached. In a step's key, they tell devices apart."""

    scheme: str
    place: str  # as ssh or adb takes it
    folder: str  # holds all that edgemake puts on the device
    python: str = "python3"
    runner: str = ""  # the path of an Android executable, on this machine
    runner_digest: str = ""
    wait: int = 120  # seconds, for a device that has dropped out
    facts: Facts | None = None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    @property
    def runner_kind(self) -> str | None:
        return next((k for k in (LLAMA_MAIN, EXECUTOR_RUNNER) if k in Path(self.runner).name), None)


def parse_device(text: str, root: Path, key: str | None = None) -> Device:
    """A runner's path starts at `root`. `key` is the recipe key that holds `text`, if one does."""

    def refuse(message: str, fix: str = _FORM) -> NoReturn:
        raise InputError(Problem(message, fix, key=key))

    found = _ADDRESS.fullmatch(text.strip())
    if not found or not unquote(text.strip()).isprintable():
        refuse(f"{text!r} names no device")
    scheme, place = found["scheme"], found["place"]
    if ":" in place.rpartition("@")[0]:
        refuse("a device's address may hold no password", "log in with a key: ssh-copy-id HOST")
    pairs = (each.partition("=") for each in (found["options"] or "").split("&") if each)
    options = {name: unquote(value) for name, _, value in pairs}
    if unknown := [name for name in options if name not in _OPTIONS[scheme] or not options[name]]:
        known = " or ".join(f"{name}=VALUE" for name in _OPTIONS[scheme])
        refuse(f"{scheme}:// cannot take the option {unknown[0]!r}", f"after the ?, write {known}")
    if not (wait := options.get("wait", str(Device.wait))).isdecimal():
        refuse(f"wait is {wait!r}", "give a whole number of seconds")
    # Always a folder of our own, since files in it are deleted to make room.
    parent = unquote(found["folder"] or "").rstrip("/")
    folder = f"{parent}/edgemake" if parent else _FOLDERS[scheme]
    if scheme == "ssh":
        return Device(scheme, place, folder, options.get("python", Device.python), wait=int(wait))
    fix = f"build {LLAMA_MAIN} or {EXECUTOR_RUNNER} for Android, and add ?runner=PATH"
    if "runner" not in options:
        refuse("adb:// needs one of ExecuTorch's runners", fix)
    if not (runner := root / Path(options["runner"]).expanduser()).is_file():
        refuse(f"there is no runner at {runner}", fix)
    digest = digest_file(runner)
    device = Device(scheme, place, folder, runner=str(runner), runner_digest=digest, wait=int(wait))
    if not device.runner_kind:
        refuse(f"the name {runner.name} has neither {LLAMA_MAIN} nor {EXECUTOR_RUNNER} in it", fix)
    return device
