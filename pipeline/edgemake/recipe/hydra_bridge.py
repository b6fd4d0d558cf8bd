"""All that edgemake asks of Hydra and OmegaConf's insides, which are imported here only.

Hydra gets its configs from a repository in memory, because its own file source has no limits
and no line numbers. So it also reads no search path and loads no plugin.
"""

import contextlib
import functools
import json
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf, StringNode
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from edgemake.errors import InputError, Problem

MAX_FILES = 100
_TOP = "_top_"
_GLOBALS = threading.RLock()  # Hydra's instance and OmegaConf's resolvers belong to the process
# What composing reads of Hydra's own settings. Its launchers and logging would take 60 ms more.
_HYDRA = {
    "overrides": {"hydra": [], "task": []},
    "runtime": {
        "choices": {},
        "version_base": StringNode(),
        **dict.fromkeys(("version", "cwd", "config_sources")),
    },
    "job": {
        "name": "edgemake",
        "env_copy": [],
        "config_name": None,
        "override_dirname": None,
        "config": {"override_dirname": {"kv_sep": "=", "item_sep": ",", "exclude_keys": []}},
    },
}


@dataclass(frozen=True)
class Config:
    """A file as Hydra sees it. `where` is the place of its defaults list."""

    defaults: Sequence[Any]
    package: str | None
    where: str = ""
    body: Mapping[str, Any] = field(default_factory=dict)


class Missing(Exception):
    """A defaults list names `config`, and no file has that name."""

    def __init__(self, config: str) -> None:
        self.config = config


class _Repository(ConfigRepository):
    def __init__(self, top: Config, read: Callable[[str], Config | None], limit: int) -> None:
        self.sources = []
        self.top, self.read, self.last = top, read, top
        self.loads_left = 2 * limit  # Hydra loads each file twice

    def __deepcopy__(self, memo: Any) -> "_Repository":
        return self

    def config_exists(self, config_path: str) -> bool:
        return config_path == _TOP or self.read(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult | None:
        config = self.top if config_path == _TOP else self.read(config_path)
        if config is None:
            return None
        self.loads_left -= 1
        if config.defaults:
            self.last = config
        if self.loads_left < 0:
            message = f"files extend one another in a circle, or more than {MAX_FILES} times"
            fix = "remove the entry of `defaults` that leads back to this file"
            raise InputError(Problem(message, fix, where=self.last.where))
        listed = OmegaConf.create(list(config.defaults))
        return ConfigResult(
            provider="edgemake",
            path=config_path,
            config=OmegaConf.create(dict(config.body)),
            header={"package": config.package},
            defaults_list=self._create_defaults_list(config_path, listed),
            is_schema_source=True,  # or Hydra would look for a schema of the same name
        )


@contextlib.contextmanager
def only_resolvers(
    kept: Collection[str] = (), own: Mapping[str, Callable[..., Any]] | None = None
) -> Iterator[None]:
    """Whatever a calling program has registered, such as `eval`, is out of a recipe's reach."""
    with _GLOBALS:
        before = BaseContainer._resolvers
        BaseContainer._resolvers = {name: before[name] for name in kept if name in before}
        try:
            for name, resolver in (own or {}).items():
                OmegaConf.register_new_resolver(name, resolver)
            yield
        finally:
            BaseContainer._resolvers = before


def expand(top: Config, read: Callable[[str], Config | None]) -> list[tuple[str, str]]:
    """The (config, package) pairs that `top` brings in, in the order in which they merge."""
    repository = _Repository(top, read, MAX_FILES)
    try:
        with only_resolvers(), warnings.catch_warnings(action="ignore"):
            found = create_defaults_list(repository, _TOP, [], False, False).defaults
    except MissingConfigException as error:
        raise Missing(error.missing_cfg_file or "") from error
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        problem = Problem(
            "Hydra cannot follow this defaults list",
            "list the files to extend first, then entries such as `override /quant: 8da4w`",
            detail=str(error),
            where=repository.last.where,
        )
        raise InputError(problem) from error
    pairs = [(each.config_path or _TOP, each.package or "") for each in found]
    return [pair for pair in pairs if pair[0] != _TOP]


@functools.lru_cache(maxsize=256)
def _composed(bodies: str) -> dict[str, Any]:
    configs = {str(i): Config([], "recipe", body=b) for i, b in enumerate(json.loads(bodies))}
    top = Config(["_self_", *configs], None, body={"recipe": {}})
    configs["hydra/config"] = Config([], "hydra", body=_HYDRA)
    loader = ConfigLoaderImpl(ConfigSearchPathImpl())
    loader.repository = _Repository(top, configs.get, len(configs) + 1)
    with only_resolvers():
        shared = GlobalHydra.instance()
        callers, shared.hydra = shared.hydra, Hydra("edgemake", loader)
        try:
            return OmegaConf.to_container(hydra.compose(_TOP).recipe)  # type: ignore[return-value]
        finally:
            shared.hydra = callers


def compose_bodies(bodies: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """What Hydra makes of configs with these bodies, earliest first. Equal calls share it."""
    return _composed(json.dumps(bodies))


@functools.lru_cache(maxsize=4096)
def parse_value(text: str) -> Override:
    """The right side of KEY=VALUE. Raises ValueError with the grammar's complaint."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        raise ValueError(str(error).partition("\n")[0]) from error


def unquoted(value: Any) -> Any:
    """One element of a sweep, as plain data."""
    if isinstance(value, list):
        return [unquoted(item) for item in value]
    if isinstance(value, dict):
        return {name: unquoted(item) for name, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
