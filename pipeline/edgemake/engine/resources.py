"""What an engine has to run steps with. Nothing is started or measured until a step needs it."""

import queue
from functools import cached_property
from typing import TYPE_CHECKING

from edgemake.engine import machine
from edgemake.engine.shared import Shared
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem

if TYPE_CHECKING:
    from edgemake.engine.cluster import Cluster
    from edgemake.engine.pool import Pool


class Resources:
    def __init__(
        self,
        store: Store,
        launcher: str,
        workers: int | None,
        address: str | None,
        memory_gb: float | None,
    ) -> None:
        if launcher not in ("local", "ray"):
            raise InputError(Problem(f"there is no launcher {launcher}", "use local or ray"))
        if launcher == "ray" and not store.shared:
            message = "launcher=ray needs a shared store, through which the nodes exchange files"
            fix = "set store.shared to s3://BUCKET/PREFIX, or to a folder that every node mounts"
            raise InputError(Problem(message, fix, key="store.shared"))
        if launcher == "local" and address:
            message = "launcher.address is set, but the launcher is local"
            raise InputError(Problem(message, "add launcher=ray", key="launcher.address"))
        self.on_ray = launcher == "ray"
        self.cores = machine.cores()
        self.workers = (
            min(workers or self.cores, self.cores) if self.on_ray else workers or self.cores
        )
        self.warnings: queue.SimpleQueue[Problem] = queue.SimpleQueue()  # from any thread
        self.shared = Shared(store, self.warnings.put) if store.shared else None
        self.pool: Pool | None = None
        self._cluster: Cluster | None = None
        self._store, self._address = store, address
        self._stated_workers, self._memory_gb = workers, memory_gb

    @cached_property
    def memory(self) -> int:
        return machine.free_memory() if self._memory_gb is None else int(self._memory_gb * 1e9)

    def open_pool(self) -> "Pool":
        if self.pool is None:
            from edgemake.engine.pool import Pool

            self.pool = Pool(self.workers, self._store.session.folder)
        return self.pool

    def open_cluster(self) -> "Cluster":
        if self._cluster is None:
            from edgemake.engine.cluster import Cluster

            assert self.shared
            self._cluster = Cluster(self._address, self.shared, self.warnings.put)
        return self._cluster

    def cluster_slots(self) -> int:
        return self._stated_workers or self.open_cluster().slots

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        if self._cluster:
            self._cluster.close()
            self._cluster = None
