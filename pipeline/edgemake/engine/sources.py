"""Which source files a stage's output depends on, found without importing any of them."""

import ast
import functools
import hashlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from edgemake.engine.digests import digest_text
from edgemake.engine.disk import read_note, write_note
from edgemake.engine.versions import distributions
from edgemake.observed import observe
from edgemake.plugins.code import code_of, imports

_PACKAGE = __name__.partition(".")[0]
# Libraries that move bytes, read recipes or draw progress, and decide nothing in a stage's output.
_PLUMBING = frozenset(
    [
        "click",
        "dvc",
        "filelock",
        "fsspec",
        "huggingface_hub",
        "hydra",
        "omegaconf",
        "platformdirs",
        "psutil",
        "pydantic",
        "ray",
        "requests",
        "rich",
        "ruamel",
        "threadpoolctl",
        "yaml",
    ]
)
_DISTRIBUTIONS = {"google": "protobuf", "PIL": "pillow"}


@functools.cache
def _is_unversioned(package: str) -> bool:
    """Whether it is imported from a folder of the user's, where it can change with no release."""
    spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
    folders = Path(spec.origin).parts if spec and spec.origin else ("site-packages",)
    return not {"site-packages", "dist-packages"} & set(folders)


def _is_source(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file()


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def label(module: str) -> str:
    """How a key names a module. A project's file has its path from the root: ./plugins/acme.py."""
    return f"./{code.name}" if (code := code_of(module)) else module


def installed_code(code: Mapping[str, str]) -> dict[str, str]:
    """Without a project's files, which travel with a step and so are never out of date."""
    return {name: digest for name, digest in code.items() if not name.startswith("./")}


class Sources:
    """The source as it was when first asked for. Parsed imports are kept in `notes`."""

    def __init__(self, notes: Path) -> None:
        self._notes = notes
        self._paths: dict[str, Path | None] = {}
        self._modules: dict[str, tuple[str, list[list[str]]]] = {}
        self._closures: dict[tuple[str, frozenset[str]], dict[str, str]] = {}
        self._libraries: dict[tuple[str, ...], set[str]] = {}

    def closure(self, module: str, others: Iterable[str] = ()) -> dict[str, str]:
        """Digests of the modules, and of all that they import from edgemake or their packages.

        Code from outside edgemake is also followed into the packages that no version describes.
        """
        request = module, frozenset(others)
        if request not in self._closures:
            if not code_of(module) and self._path(module) is None:
                raise ModuleNotFoundError(f"a stage names {module}, which has no source file")
            packages = {_PACKAGE, *(name.partition(".")[0] for name in (module, *request[1]))}
            found: dict[str, str] = {}
            pending = [(name, "", False) for name in (module, *request[1])]
            while pending:
                name, member, from_outside = pending.pop()
                top = name.partition(".")[0]
                if top not in packages and not (from_outside and _is_unversioned(top)):
                    continue
                if code := code_of(top):
                    name, self._modules[top] = top, (code.digest, [*map(list, code.libraries)])
                elif member and self._path(f"{name}.{member}"):
                    name = f"{name}.{member}"
                if name not in found and (name in self._modules or self._read(name)):
                    found[name], imported = self._modules[name]
                    pending += [(each, inner, top != _PACKAGE) for each, inner in imported]
            self._closures[request] = dict(sorted(found.items()))
        return self._closures[request]

    def libraries(self, closure: Iterable[str]) -> set[str]:
        """The other packages that the modules of a `closure` import, by their installed names."""
        if (modules := tuple(closure)) not in self._libraries:
            own = {name.partition(".")[0] for name in modules} | {_PACKAGE}
            found = self._libraries[modules] = set()
            for module in modules:
                imported = {name.partition(".")[0] for name, _ in self._modules[module][1]}
                tops = imported - own - sys.stdlib_module_names
                if module.partition(".")[0] == _PACKAGE:
                    found |= {_DISTRIBUTIONS.get(name, name) for name in tops - _PLUMBING}
                else:
                    found |= {name for top in tops for name in distributions(top)}
        return self._libraries[modules]

    def is_current(self, closure: dict[str, str], since: int) -> bool:
        """Whether a process that began to import at `since` (ns) can only have loaded this code."""
        return all(
            (path := self._path(name))
            and path.exists()
            and not since < path.stat().st_ctime_ns <= time.time_ns()
            and _digest(path.read_bytes()) == digest
            for name, digest in installed_code(closure).items()
        )

    def _path(self, module: str) -> Path | None:
        if module not in self._paths:
            parent, _, last = module.rpartition(".")
            if not parent:
                spec = importlib.util.find_spec(module)
                options = [Path(spec.origin)] if spec and spec.origin else []
            elif (above := self._path(parent)) and above.name == "__init__.py":
                options = [above.parent / last / "__init__.py", above.parent / f"{last}.py"]
            else:
                options = []
            self._paths[module] = next((path for path in options if _is_source(path)), None)
        return self._paths[module]

    def _read(self, module: str) -> bool:
        """Notes its digest and imports. False if it has no source file."""
        if (path := self._path(module)) is None:
            return False
        source = path.read_bytes()
        if module.partition(".")[0] != _PACKAGE:  # edgemake's version covers its own
            observe("content", path, source)
        digest, note = _digest(source), self._notes / module
        seal, _, found = read_note(note).partition(" ")
        if seal != digest_text(digest + found):
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            found = json.dumps(sorted(set(imports(ast.parse(source, path), package))))
            write_note(note, f"{digest_text(digest + found)} {found}")
        self._modules[module] = digest, json.loads(found)
        return True
