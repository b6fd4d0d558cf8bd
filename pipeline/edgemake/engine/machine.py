"""The cores and memory that this process may use, within a container's limits."""

import math
import os
from pathlib import Path

from edgemake.engine.disk import read_note


def _control_group(name: str) -> list[list[str]]:
    """The words of a cgroup v2 file, for this process's group and each group above it."""
    top = Path("/sys/fs/cgroup")
    group = Path(read_note(Path("/proc/self/cgroup")).partition("0::/")[2].strip())
    return [read_note(top / level / name).split() for level in (group, *group.parents)]


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        math.ceil(int(words[0]) / int(words[1]))
        for words in _control_group("cpu.max")
        if words and words[0].isdigit()
    ]
    return min([count or 1, *quotas])


def most_threads() -> int:
    """The threads that one step may have: every core, unless OMP_NUM_THREADS says fewer."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores(), int(stated)) if stated.isdecimal() and int(stated) else cores()


def _within_limits(memory: int) -> int:
    limits = [int(w[0]) for w in _control_group("memory.max") if w and w[0].isdigit()]
    return min([memory, *limits])


def free_memory() -> int:
    import psutil

    return _within_limits(psutil.virtual_memory().available)


def total_memory() -> int:
    return _within_limits(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
