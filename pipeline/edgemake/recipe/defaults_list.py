"""Has Hydra follow a defaults list, through files that edgemake has read within its limits."""

import copy
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import OmegaConf

Head = tuple[list[Any], str | None]  # a file's defaults list, and its `# @package`
_STARTING = threading.Lock()


@functools.cache
def _loader() -> ConfigLoader:
    """A Hydra of our own. A calling program keeps its instance, its job and its version base."""
    shared, base = GlobalHydra.instance(), VersionBase.instance()
    callers, shared.hydra = shared.hydra, None
    VersionBase.set_instance(copy.copy(base))
    try:
        hydra.initialize_config_dir("/", JobRuntime().get("name"), version_base=None)
        return shared.config_loader()
    finally:
        shared.hydra = callers
        VersionBase.set_instance(base)


def expand(config: str, read: Callable[[str], Head | None], most: int) -> list[tuple[str, str]]:
    """The (config, package) pairs that `config` brings in, in the order in which they merge.

    Raises Hydra's errors, and OverflowError once more than `most` files have been followed.
    """
    own: dict[str, Head] = {"_top_": ([config], None), "hydra/config": ([], None)}
    visits = []

    class Counted(ConfigResult):
        def __getattribute__(self, name: str) -> Any:
            visits.extend([name] if name == "header" else [])
            if len(visits) > 2 * (most + len(own)):  # Hydra reads it twice a visit
                raise OverflowError
            return super().__getattribute__(name)

    class Source(ConfigSource):
        scheme = staticmethod(lambda: "edgemake")
        available = is_group = list = lambda *_, **__: []  # type: ignore[assignment]

        def is_config(self, config_path: str) -> bool:
            return bool(own.get(config_path) or read(config_path))

        def load_config(self, config_path: str) -> ConfigResult:
            defaults, package = own.get(config_path) or read(config_path) or ([], None)
            body = OmegaConf.create({"defaults": defaults})
            return Counted(self.provider, config_path, body, {"package": package})

    with _STARTING, warnings.catch_warnings(action="ignore"):
        loader = copy.deepcopy(_loader())
        loader.get_sources()[:] = [Source("edgemake", "edgemake://")]
        found = loader.compute_defaults_list("_top_", [], RunMode.RUN).defaults
    return [(e.config_path, e.package or "") for e in found if e.config_path not in own]
