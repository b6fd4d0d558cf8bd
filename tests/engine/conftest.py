import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import toy_stages
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from s3_server import S3Server

PRELUDE = """
import sys
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from toy_stages import Toys
toys = Toys({journal!r})
def build(*steps):
    with Engine(Store({root!r}), workers=2) as engine:
        return engine.run(steps)
"""


@pytest.fixture
def toys(tmp_path):
    return toy_stages.Toys(tmp_path / "journal")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def build(root):
    """Run steps as a new command would, and return the outcome of the last."""

    def run(*steps, store=None, keep_going=False, **options):
        with Engine(store or Store(root), **options) as engine:
            return engine.run(steps, keep_going=keep_going)[steps[-1]]

    return run


@pytest.fixture
def explain(root):
    def run(*steps, store=None):
        with Engine(store or Store(root)) as engine:
            return {item.stage: (item.status, *item.reasons) for item in engine.explain(steps)}

    return run


@pytest.fixture
def script(tmp_path, toys, root):
    """Start a script, with no `__main__` guard, that has `toys` and `build`."""
    processes = []

    def start(body, **options):
        path = tmp_path / f"script{len(processes)}.py"
        path.write_text(
            PRELUDE.format(journal=toys.journal, root=str(root)) + textwrap.dedent(body)
        )
        environment = os.environ | {"PYTHONPATH": str(Path(toy_stages.__file__).parent)}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment}
        processes.append(subprocess.Popen([sys.executable, path], text=True, **streams | options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def until():
    def wait(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    return wait


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server
