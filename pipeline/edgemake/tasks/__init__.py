"""One module a task. No code outside this package asks which task a model has."""

from collections.abc import Mapping
from typing import Any

from edgemake.errors import refuse
from edgemake.graph.spec import TEXT_TASK
from edgemake.plugins.registry import Registry
from edgemake.tasks.common.task import Task

TASKS = Registry[Task]("task", Task, __name__)


def get_task(name: str) -> Task:
    if name not in TASKS:
        fix = f"use one of {', '.join(TASKS)}; or add its plugin, or upgrade edgemake"
        raise refuse(f"this version of edgemake has no task {name!r}", fix, key="task")
    return TASKS[name]


def task_in(manifest: Mapping[str, Any] | None) -> Task:
    """A file without a manifest is taken for a language model's."""
    return get_task((manifest or {}).get("task", TEXT_TASK))


def usage_text(manifest: Mapping[str, Any]) -> str:
    """USAGE.md."""
    return "\n\n".join(["# How to use it", *task_in(manifest).usage(manifest)]) + "\n"
