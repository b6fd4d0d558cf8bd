"""A task's .pte in the real runtime."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgemake.graph.spec import Floats
from edgemake.runtime.native import load_program
from edgemake.tasks.common.codec import Feed

RUNNER = "the ExecuTorch runtime on this machine"


class TaskProgram:
    """It raises RuntimeError where the runtime fails."""

    def __init__(self, path: Path) -> None:
        self._module = load_program(path)

    def outputs(self, feeds: Iterable[Feed]) -> Floats:
        calls = ([np.array([row], np.int64) for row in feed.inputs.values()] for feed in feeds)
        return np.concatenate([np.from_dlpack(self._module.forward(c)[0]).copy() for c in calls])
