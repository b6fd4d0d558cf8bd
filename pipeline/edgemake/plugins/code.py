"""A project's Python file as a value, which a key can cover and another process can load.

Each version of a file is a module of its own, made from the bytes that were read. So the code
that runs is the code that a key names, and no name of the user's hides a library's.
"""

import ast
import builtins
import contextlib
import hashlib
import importlib
import importlib.util
import json
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from edgemake.errors import EdgemakeError, InputError, Problem, refuse
from edgemake.observed import observe

ENTRY_POINTS = "edgemake.plugins"
_KNOWN: dict[str, "Code"] = {}  # by package
_DISTRUSTED = ContextVar[tuple[str, Callable[[str], bool]] | None]("distrusted", default=None)


def imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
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
            yield from imports(child, package)


def _dotted(name: str) -> str:
    """The module of a file or folder: models/kws.py is models.kws."""
    parts = Path(name.removesuffix(".py")).parts
    return ".".join(part.replace(".", "_") for part in parts if part != "__init__")


@dataclass(frozen=True)
class Code:
    """The file `name`, with the project's files that it imports. Names start at `root`."""

    root: Path
    name: str
    files: Mapping[str, str] = field(repr=False, hash=False)
    beside: tuple[str, ...]  # the top-level imports that are found beside the file, not at the root
    libraries: tuple[tuple[str, str], ...] = field(repr=False)  # its imports from elsewhere

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_data(), sort_keys=True).encode()).hexdigest()

    def as_data(self) -> dict[str, Any]:
        """For JSON. `Code(root, **data)` is the same code again."""
        return {name: getattr(self, name) for name in ("name", "files", "beside", "libraries")}

    @property
    def package(self) -> str:
        """The package that holds its modules, which can be imported from then on."""
        name = "_code_" + hashlib.sha256(f"{self.root!a}{self.digest}".encode()).hexdigest()[:16]
        if _Importer not in sys.meta_path:
            sys.meta_path.insert(0, _Importer)
        _KNOWN[name] = self
        return name

    def load(self) -> ModuleType:
        """Run the file, once in each process. What it raises is an InputError at its line."""
        with blaming():
            return importlib.import_module(f"{self.package}.{_dotted(self.name)}".rstrip("."))

    def member(self, name: str, key: str | None = None) -> Any:
        """What the file defines under `name`. `key` is the recipe key that asks for it."""
        if not hasattr(module := self.load(), name):
            fix = "define it there, or correct the name"
            raise refuse(f"{self.name} defines no {name}", fix, key=key)
        return getattr(module, name)

    def holds(self, module: str) -> bool:
        return not module or any(f"{_dotted(n)}.".startswith(f"{module}.") for n in self.files)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """`__import__` for these files, which finds the project's modules in their package."""
        top = name.partition(".")[0]
        folder = _dotted(str(Path(self.name).parent)) if top in self.beside else ""
        is_library = level or any(module == name for module, _ in self.libraries)
        if is_library or not self.holds(f"{folder}.{top}".lstrip(".")):
            return builtins.__import__(name, globals, locals, fromlist, level)
        home = f"{self.package}.{folder}".rstrip(".")
        builtins.__import__(f"{home}.{name}", fromlist=fromlist)
        return sys.modules[f"{home}.{name if fromlist else top}"]


def code_of(module: str) -> Code | None:
    """The project's code that a module's name belongs to, if any."""
    return _KNOWN.get(module.partition(".")[0])


def _file_of(module: str) -> str | None:
    code = code_of(module)
    names = code.files if code else ()
    return next((name for name in names if _dotted(name) == module.partition(".")[2]), None)


class _Importer:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (code := code_of(name)) or not code.holds(name.partition(".")[2]):
            return None
        is_folder = Path(_file_of(name) or "__init__").stem == "__init__"
        return ModuleSpec(name, cls, is_package=is_folder)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if (code := code_of(module.__name__)) and (name := _file_of(module.__name__)):
            module.__file__ = str(code.root / name)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": code._import}
            exec(compile(code.files[name], module.__file__, "exec"), vars(module))


@contextlib.contextmanager
def distrusting(
    origin: str | None, is_known: Callable[[str], bool] = lambda digest: False
) -> Iterator[None]:
    """Within it, code is named by `origin` and not by the user, so only known digests may run."""
    token = _DISTRUSTED.set((origin, is_known) if origin else None)
    try:
        yield
    finally:
        _DISTRUSTED.reset(token)


