"""A version that names its code: 0.2.0+gCOMMIT.codeDIGEST, or 0.2.0+codeDIGEST without git.

Two installations have the same code if their digests are equal. The commit says where to get it.
This file also runs alone, when a wheel is built.
"""

import hashlib
import re
import subprocess
from pathlib import Path

RELEASE = "0.2.0"
UNNAMED = "0.1.0"  # what every commit called itself, up to its release at 68a3f61
PACKAGE = Path(__file__).resolve().parent
_SUFFIXES = (".py", ".txt", ".html", ".css", ".js", ".md", ".yaml", ".json")


def _digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("[!.]*")):
        # bundled/ has recipes, which a release holds resolved, and is only in a wheel.
        if name.endswith(_SUFFIXES) and not name.startswith("bundled/"):
            source = (package / name).read_bytes().replace(b"\r\n", b"\n")
            digest.update(f"{name} {len(source)}\n".encode() + source)
    return digest.hexdigest()[:12]


def _clone_of(package: Path) -> Path | None:
    """The clone of edgemake that `package` lies in. An app's own repository is not one."""
    top = package.parent.parent
    return top if package.parent.name == "pipeline" and (top / ".git").exists() else None


def _commit(clone: Path, package: Path) -> str:
    status = ("status", "--porcelain=2", "--branch", "--no-ahead-behind", "--", str(package))
    git = ("git", "--no-optional-locks", "--git-dir", clone / ".git", "--work-tree", clone)
    try:
        said = subprocess.run([*git, *status], cwd=clone, capture_output=True).stdout
    except FileNotFoundError:
        return ""
    head = re.search(rb"branch\.oid ([0-9a-f]{12})", said)
    dirty = "dirty." if re.search(rb"^[^#]", said, re.MULTILINE) else ""
    return f"g{head[1].decode()}.{dirty}" if head else ""


def version_of(package: Path) -> str:
    """Of the source in `package`, whatever any installed metadata says of other source."""
    code = f"code{_digest(package)}"
    if clone := _clone_of(package):
        return f"{RELEASE}+{_commit(clone, package)}{code}"
    built = next(package.parent.glob(f"edgemake-*{code}.dist-info"), None)
    return built.stem.partition("-")[2] if built else f"{RELEASE}+{code}"


def code_in(version: str) -> str | None:
    found = re.search(r"[+.]code([0-9a-f]+)$", version)
    return found[1] if found else None


def commit_in(version: str) -> str | None:
    """The commit that has exactly this version's code, if one is known."""
    if version == UNNAMED:
        return "68a3f61"
    found = re.search(r"\+g([0-9a-f]+)\.code", version)
    return found[1] if found else None
