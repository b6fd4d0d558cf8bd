"""A real Ray cluster of two nodes, on loopback only. Each node has one core and its own store.

Run as a script, this file is one node.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HOST = "127.0.0.1"
ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: never look for an outside address
    "RAY_AUTH_MODE": "disabled",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def run_node(folder, head_address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):
        def start_api_server(self, **options):
            """It asks clouds' metadata services where it is, even with usage statistics off."""

    settings = {"gcs_address": head_address}
    if not head_address:
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        settings = {"temp_dir": folder, "no_monitor": True, "_system_config": quick}
    parameters = RayParams(
        node_ip_address=HOST,
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # finding a TPU also leads to a metadata service
        memory=8 * 10**9,
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **settings,
    )
    node = NodeWithoutApiServer(parameters, head=not head_address)
    print(f"ready {node.gcs_address}", flush=True)
    sys.stdin.read()


class RayCluster:
    def __init__(self, folder, env):
        self.folder = Path(folder)
        self.env = ENV | env
        self.address = ""
        self._nodes = {}
        self._sockets = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)

    def __enter__(self):
        try:
            self.address = self.start("head")
            self.start("worker")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for name in list(self._nodes):
            self.kill(name)
        self._sockets.cleanup()

    def store(self, name):
        return self.folder / name

    def start(self, name):
        self.folder.mkdir(parents=True, exist_ok=True)
        own = {"EDGEMAKE_CACHE": str(self.store(name)), "PYTHONPATH": os.pathsep.join(sys.path)}
        log = self.folder / f"{name}.log"
        with log.open("w") as errors:
            self._nodes[name] = node = subprocess.Popen(
                [sys.executable, __file__, self._sockets.name, self.address],
                env=os.environ | self.env | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        for line in node.stdout:
            if line.startswith("ready "):
                return line.split()[1]
        raise RuntimeError(f"the Ray node did not start:\n{log.read_text()}")

    def revive(self, name):
        if name not in self._nodes:
            shutil.rmtree(self.store(name), ignore_errors=True)
            self.start(name)

    def catch_at_work(self, name):
        """Whether the node has a task in hand. If so it is left frozen, and cannot finish."""
        if not any(self.store(name).glob("v1/locks/*")):
            return False
        frozen = psutil.Process(self._nodes[name].pid).children(True)
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        if any(self.store(name).glob("v1/locks/*")):
            return True
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        return False

    def kill(self, name):
        """SIGKILL for every process of the node, as when its machine loses power."""
        node = self._nodes.pop(name)
        for process in (psutil.Process(node.pid), *psutil.Process(node.pid).children(True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        node.stdin.close()
        node.stdout.close()


if __name__ == "__main__":
    run_node(*sys.argv[1:])