def require_trust(name: str, digest: str = "") -> None:
    if (distrust := _DISTRUSTED.get()) and not distrust[1](digest):
        message = f"{distrust[0]} would run code that came from elsewhere: {name}"
        raise refuse(message, "if you trust its authors, add --trust-code")


def _require_inside(path: Path, root: Path, key: str | None) -> None:
    if not path.is_relative_to(root) or not path.resolve().is_relative_to(root.resolve()):
        message = f"{path} can run code, and is not inside the project"
        raise refuse(message, f"if you trust it, copy it into {root}", key=key)


def require_own(path: Path, root: Path, key: str | None = None) -> None:
    """Call this before using a file that can run code: it must be the project's, and trusted."""
    _require_inside(path, root, key)
    if _DISTRUSTED.get():
        with path.open("rb") as file:
            require_trust(path.name, hashlib.file_digest(file, "sha256").hexdigest())


def _reached(folder: Path, module: str, member: str) -> list[Path]:
    """The files under `folder` that `from module import member` runs."""
    parts = [*filter(None, [*module.split("."), member])]
    places = [folder.joinpath(*parts[:size]) for size in range(1, len(parts) + 1)]
    files = (file for p in places for file in (p.with_name(f"{p.name}.py"), p / "__init__.py"))
    return [file for file in files if file.is_file()]


def read_code(path: Path, root: Path, key: str | None = None) -> Code:
    """Read a Python file of the project at `root`, and run none of it.

    An import is looked for beside the file, then at the root, then among installed packages.
    """
    if path.suffix != ".py" or not path.is_file():
        fix = "give the path of a .py file, from the project's root"
        raise refuse(f"there is no Python file {path}", fix, key=key)
    files: dict[str, str] = {}
    beside, libraries, pending = set(), set(), [path]
    while pending:
        _require_inside(file := pending.pop(), root, key)
        if (name := file.relative_to(root).as_posix()) in files:
            continue
        try:
            files[name] = importlib.util.decode_source(file.read_bytes())
            package = f"_.{_dotted(str(Path(name).parent))}".rstrip(".")
            found = list(imports(ast.parse(files[name], name), package))
        except (SyntaxError, ValueError, ImportError, RecursionError, MemoryError) as error:
            message = f"{name} is not valid Python: {getattr(error, 'msg', error)}"
            where = f"{name}:{getattr(error, 'lineno', None) or 1}"
            raise refuse(message, "correct it; save it as UTF-8", where=where) from None
        for module, member in found:
            top = module.partition(".")[0]
            near, far = (_reached(folder, module, member) for folder in (path.parent, root))
            if top == "_":
                pending += _reached(root, module[2:], member)
            elif top in ("edgemake", *sys.stdlib_module_names) or (near or far) in ([], [file]):
                libraries.add((module, member))
            else:
                pending += near or far
                beside |= {top} if near else set()
    name = path.relative_to(root).as_posix()
    code = Code(root, name, files, tuple(sorted(beside)), tuple(sorted(libraries)))
    require_trust(name, code.digest)
    observe("code", json.dumps([str(path), str(root)]), code.digest)
    return code


def _unpacked(codes: list[Code], data: bytes) -> Any:
    _KNOWN.update({code.package: code for code in codes})
    return pickle.loads(data)


@dataclass(frozen=True)
class Parcel:
    """Pickles as `value`, together with the project's code that `value` names."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        data = pickle.dumps(self.value)
        return _unpacked, ([code for n, code in [*_KNOWN.items()] if n.encode() in data], data)


def blame(error: BaseException) -> Problem | None:
    """`error` at the last line of a project's file or an installed plugin that it came through."""
    from importlib.metadata import entry_points

    installed = {each.module.partition(".")[0] for each in entry_points(group=ENTRY_POINTS)}
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        module = frame.f_globals.get("__name__", "")
        if code_of(module) or module.partition(".")[0] in installed:
            file = _file_of(module) or frame.f_code.co_filename
            said = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            detail = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
            return Problem(f"{file} raised {said}", "correct it", detail, where=f"{file}:{line}")
    return None


@contextlib.contextmanager
def blaming() -> Iterator[None]:
    """What outside code raises within it becomes an InputError with that code's file and line."""
    try:
        yield
    except (EdgemakeError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if problem := blame(error):
            raise InputError(problem) from error
        raise
