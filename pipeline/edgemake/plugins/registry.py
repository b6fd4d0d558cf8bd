"""Finding families, tasks, metrics, methods and backends by name, whoever defines them."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from edgemake.errors import refuse
from edgemake.plugins.code import ENTRY_POINTS, Code, blaming

T = TypeVar("T")
Plugin = Code | str  # a project's file, or the name of an installed package's entry point

_IN_USE: ContextVar[tuple[ModuleType, ...]] = ContextVar("plugins", default=())
_REGISTRIES: list["Registry[Any]"] = []


@functools.cache
def installed() -> dict[str, ModuleType]:
    """The modules of the `edgemake.plugins` entry points, by the entry points' names."""
    from importlib.metadata import entry_points

    modules = {}
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            with blaming():
                modules[entry.name] = importlib.import_module(entry.module)
        except (ImportError, SyntaxError) as error:
            message = f"the installed plugin {entry.name} cannot be imported: {error}"
            raise refuse(message, "repair its package, or uninstall it") from error
    return modules


def _load(plugin: Plugin) -> ModuleType:
    if isinstance(plugin, Code):
        return plugin.load()
    if plugin not in installed():
        message = f"no installed package has the plugin {plugin}"
        fix = f"install the package with that {ENTRY_POINTS} entry point, or name a .py file"
        raise refuse(message, fix, key="plugins")
    return installed()[plugin]


def definitions(plugin: Plugin) -> dict[str, list[str]]:
    """The names that a plugin defines, by kind. One that defines nothing is an InputError."""
    module, found = _load(plugin), dict[str, list[str]]()
    with blaming():
        for registry in _REGISTRIES:
            for name in registry.defined_by(module):
                found.setdefault(registry.kind, []).append(name)
    if not found:
        message = f"{getattr(plugin, 'name', plugin)} defines no family, task, method or backend"
        fix = "subclass one from edgemake.extend, and give the class a NAME"
        raise refuse(message, fix, key="plugins")
    return dict(sorted(found.items()))


@contextlib.contextmanager
def using(plugins: Iterable[Plugin]) -> Iterator[None]:
    """Within it the registries have what `plugins` define, and their errors name their lines."""
    token = _IN_USE.set(tuple(_load(each) for each in plugins if definitions(each)))
    try:
        with blaming():
            yield
    finally:
        _IN_USE.reset(token)


class Registry(Mapping[str, T]):
    """All of one kind by name: a recipe's plugins hide edgemake's, which hide installed ones.

    A module defines one with a subclass of `base` that has a NAME of its own, or with a public
    instance of `base`, which without a NAME has the module's. A class is made into an instance,
    unless the registry holds `classes`. edgemake's are in `package` or its modules; asking for one
    that is named like its module imports no other.

    A step gets what it needs in its params, and never looks a name up: only so does its key cover
    the code, and only so does a worker load it.
    """

    def __init__(self, kind: str, base: Any, package: str, *, classes: bool = False) -> None:
        self.kind, self._base, self._package, self._classes = kind, base, package, classes
        self.defined_by = functools.cache(self._scan)
        _REGISTRIES.append(self)

    @functools.cached_property
    def _bundled(self) -> list[str]:
        folders = getattr(importlib.import_module(self._package), "__path__", [])
        return [module.name for module in pkgutil.iter_modules(folders)]

    def _scan(self, module: ModuleType) -> dict[str, T]:
        found: dict[str, Any] = {}
        own = module.__name__
        for variable, value in vars(module).items():
            if isinstance(value, type):
                is_own = f"{value.__module__}.".startswith(f"{own}.") and vars(value).get("NAME")
                if is_own and self._base in value.__mro__[1:]:
                    found[vars(value)["NAME"]] = value if self._classes else value()
            elif variable[0] != "_" and not self._classes and isinstance(value, self._base):
                found[getattr(value, "NAME", own.rpartition(".")[2])] = value
        return found

    def _of(self, modules: Iterable[ModuleType]) -> dict[str, T]:
        found: dict[str, T] = {}
        for module in modules:
            for name, value in self.defined_by(module).items():
                if found.setdefault(name, value) is not value:
                    message = f"{Path(module.__file__ or '').name} defines a second {self.kind}"
                    raise refuse(f"{message} named {name}", "rename or remove one")
        return found

    def _own(self, names: Iterable[str]) -> dict[str, T]:
        modules = (
            [f"{self._package}.{name}" for name in names] if self._bundled else [self._package]
        )
        return self._of(map(importlib.import_module, modules))

    @functools.cached_property
    def _all_own(self) -> dict[str, T]:
        return self._own(self._bundled)

    def outside(self) -> dict[str, T]:
        """Those of plugins."""
        return self._of(installed().values()) | self._of(_IN_USE.get())

    def __getitem__(self, name: str) -> T:
        module = str(name).replace("-", "_")
        near = self._own([module] if module in self._bundled else []) | self._of(_IN_USE.get())
        if not self._classes:  # edgemake's instances are all named like their modules
            near = self._of(installed().values()) | near
        return near[name] if name in near else (self.outside() | self._all_own)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all_own | self.outside())

    def __len__(self) -> int:
        return len([*iter(self)])


def defined(kind: str) -> dict[str, Any]:
    """What the plugins in use and the installed ones define of a kind, such as "backend"."""
    installed()  # a plugin imports edgemake.extend, and that makes the registries
    return {n: v for each in _REGISTRIES if each.kind == kind for n, v in each.outside().items()}
