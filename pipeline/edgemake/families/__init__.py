"""One file a family. Nothing outside this package names one, and nothing lists them."""

import importlib
import pkgutil
from typing import Any

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.media import Media

_MODULES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if not module.ispkg
]


def _built_on(base: type) -> dict[str, Any]:
    found = (value for module in _MODULES for value in vars(module).values())
    kinds: list[Any] = [each for each in found if isinstance(each, type) and each is not base]
    return {family.NAME: family for family in kinds if issubclass(family, base)}


# By `model_type`.
FAMILIES: dict[str, type[Decoder]] = _built_on(Decoder)
ENCODERS: dict[str, type[Encoder]] = _built_on(Encoder)
MEDIA: dict[str, type[Media]] = _built_on(Media)
