"""`media_family`, until its caller uses `find_family`."""

from collections.abc import Mapping
from typing import Any

from edgemake.checkpoint.config import find_family
from edgemake.families.common.media import Media
from edgemake.formats.discover import Files


def media_family(files: Files, params: Mapping[str, Any]) -> type[Media] | None:
    family = find_family(files, params)
    return family if family and issubclass(family, Media) else None
