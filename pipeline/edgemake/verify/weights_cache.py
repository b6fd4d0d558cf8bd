"""XNNPACK's weights cache, which the Android and iOS packages turn on."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgemake.runtime.native import runtime

_BACKEND, _OPTION = "XnnpackBackend", "weight_cache_enabled"


@contextmanager
def weights_cache() -> Iterator[None]:
    """It shares packed weights by name, and frees the data that they were packed from."""
    before = runtime()._get_option(_BACKEND, {_OPTION: False})
    runtime()._set_option(_BACKEND, {_OPTION: True})  # for the whole process
    try:
        yield
    finally:
        runtime()._set_option(_BACKEND, before)
