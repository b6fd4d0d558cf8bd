import os
import shutil

import pytest

from device_servers import Adb, Sshd


@pytest.fixture(scope="session")
def _sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    shutil.rmtree(server.storage, ignore_errors=True)  # half a gigabyte


@pytest.fixture
def sshd(_sshd, monkeypatch):
    """ExecuTorch is set up there once for all tests."""
    monkeypatch.setenv("PATH", str(_sshd.bin), prepend=os.pathsep)
    _sshd.log.write_text("")
    _sshd.start()
    yield _sshd
    _sshd.kill()


@pytest.fixture(scope="session")
def _adb(tmp_path_factory):
    with Adb(tmp_path_factory.mktemp("adb")) as server:
        yield server
        server.shutdown()


@pytest.fixture
def adb(_adb, monkeypatch):
    for name, value in _adb.env.items():
        monkeypatch.setenv(name, value)
    _adb.commands.clear()
    return _adb
