"""What the tasks share whose model writes a text about a clip or about pictures."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import Problem, VerificationError
from edgemake.graph.ops import PADDED
from edgemake.graph.spec import Floats
from edgemake.tasks.common.model import Setup, Started
from edgemake.tasks.common.task import Task
from edgemake.tasks.common.usage import code

TOO_LONG = "texts as long as the context"


class WritingTask(Task):
    """It calls the methods that one of ExecuTorch's runners calls."""

    PRECISION, RULED_OUT = 1e-3, PADDED / 2
    PROBED = 2  # each takes seconds


def stopping_rows(manifest: Mapping[str, Any]) -> dict[str, str]:
    """For the table of USAGE.md."""
    return {
        "Stop ids": code(list(manifest["metadata"]["eos_ids"])),
        "Context": f"{manifest['recipe']['export']['context_length']} tokens",
    }


def longs(*values: Any) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def write(
    started: Started, setup: Setup, most: int, choose: Callable[[Floats], Any] = np.argmax
) -> tuple[list[int], bool]:
    """The tokens before an eos id, and whether `most` or the context's end came first."""
    logits, written = started.logits, list[int]()
    while True:
        if not np.isfinite(logits).all():
            message = "the model's logits are NaN or infinite"
            raise VerificationError(Problem(message, "check the checkpoint, and build it again"))
        if (token := int(choose(logits.ravel()))) in setup.eos_ids:
            return written, False
        position = started.position + len(written)
        written.append(token)
        if len(written) == most or position == setup.context:
            return written, True
        logits = started.feed(token, position)


def follow(started: Started, setup: Setup, tokens: list[int]) -> list[Floats]:
    """The logits before each of `tokens` and after the last, as far as the context holds them."""
    fitting = zip(tokens, range(started.position, setup.context), strict=False)
    return [started.logits, *(started.feed(token, position) for token, position in fitting)]
