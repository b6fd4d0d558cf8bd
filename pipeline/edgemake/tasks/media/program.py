"""A file of several methods in the real runtime, and the loop that writes with one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import Problem, VerificationError
from edgemake.graph.spec import PREPROCESSOR, Floats
from edgemake.runtime.native import load_program
from edgemake.tasks.common.protocol import Call, Setup, Started


def place_of(model: Path, method: str) -> tuple[Path, str]:
    """The file that has a method, and its name there."""
    return (model.with_stem(method), "forward") if method == PREPROCESSOR else (model, method)


def open_methods(model: Path) -> Call:
    """The result raises RuntimeError where the runtime fails."""
    modules: dict[Path, Any] = {}

    def call(method: str, *inputs: NDArray[Any]) -> Floats:
        path, name = place_of(model, method)
        if path not in modules:
            modules[path] = load_program(path)
        (output,) = modules[path].run_method(name, [*map(np.ascontiguousarray, inputs)])
        return np.array(np.from_dlpack(output), np.float32)

    return call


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
