"""What a Ray node does with a step: fetch its inputs, run it in a warm worker, upload its files."""

import contextlib
import functools
import json
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from edgemake.engine.digests import digest_text
from edgemake.engine.keys import Description, changes
from edgemake.engine.machine import free_memory
from edgemake.engine.pool import Pool
from edgemake.engine.produce import Work, produce
from edgemake.engine.record import DamagedError, Record
from edgemake.engine.shared import Shared, UnavailableError
from edgemake.engine.sources import Sources, installed_code
from edgemake.engine.step import File, Output
from edgemake.engine.store import Store
from edgemake.engine.versions import library_version
from edgemake.errors import EdgemakeError, Problem


@dataclass(frozen=True)
class Order:
    """`work` has the driver's paths. A node finds each file by its digest."""

    work: Work
    description: Description
    shared: str
    memory: int


@functools.cache
def _workplace(url: str) -> tuple[Store, Pool]:
    """Ray keeps its worker process for the whole job, and this keeps ours warm within it."""
    store = Store(shared=url)
    return store, Pool(1, store.session.folder)


def _listing(files: Mapping[str, File]) -> dict[str, dict[str, object]]:
    return {name: {"sha256": file.digest, "bytes": file.size} for name, file in files.items()}


def _find(store: Store, key: str) -> Output | None:
    with contextlib.suppress(DamagedError):
        return store.find(key)
    return None


def _check_installation(order: Order, store: Store) -> None:
    """The key names the driver's code and libraries, so only the very same may run under it."""
    code = installed_code(order.description["code"])
    wanted = {"libraries": order.description["libraries"], "code": code}
    present = Sources(store.home / "imports").closure(__name__, code)
    found = {
        "libraries": {name: library_version(name) for name in wanted["libraries"]},
        "code": {name: present[name] for name in code if name in present},
    }
    if found != wanted:
        message = f"the Ray node {socket.gethostname()} is not installed like this machine"
        fix = "install the same versions of edgemake and its libraries on every node"
        raise EdgemakeError(Problem(message, fix, "\n".join(changes(wanted, found))))


def _localize(order: Order, name: str, store: Store, shared: Shared) -> Mapping[str, File]:
    listing = _listing(order.work.files[name])
    keys = order.work.input_keys
    made_here = _find(store, keys[name]) if name in keys else None
    if made_here and _listing(made_here.files) == listing:
        return made_here.files
    key = digest_text(json.dumps(listing, sort_keys=True))
    while (lock := store.try_lock(key)) is None:
        time.sleep(0.1)
    try:
        return (
            _find(store, key) or shared.download(Record(key, "input", name, 0, listing, {}))
        ).files
    finally:
        lock.release()


def _produce(order: Order, store: Store, pool: Pool, shared: Shared) -> Output:
    files = {name: _localize(order, name, store, shared) for name in order.work.files}
    # A driver that uses this very store holds the lock, and will store the output itself.
    lock = store.try_lock(order.work.key)
    worker = pool.take(order.work.function.partition(":")[0], order.memory)
    try:
        if not Sources(store.home / "imports").is_current(
            order.description["code"], worker.started
        ):
            worker.stop()  # it may hold code from before an upgrade
            worker.busy = False
            worker = pool.take(order.work.function.partition(":")[0], order.memory)
        work = replace(order.work, files=files)
        return produce(work, store, worker.run, lambda *_: None, lambda: lock is not None)
    finally:
        worker.busy = False
        pool.shed(free_memory(), 0)
        if lock:
            lock.release()


def work_on_node(order: Order) -> Record | Exception:
    """Expected errors are returned, so that they reach the driver as they are."""
    work, start = order.work, time.monotonic()
    try:
        store, pool = _workplace(order.shared)
        shared = Shared(store, lambda _: None)  # the driver does the warning
        _check_installation(order, store)
        output = _find(store, work.key) or _produce(order, store, pool, shared)
        shared.upload(output.files.values())
    except (EdgemakeError, DamagedError, UnavailableError) as error:
        return error
    seconds = time.monotonic() - start
    return Record(work.key, work.stage, work.label, seconds, _listing(output.files), output.result)
