"""The main loop of a worker process: read a call, run it, reply, and stay warm for the next.

A request that is only a module's name asks for its import, ahead of the call that needs it.
"""

import contextlib
import copy
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from edgemake.engine.call import Call, CrashError, crash_of, invoke
from edgemake.errors import EdgemakeError

# Tracing and lowering make millions of objects, and Python's default collects after every 700.
_GC_THRESHOLDS = 100_000, 20, 20
# torch cannot be imported twice, so the stage's own try would hide why the first one failed.
_failed_imports: list[Exception] = []


def _die_with_parent(lifeline: int) -> None:
    """End this process and its children when the parent's end of the pipe closes."""
    if hasattr(fcntl, "F_SETSIG"):  # the kernel does it, even while native code holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)  # for libraries that are not loaded yet
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def _return_memory() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


def _import(module: str, send: Callable[[str, Any], None]) -> None:
    if module not in sys.modules:
        start = time.monotonic()
        gc.disable()  # nearly all that an import makes lives on
        try:
            importlib.import_module(module)
        except Exception as error:  # it is reported by the stage that needs the module
            _failed_imports.append(error)
        gc.freeze()  # later collections need not walk torch's modules again
        gc.enable()
        send("imported", {module: time.monotonic() - start})


def _serve(call: Call, send: Callable[[str, Any], None]) -> tuple[str, Any]:
    _use_threads(call.threads)
    _import(call.module, send)
    try:
        return "result", invoke(call, lambda done, total: send("progress", (done, total)))
    except (EdgemakeError, CrashError) as error:
        if _failed_imports and call.module not in sys.modules and isinstance(error, CrashError):
            return "error", crash_of(_failed_imports[0])
        return "error", copy.copy(error)  # without the frames, and the tensors that they hold


def main() -> None:
    requests, replies, lifeline = map(int, sys.argv[1:4])
    for descriptor in (requests, replies, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    gc.set_threshold(*_GC_THRESHOLDS)
    sending = threading.Lock()
    with os.fdopen(requests, "rb") as incoming, os.fdopen(replies, "wb") as outgoing:

        def send(kind: str, value: Any) -> None:
            with sending:
                outgoing.write(pickle.dumps((kind, value)))
                outgoing.flush()

        while incoming.peek(1):
            modules, request = len(sys.modules), pickle.load(incoming)
            if isinstance(request, str):
                _import(request, send)
                continue
            reply = _serve(request, send)
            _return_memory()  # first, since the reply makes the parent weigh this process
            if len(sys.modules) > modules:  # libraries import much more on first use
                gc.freeze()
            send(*reply)
