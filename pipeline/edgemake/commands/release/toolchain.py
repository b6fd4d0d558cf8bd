"""The toolchain lock: the versions that tracked builds run under, as a pip requirements file."""

import importlib.util
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from edgemake import __version__
from edgemake.engine.versions import library_version
from edgemake.errors import InputError, Problem, refuse
from edgemake.recipe.schema.source import without_secrets
from edgemake.sources.pins import LOCK_NAME
from edgemake.sources.records import read_record
from edgemake.text import decode
from edgemake.version import PACKAGE, UNNAMED, code_in, commit_in, version_of

FORMAT = 2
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
OPTIONAL = {
    "coremltools": "",
    "onnxruntime-qnn": "; sys_platform == 'linux' and platform_machine == 'x86_64'",
    "openvino": "; sys_platform == 'linux'",
}
_SOURCE = Path("pipeline", "edgemake")
_SELF = "self"  # in edgemake's own repository: whatever code lies there
_HEADER = re.compile(r"# edgemake toolchain lock, format (\d+)")
_LINE = re.compile(r"([A-Za-z0-9][\w.-]*)\s*==\s*(\w[\w.!+-]*)\s*(;.*)?")
_OWN_LINE = re.compile(r"^#\s*(?=edgemake\s*==)")


def public(version: str) -> str:
    """2.15.0+cpu and 2.15.0 are one release, and only the second installs everywhere."""
    return version.partition("+")[0]


def _version(name: str) -> str | None:
    if name == "edgemake":
        return __version__
    version = library_version(name)
    return version and public(version)


def installed() -> dict[str, str]:
    names = ("edgemake", *sorted([*LIBRARIES, *OPTIONAL]))
    return {name: version for name in names if (version := _version(name))}


def _requirements(versions: Mapping[str, str]) -> list[str]:
    """Never edgemake itself: on the public index, that name may be anybody's."""
    return [f"{n}=={v}{OPTIONAL.get(n, '')}" for n, v in versions.items() if n != "edgemake"]


def lock_text(versions: Mapping[str, str], root: Path | None = None) -> str:
    lines = [
        f"# edgemake toolchain lock, format {FORMAT}",
        f"# `edgemake lock` moves it. `pip install -r {LOCK_NAME}` installs the libraries;",
        "# edgemake itself comes from its repository, so its line is a comment to pip.",
        f"# edgemake=={_SELF if root and (root / _SOURCE).is_dir() else versions['edgemake']}",
        *_requirements(versions),
    ]
    return "\n".join(lines) + "\n"


def read_lock(root: Path) -> dict[str, str]:
    path = root / LOCK_NAME
    fix = "restore it from git, or write it anew with `edgemake lock`"
    text = decode(path.read_bytes(), "replace")
    if (header := _HEADER.search(text)) and int(header[1]) > FORMAT:
        message = f"the lock has format {header[1]}, and this edgemake reads up to {FORMAT}"
        raise refuse(message, "install the edgemake that it names", where=path)
    versions: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line := _OWN_LINE.sub("", line).partition("#")[0].strip():
            match = _LINE.fullmatch(line)
            name = match and re.sub("[_.]", "-", match[1].lower())
            if not (match and name) or name in versions:
                message = f"{name} is locked twice" if name else "this line is not NAME==VERSION"
                raise refuse(message, fix, where=f"{path}:{number}")
            versions[name] = match[2] if name == "edgemake" else public(match[2])
    if "edgemake" not in versions:
        raise refuse("the lock has no version of edgemake", fix, where=path)
    if versions["edgemake"] == _SELF:
        versions["edgemake"] = version_of(root / _SOURCE)
    return versions


def warnings(root: Path) -> tuple[Problem, ...]:
    with suppress(InputError):  # whoever needs the lock says that it is damaged
        if (version := read_lock(root)["edgemake"]) == UNNAMED:
            message = f"the lock says edgemake {version}, which many commits share"
            fix = "run `edgemake lock`, and commit"
            return (Problem(message, fix, where=str(root / LOCK_NAME), severity="warning"),)
    return ()


def _is_installed(name: str, version: str) -> bool:
    if name == "edgemake":
        return version == UNNAMED or code_in(version) == code_in(__version__)
    return _version(name) == version or (name in OPTIONAL and not _version(name))


def differences(locked: Mapping[str, str]) -> list[str]:
    """How what is installed departs from `locked`, a line each."""
    return [
        f"{name}: {version} is locked, and {_version(name) or 'none'} is installed"
        for name, version in locked.items()
        if not _is_installed(name, version)
    ]


def of_release(locked: Mapping[str, str], used: Mapping[str, str]) -> dict[str, str]:
    """The lock, with the very edgemake and exactly the optional libraries that were `used`."""
    required = {name: version for name, version in locked.items() if name not in OPTIONAL}
    more = {name: public(version) for name, version in used.items() if name not in required}
    return required | more | {"edgemake": used["edgemake"]}


def _origin() -> dict[str, Any]:
    """Where the running edgemake came from, in the form of pip's direct_url.json."""
    if PACKAGE.parent.name == "pipeline":
        return {"url": PACKAGE.parents[1].as_uri()}
    found = next(PACKAGE.parent.glob("edgemake-*.dist-info/direct_url.json"), None)
    return read_record(found) if found else {}


def edgemake_source(version: str) -> str:
    """That edgemake as pip takes it: a URL, or a path for the reader to fill in. Never a name."""
    origin, commit = _origin(), commit_in(version)
    url = without_secrets(origin.get("url", ""))
    is_clone = url.startswith("file:") and Path(unquote(urlsplit(url).path), ".git").exists()
    if commit and (is_clone or "vcs_info" in origin):
        return f"git+{url}@{commit}"
    if url and "vcs_info" not in origin and code_in(version) == code_in(__version__):
        return url
    return (
        f"git+file:///path/to/edgemake@{commit}" if commit else f"/path/to/edgemake-{version}.whl"
    )


def install_words(locked: Mapping[str, str], *, fresh: bool = False) -> list[str]:
    """What `pip install` needs to give this environment, or a `fresh` one, that toolchain."""
    own = locked["edgemake"]
    source = [edgemake_source(own)] if fresh or not _is_installed("edgemake", own) else []
    return [*source, *_requirements(locked)]


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    return ["uv", "pip", "install", "--python", sys.executable]  # uv's environments have no pip


def require_locked(root: Path) -> dict[str, str]:
    """The project's lock. Raises unless this environment is the one that it describes."""
    locked = read_lock(root)
    if found := differences(locked):
        install = shlex.join([*_installer(), *install_words(locked)])
        raise refuse(
            "the installed toolchain is not the locked one",
            f"install the locked versions with `{install}`, "
            "or lock the installed versions with `edgemake lock`",
            "\n".join(found),
            where=root / LOCK_NAME,
        )
    return locked
