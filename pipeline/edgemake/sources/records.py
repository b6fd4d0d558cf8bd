"""Small JSON files that are replaced whole, so that a reader never sees half of one."""

import json
from pathlib import Path
from typing import Any

from edgemake.engine.disk import replacing
from edgemake.observed import observe


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps(record, indent=2) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in `path`; empty if the file is missing or holds anything else."""
    try:
        observe("content", path, data := path.read_bytes())
        record = json.loads(data)
    except (FileNotFoundError, ValueError):
        observe("content", path, None)
        return {}
    return record if isinstance(record, dict) else {}
