"""One file a family. Nothing outside this package names one, and nothing lists them."""

import importlib
import pkgutil

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder

_MODULES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if not module.ispkg
]

# By `model_type`.
FAMILIES: dict[str, type[Decoder]] = {
    family.NAME: family
    for module in _MODULES
    for family in vars(module).values()
    if isinstance(family, type) and issubclass(family, Decoder) and family is not Decoder
}
ENCODERS: dict[str, type[Encoder]] = {
    family.NAME: family
    for module in _MODULES
    for family in vars(module).values()
    if isinstance(family, type) and issubclass(family, Encoder) and family is not Encoder
}
