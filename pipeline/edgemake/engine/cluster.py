"""The driver's side of `launcher=ray`. The graph stays here; single steps go to the nodes."""

import contextlib
import logging
import os
import re
import socket
import sys
from collections.abc import Callable
from typing import Any

from edgemake.engine.call import Report
from edgemake.engine.cluster_node import Order, work_on_node
from edgemake.engine.keys import Description
from edgemake.engine.produce import Work
from edgemake.engine.record import DamagedError, Record
from edgemake.engine.shared import Shared, UnavailableError
from edgemake.engine.step import Output
from edgemake.errors import EdgemakeError, InputError, Problem, install_extra
from edgemake.plugins.code import Parcel

_KEY = "launcher.address"
_ATTEMPTS = 4  # of a step whose node dies


class _ClusterError(Exception):
    """The cluster cannot run a step, for a reason that would not stop this machine."""


def _probe(address: str) -> None:
    """Fail in seconds where Ray itself would keep trying for minutes."""
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        fix = "give the head node's HOST:PORT, as `ray start --head` prints it"
        raise InputError(Problem(f"{address} is not the address of a Ray cluster", fix, key=_KEY))
    socket.create_connection((match[1], int(match[2])), timeout=5).close()


def _connect(ray: Any, address: str | None) -> None:
    """Join a running cluster. None is ever started here."""
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    verbose = bool(os.environ.get("EDGEMAKE_VERBOSE"))
    try:
        if address != "auto":
            _probe(address)
        level = logging.INFO if verbose else logging.ERROR
        ray.init(address=address, log_to_driver=verbose, logging_level=level)
    except (OSError, RuntimeError) as error:
        fix = f"start one with `ray start --head`, set {_KEY}, or build with launcher=local"
        message = f"cannot join a Ray cluster at {address}"
        raise EdgemakeError(Problem(message, fix, str(error), key=_KEY)) from error


class Cluster:
    def __init__(
        self, address: str | None, shared: Shared, warn: Callable[[Problem], None]
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError as error:
            fix = f"{install_extra('ray')}, on this machine and on every node"
            raise InputError(Problem("launcher=ray needs Ray", fix, key="launcher")) from error
        self._ray, self._shared, self._warn = ray, shared, warn
        self._leaving = contextlib.ExitStack()
        if not ray.is_initialized():
            _connect(ray, address)
            # Ray reports a dead node on stdout, where it would break --json.
            self._leaving.enter_context(contextlib.redirect_stdout(sys.stderr))
            self._leaving.callback(ray.shutdown)
        self._function = ray.remote(work_on_node)
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 0)))

    def _has_node_for(self, memory: int) -> bool:
        resources = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return any(r.get("CPU", 0) >= 1 and r.get("memory", 0) >= memory for r in resources)

    def attempt(
        self, work: Work, description: Description, memory: int, report: Report
    ) -> Output | None:
        """Run the work on a node and fetch its output. None: it has to run on this machine."""
        order = Order(work, description, self._shared.url, memory)
        try:
            for files in work.files.values():
                self._shared.upload(files.values())
            return self._shared.download(self._record(order, report), cached=False)
        except UnavailableError:
            reason = "the shared store is out of reach, from here or from a node"
        except DamagedError as error:
            self._shared.distrust(f.digest for files in work.files.values() for f in files.values())
            reason = f"in the shared store, {error}"
        except _ClusterError as error:
            reason = str(error)
        self._warn(Problem(f"running {work.stage} here, not on Ray: {reason}", severity="warning"))
        return None

    def _record(self, order: Order, report: Report) -> Record:
        options = {"num_cpus": 1, "memory": order.memory, "max_retries": _ATTEMPTS - 1}
        promise = self._function.options(name=order.work.title, **options).remote(Parcel(order))
        try:
            while not self._ray.wait([promise], timeout=1)[0]:
                report(0, 0)  # raises once the build is stopped
                if not self._has_node_for(order.memory):
                    raise _ClusterError("no live node has the cores and memory")
            reply = self._ray.get(promise)
        except self._ray.exceptions.RayError as error:
            raise _ClusterError(str(error).strip().splitlines()[-1]) from error
        except BaseException:
            self._ray.cancel(promise, force=True)
            raise
        if isinstance(reply, Exception):
            raise reply
        assert isinstance(reply, Record)
        return reply

    def close(self) -> None:
        self._leaving.close()
