"""The record of a finished step, as the local and the shared store both keep it."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from edgemake.engine.digests import digest_text

FORMAT = 1


class DamagedError(Exception):
    """Stored bytes are not those that were written."""


@dataclass(frozen=True)
class Record:
    key: str
    stage: str
    label: str
    seconds: float
    files: Mapping[str, Mapping[str, Any]]  # name -> sha256, bytes
    result: Mapping[str, Any]

    @property
    def digest(self) -> str:
        return digest_text(json.dumps([self.files, self.result]))

    def dump(self) -> str:
        return json.dumps({"format": FORMAT, "digest": self.digest, **asdict(self)})


def stays_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def parse_record(text: str | bytes, key: str) -> Record:
    """The record of `key`, whole, and naming no file outside its own folder."""
    try:
        fields = json.loads(text)
        version, digest = fields.pop("format"), fields.pop("digest")
        record = Record(**fields)
        sound = (
            (version, record.key, record.digest) == (FORMAT, key, digest)
            and isinstance(record.result, dict)
            and isinstance(record.stage, str)
            and isinstance(record.seconds, int | float)
            and all(
                stays_inside(name)
                and re.fullmatch("[0-9a-f]{64}", file["sha256"])
                and isinstance(file["bytes"], int)
                for name, file in record.files.items()
            )
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        sound = False
    if not sound:
        raise DamagedError("its record is unreadable")
    return record
