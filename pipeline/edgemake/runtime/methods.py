"""Calls to any method of a .pte, in the real runtime."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.graph.spec import PREPROCESSOR
from edgemake.runtime.native import load_program

RUNNER = "the ExecuTorch runtime on this machine"

Arrays = Sequence[NDArray[Any]]
# A method's name and the inputs of several calls to it, to the outputs of each call. The calls
# come together so that PyTorch can read a large model's weights once for all of them.
Methods = Callable[[str, Sequence[Arrays]], list[Arrays]]
Batch = tuple[str, Sequence[Arrays], list[Arrays]]  # a method, the calls' inputs, their outputs


def place_of(model: Path, method: str) -> tuple[Path, str]:
    """The file that has a method, and the method's name in that file."""
    return (model.with_stem(method), "forward") if method == PREPROCESSOR else (model, method)


def recorded(methods: Methods, log: list[Batch]) -> Methods:
    """The same methods, which note each batch of calls in `log`."""

    def recording(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        log.append((method, calls, outputs := methods(method, calls)))
        return outputs

    return recording


def open_methods(model: Path) -> Methods:
    """The result raises RuntimeError where the runtime fails."""
    modules: dict[Path, Any] = {}

    def methods(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        path, name = place_of(model, method)
        if path not in modules:
            modules[path] = load_program(path)
        results = (
            modules[path].run_method(name, [np.asarray(each, order="C") for each in inputs])
            for inputs in calls
        )
        return [[np.from_dlpack(output).copy() for output in outputs] for outputs in results]

    return methods
