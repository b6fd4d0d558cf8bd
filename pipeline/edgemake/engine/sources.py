"""Which source files a stage's output depends on, found without importing any of them."""

import ast
import hashlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgemake.engine.digests import digest_text
from edgemake.engine.disk import read_note, write_note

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


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """(module, name) of each import that can run, at any depth. `name` may be a submodule."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((module, alias.name) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING":
        children = node.orelse
    for child in children:
        if not isinstance(child, ast.expr):
            yield from _imports(child, package)


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


class Sources:
    """The source as it was when first asked for. Parsed imports are kept in `notes`."""

    def __init__(self, notes: Path) -> None:
        self._notes = notes
        self._paths: dict[str, Path | None] = {}
        self._modules: dict[str, tuple[str, list[list[str]]]] = {}
        self._closures: dict[tuple[str, frozenset[str]], dict[str, str]] = {}
        self._libraries: dict[tuple[str, ...], set[str]] = {}

    def closure(self, module: str, others: Iterable[str] = ()) -> dict[str, str]:
        """Digests of the modules, and of all they import from edgemake or `module`'s package."""
        request = module, frozenset(others)
        if request not in self._closures:
            if self._path(module) is None:
                raise ModuleNotFoundError(f"a stage names {module}, which has no source file")
            packages = {_PACKAGE, module.partition(".")[0]}
            found: dict[str, str] = {}
            pending = [[name, ""] for name in (module, *request[1])]
            while pending:
                name, member = pending.pop()
                if name.partition(".")[0] not in packages:
                    continue
                if member and self._path(f"{name}.{member}"):
                    name = f"{name}.{member}"
                if name not in found and (path := self._path(name)):
                    found[name], imports = self._read(name, path)
                    pending += imports
            self._closures[request] = dict(sorted(found.items()))
        return self._closures[request]

    def libraries(self, closure: Iterable[str]) -> set[str]:
        """The other packages that the modules of a `closure` import, by their installed names."""
        if (modules := tuple(closure)) not in self._libraries:
            imported = {name for module in modules for name, _ in self._modules[module][1]}
            own = {module.partition(".")[0] for module in modules} | {_PACKAGE}
            tops = {name.partition(".")[0] for name in imported} - own - sys.stdlib_module_names
            self._libraries[modules] = {_DISTRIBUTIONS.get(name, name) for name in tops - _PLUMBING}
        return self._libraries[modules]

    def is_current(self, closure: dict[str, str], since: int) -> bool:
        """Whether a process that began to import at `since` (ns) can only have loaded this code."""
        return all(
            (path := self._path(name))
            and path.exists()
            and not since < path.stat().st_ctime_ns <= time.time_ns()
            and _digest(path.read_bytes()) == digest
            for name, digest in closure.items()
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
            self._paths[module] = next((path for path in options if path.is_file()), None)
        return self._paths[module]

    def _read(self, module: str, path: Path) -> tuple[str, list[list[str]]]:
        if module not in self._modules:
            source = path.read_bytes()
            digest, note = _digest(source), self._notes / module
            seal, _, imports = read_note(note).partition(" ")
            if seal != digest_text(digest + imports):
                package = module if path.name == "__init__.py" else module.rpartition(".")[0]
                imports = json.dumps(sorted(set(_imports(ast.parse(source, path), package))))
                write_note(note, f"{digest_text(digest + imports)} {imports}")
            self._modules[module] = digest, json.loads(imports)
        return self._modules[module]
