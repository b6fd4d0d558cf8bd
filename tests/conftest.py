import os
import subprocess
import sys

import pytest
from hypothesis import settings

import tiny
import warm

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_report_header():
    import s3_server

    return s3_server.HEADER


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """One store for the whole run, so each part compiles once. EDGEMAKE_TEST_CACHE keeps it."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    store = os.environ.get("EDGEMAKE_TEST_CACHE") or str(base / "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEMAKE_CACHE", store)
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # two test processes share the cores
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
        yield store


@pytest.fixture(scope="module", autouse=True)
def warm_workers(request, tmp_path_factory):
    """The engine's own tests get the real thing: workers that end with their build."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "engine":
            warm.keep_workers(patch, tmp_path_factory.mktemp("workers"))
        yield


@pytest.fixture(autouse=True)
def no_pin_in_the_repository(pytestconfig):
    """The repository is a project too, so a test that names a branch needs a root of its own."""
    folder = pytestconfig.rootpath / "pins"
    before = {*folder.glob("*")}
    yield
    assert {*folder.glob("*")} == before


def pytest_sessionfinish():
    warm.stop_workers()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint folder with a tokenizer. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.save_model(folder)
    return folder


@pytest.fixture(scope="session")
def edgemake():
    """Run the real command in a process of its own, and check its exit status."""

    def run(*arguments, status=0, cwd=None, env=None):
        done = subprocess.run(
            [sys.executable, "-m", "edgemake", *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
