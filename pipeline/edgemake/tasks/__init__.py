"""One module a task, behind one protocol. Generating text is what the other packages do."""

import importlib
from typing import TYPE_CHECKING

from edgemake.errors import InputError, Problem

if TYPE_CHECKING:
    from edgemake.tasks.common.protocol import MediaTask, ReadingTask

NAMES = ("embedding", "reranking", "speech", "vision")


def get_task(name: str) -> "ReadingTask | MediaTask":
    """The task that a model's `task`, or a manifest's, names."""
    if name not in NAMES:
        raise InputError(Problem(f"this edgemake lacks the task {name!r}", "upgrade edgemake"))
    task: ReadingTask | MediaTask = importlib.import_module(f"{__name__}.{name}").TASK
    return task
