"""ExecuTorch's own runtime, loaded the quick way, with its LLM kernels and without its chatter."""

import ctypes
import functools
import importlib.util
import os
import signal
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from edgemake.formats.pte import wheel
from edgemake.formats.pte.data_file import data_beside
from edgemake.runtime import vendor_libraries

_OUTPUTS = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"
_TEXT_RUNNER = "executorch.extension.llm.runner._llm_runner"


def do_without_torch() -> None:
    """Spare this process torch's import, which takes seconds and 400 MB. Its runtime then never
    returns torch's tensors, so this is for our own processes, not for a caller's."""
    if "torch" not in sys.modules:
        os.environ.setdefault(_OUTPUTS, "executorch")


def _link_torch(library: str) -> None:
    """ExecuTorch's kernels and text runner need torch's shared libraries, but not its Python."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec and spec.origin and os.environ.get(_OUTPUTS) == "executorch":
        with suppress(OSError):  # another platform's torch knows best how to load itself
            ctypes.CDLL(str(Path(spec.origin).parent / "lib" / library))
            return
    importlib.import_module("torch")


@functools.cache
def runtime() -> Any:
    """The `portable_lib` module. The kernels' Python packages would double the import time."""
    with native_output():
        _link_torch("libtorch_cpu.so")
        from executorch.extension.pybindings import portable_lib

        for kernels in (wheel.LLM_KERNELS, wheel.QUANTIZED_KERNELS):
            ctypes.CDLL(str(wheel.wheel_file(kernels)))
    return portable_lib


def text_runner_module() -> Any:
    """The C++ text runner's bindings, without their package, which imports torch."""
    if _TEXT_RUNNER not in sys.modules:
        runtime()
        _link_torch("libtorch_python.so")
        path = wheel.wheel_file(wheel.TEXT_RUNNER)
        spec = importlib.util.spec_from_file_location(_TEXT_RUNNER, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[_TEXT_RUNNER] = module
    return sys.modules[_TEXT_RUNNER]


@contextmanager
def _before_abort(action: Callable[[], object]) -> Iterator[None]:
    """Some of ExecuTorch's kernels call abort(), which Python's own signal handlers never see."""
    install, handler = ctypes.CDLL(None).signal, ctypes.CFUNCTYPE(None)(action)
    install.argtypes, install.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    before = install(signal.SIGABRT, handler)
    try:
        yield
    finally:
        install(signal.SIGABRT, before)


@contextmanager
def native_output(
    streams: tuple[int, ...] = (1, 2), last_words: Callable[[str], str] | None = None
) -> Iterator[Callable[[], str]]:
    """Keep what C++ prints off stdout and stderr. Yields a function that gives the text so far.

    An exception leaving the block carries the text as a note. EDGEMAKE_VERBOSE echoes it. If C++
    aborts the process, stderr gets what `last_words` makes of the text.
    """
    libc = ctypes.CDLL(None)
    with tempfile.TemporaryFile() as log:

        def text() -> str:
            sys.stdout.flush()
            sys.stderr.flush()
            libc.fflush(None)
            size = os.fstat(log.fileno()).st_size
            return os.pread(log.fileno(), size, 0).decode(errors="replace")

        text()
        saved = {fd: os.dup(fd) for fd in streams}

        def say_why() -> None:
            assert last_words
            os.write(saved[2], f"{last_words(text())}\n".encode())

        try:
            for fd in saved:
                os.dup2(log.fileno(), fd)
            with _before_abort(say_why) if last_words else nullcontext():
                yield text
        except Exception as error:
            error.add_note(text())
            raise
        finally:
            printed = text()
            for fd, original in saved.items():
                os.dup2(original, fd)
                os.close(original)
            if os.environ.get("EDGEMAKE_VERBOSE"):
                sys.stderr.write(printed)


def runtime_for(path: Path) -> Any:
    """The runtime, with the vendor's libraries that this program's delegates need."""
    library = runtime()  # first: after Qualcomm's libunwind, a C++ exception would crash
    if vendors := _backend_ids(path):
        importlib.import_module("torch")  # likewise, as a later stage may want it
        vendor_libraries.preload(vendors)
    return library


def _backend_ids(path: Path) -> list[str]:
    with path.open("rb") as file:
        magic, size = struct.unpack("<8x4s4xQ", file.read(24).ljust(24))
        program = file.read(min(size, path.stat().st_size) if magic == b"eh00" else -1)
    return [name for name in vendor_libraries.EXTRAS if name.encode() in program]


def data_file(path: Path) -> str | None:
    """The weights that belong to a program, if it keeps them in a .ptd beside it."""
    return str(data) if (data := data_beside(path)) else None


def load_program(path: Path) -> Any:
    """An ExecuTorchModule. Its methods load on first use, and raise RuntimeError if they cannot."""
    library = runtime_for(path)
    with native_output():
        return library._load_for_executorch(str(path), data_file(path))


@contextmanager
def weights_cache() -> Iterator[None]:
    """XNNPACK's weights cache, which the Android and iOS packages turn on. It shares packed weights
    by name, and frees the data that they were packed from."""
    backend, option = "XnnpackBackend", "weight_cache_enabled"
    before = runtime()._get_option(backend, {option: False})
    runtime()._set_option(backend, {option: True})  # for the whole process
    try:
        yield
    finally:
        runtime()._set_option(backend, before)
