"""The stage that writes a task's small files, such as labels.json."""

from collections.abc import Mapping
from typing import Any

from edgemake.engine.step import Job


def write(job: Job[Mapping[str, str]]) -> dict[str, Any]:
    for name, text in job.params.items():
        (job.out / name).write_bytes(text.encode(errors="replace"))
    return {}
