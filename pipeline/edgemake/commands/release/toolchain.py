"""The toolchain lock: the versions that tracked builds run under, as a pip requirements file."""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from edgemake import __version__
from edgemake.engine.versions import library_version
from edgemake.errors import InputError, Problem
from edgemake.recipe.schema.source import without_secrets
from edgemake.sources.pins import LOCK_NAME

FORMAT = 1
LIBRARIES = (
    "executorch",
    "flatbuffers",
    "hydra-core",
    "numpy",
    "omegaconf",
    "safetensors",
    "sentencepiece",
    "tiktoken",
    "tokenizers",
    "torch",
    "torchao",
)
# Locked where they are installed. A build that needs a missing one says so itself.
OPTIONAL = ("coremltools", "onnxruntime-qnn", "openvino")
_HEADER = re.compile(r"# edgemake toolchain lock, format (\d+)")
_LINE = re.compile(r"([A-Za-z0-9][\w.-]*)\s*==\s*(\w[\w.!+-]*)")


def public(version: str) -> str:
    """2.15.0+cpu and 2.15.0 are one release, and only the second installs everywhere."""
    return version.partition("+")[0]


def _version(name: str) -> str | None:
    version = __version__ if name == "edgemake" else library_version(name)
    return version and public(version)


def installed() -> dict[str, str]:
    names = ("edgemake", *sorted(LIBRARIES + OPTIONAL))
    return {name: version for name in names if (version := _version(name))}


def lock_text(versions: Mapping[str, str]) -> str:
    lines = [
        f"# edgemake toolchain lock, format {FORMAT}",
        f"# `pip install -r {LOCK_NAME}` installs it, and `edgemake lock` moves it.",
        *(f"{name}=={version}" for name, version in versions.items()),
    ]
    return "\n".join(lines) + "\n"


def read_lock(root: Path) -> dict[str, str]:
    path = root / LOCK_NAME
    fix = "restore it from git, or write it anew with `edgemake lock`"
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if (header := _HEADER.search(text)) and int(header[1]) != FORMAT:
        message = f"the lock has format {header[1]}, and this edgemake reads {FORMAT}"
        raise InputError(Problem(message, f"pip install -r {LOCK_NAME}", where=str(path)))
    versions: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line := line.partition("#")[0].strip():
            match = _LINE.fullmatch(line)
            name = match and re.sub("[_.]", "-", match[1].lower())
            if not (match and name) or name in versions:
                message = f"{name} is locked twice" if name else "this line is not NAME==VERSION"
                raise InputError(Problem(message, fix, where=f"{path}:{number}"))
            versions[name] = public(match[2])
    if "edgemake" not in versions:
        raise InputError(Problem("the lock has no version of edgemake", fix, where=str(path)))
    return versions


def differences(locked: Mapping[str, str]) -> list[str]:
    """How what is installed departs from `locked`, a line each."""
    return [
        f"{name}: {version} is locked, and {_version(name) or 'none'} is installed"
        for name, version in locked.items()
        if _version(name) != version and (_version(name) or name not in OPTIONAL)
    ]


def of_release(locked: Mapping[str, str], used: Mapping[str, str]) -> dict[str, str]:
    """The lock, with exactly those optional libraries that the build `used`."""
    required = {name: version for name, version in locked.items() if name not in OPTIONAL}
    return required | {name: public(v) for name, v in used.items() if name not in required}


def own_origin() -> str | None:
    """Where the installed edgemake came from, as pip takes it. None if from a package index."""
    try:
        said = json.loads(
            importlib.metadata.distribution("edgemake").read_text("direct_url.json") or ""
        )
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
    url, vcs = without_secrets(said["url"]), said.get("vcs_info")
    return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    return ["uv", "pip", "install", "--python", sys.executable]  # uv's environments have no pip


def require_locked(root: Path) -> dict[str, str]:
    """The project's lock. Raises unless this environment is the one that it describes."""
    locked = read_lock(root)
    if found := differences(locked):
        install = shlex.join([*_installer(), "-r", str(root / LOCK_NAME)])
        if locked["edgemake"] != _version("edgemake"):  # which no public index holds
            install += f" WHEEL_OF_EDGEMAKE_{locked['edgemake']}"
        raise InputError(
            Problem(
                "the installed toolchain is not the locked one",
                f"install the locked versions with `{install}`, "
                "or move the lock to the installed ones with `edgemake lock`",
                "\n".join(found),
                where=str(root / LOCK_NAME),
            )
        )
    return locked
