"""Finds the native libraries of the optional extras, so that the user sets no variable."""

import ctypes
import functools
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from edgemake.errors import Problem, install_extra, raise_errors
from edgemake.formats.pte.wheel import TEXT_RUNNER, wheel_file

_PACKAGES = {"qnn": "onnxruntime_qnn", "openvino": "openvino"}
EXTRAS = {"QnnBackend": "qnn", "OpenvinoBackend": "openvino"}


def _folder(extra: str) -> Path | None:
    """Where the extra's package is. It is not imported: importing OpenVINO reports usage."""
    found = importlib.util.find_spec(_PACKAGES[extra])
    return Path(found.origin).parent if found and found.origin else None


def missing_extra(extra: str) -> list[Problem]:
    """Why this machine lacks the libraries of the "qnn" or "openvino" extra, if it does."""
    host = (sys.platform, platform.machine())
    if host[0] != "linux" or (extra == "qnn" and host[1] != "x86_64"):
        needs = "Linux on x86-64" if extra == "qnn" else "Linux"
        message = f"the {extra} backend needs {needs}, and this is {' on '.join(host)}"
        return [Problem(message, f"use a machine or a container with {needs}", key="backend.name")]
    if _folder(extra) is None:
        message = f"the {extra} backend needs the {extra} extra, which is not installed"
        return [Problem(message, install_extra(extra), key="backend.name")]
    return []


@functools.cache
def load(extra: str) -> None:
    """Make ExecuTorch find the extra's libraries in this process."""
    raise_errors(missing_extra(extra))
    folder = _folder(extra)
    assert folder is not None
    if extra == "qnn":
        # Any value stops ExecuTorch from downloading the SDK. It then opens the libraries by
        # their bare names, which the loader matches against those already loaded.
        os.environ.setdefault("QNN_SDK_ROOT", "")
        # Loaded after Qualcomm's libunwind, GCC's would bind to it, and any C++ exception crash.
        ctypes.CDLL("libstdc++.so.6")
        for name in ("libQnnHtp.so", "libQnnSystem.so"):
            ctypes.CDLL(str(folder / name))
    else:
        library = min((folder / "libs").glob("libopenvino_c.so*"))
        os.environ.setdefault("OPENVINO_LIB_PATH", str(library))


def preload(backend_ids: Iterable[str]) -> None:
    """Call after importing the runtime, and before loading a program that has these delegates."""
    for extra in sorted({EXTRAS[name] for name in backend_ids if name in EXTRAS}):
        if extra == "qnn":
            # Running a program makes Qualcomm's copy of RE2 global. A text runner or tokenizer
            # that is loaded later would call that in place of its own, and crash.
            ctypes.CDLL(str(wheel_file(TEXT_RUNNER)))
            importlib.import_module("pytorch_tokenizers")
        load(extra)
