"""A real Ray cluster of two nodes, each with its own store, and a real S3 server between them."""

import json
import os
import subprocess
import sys

import pytest

from edgemake.commands.sweep.sweeping import sweep
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Stage, Step
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, VerificationError
from edgemake.plugins.code import read_code
from ray_cluster import ENV, RayCluster
from s3_server import free_ports

SWEEPS = {
    "llama2c": ["backend=llama2c", "quant=q8_0", "quant.group_size=8,16,32"],
    "xnnpack": ["quant.method=rtn,mse", "quant.embedding.bits=4,8"],
}


@pytest.fixture(scope="module")
def running(s3_server, tmp_path_factory):
    with RayCluster(tmp_path_factory.mktemp("ray"), s3_server.env) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, s3, monkeypatch):
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    running.revive("worker")
    return running


def test_tasks_run_on_both_nodes_and_errors_come_back(cluster, s3, toys, root, tmp_path, capsys):
    (tmp_path / "input").write_text("local ")
    store = Store(root, f"{s3.url}/toys")
    a = toys("a", {"file": store.file(tmp_path / "input")}, then="meet", argument="b")
    both = toys.light("both", a, toys("b", then="meet", argument="a"))
    refusing, dying = toys("refusing", then="refuse"), toys("dying", then="die", argument=9)
    huge = toys("huge", memory=10**13)
    with Engine(store, launcher="ray", address=cluster.address) as engine:
        outcomes = engine.run([both, refusing, dying, huge], keep_going=True)
    assert outcomes[both].files["text"].path.read_text() == "local abboth"
    stores = toys.column(4)
    assert {stores["a"], stores["b"]} == {str(cluster.store(n)) for n in ("head", "worker")}
    assert toys.pids["both"] == os.getpid() and stores["huge"] == stores["both"]
    assert isinstance(outcomes[refusing].error, VerificationError)
    assert "dying was killed" in str(outcomes[dying].error)
    assert "running huge here, not on Ray: no live node has" in capsys.readouterr().err


def test_a_node_runs_a_projects_file_that_it_does_not_have(cluster, s3, root, tmp_path):
    file = tmp_path / "acme.py"
    file.write_text("import os\ndef run(job):\n    return {'store': os.environ['EDGEMAKE_CACHE']}")
    step = Step(Stage("own", f"{read_code(file, tmp_path).load().__name__}:run"), None)
    file.unlink()
    with Engine(Store(root, f"{s3.url}/code"), launcher="ray", address=cluster.address) as engine:
        store = engine.run([step])[step].result["store"]
    assert store in {str(cluster.store(node)) for node in ("head", "worker")}


@pytest.mark.parametrize("backend", ["llama2c", pytest.param("xnnpack", marks=pytest.mark.slow)])
def test_a_sweep_gives_the_local_bytes_though_a_node_is_killed(
    backend, cluster, s3, tiny_llama, tmp_path, until
):
    words = [f"source.uri={tiny_llama}", *SWEEPS[backend], "eval=none", "sweep.speed_runs=0"]
    local = sweep(None, words, out=tmp_path / "local", best="size_mb", store=Store(tmp_path / "a"))
    on_ray = [
        "launcher=ray",
        f"launcher.address={cluster.address}",
        f"store.shared={s3.url}/{backend}",
    ]
    with (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "edgemake",
                "sweep",
                *words,
                *on_ray,
                "--best=size_mb",
                "--json",
            ],
            env=os.environ | {"EDGEMAKE_CACHE": str(tmp_path / "driver")},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=log,
        )
    try:
        until(lambda: driver.poll() is not None or cluster.catch_at_work("worker"))
        assert driver.poll() is None, (tmp_path / "log").read_text()
        cluster.kill("worker")
        printed = driver.communicate(timeout=900)[0]
    finally:
        driver.kill()
    said = (tmp_path / "log").read_text()
    assert driver.returncode == 0 and "not on Ray" not in said and "warning: cannot" not in said, (
        said
    )
    digests = [point["sha256"] for point in json.loads(printed)["points"]]
    assert digests == [point.sha256 for point in local.points] and len(set(digests)) >= 3
    made = [
        json.loads(p.read_text()) for p in cluster.store("head").glob("v1/entries/*/record.json")
    ]
    assert "quantize" in {record["stage"] for record in made}


def test_ray_needs_a_shared_store(root):
    with pytest.raises(InputError, match="launcher=ray needs a shared store"):
        Engine(Store(root), launcher="ray")


def test_a_cluster_that_is_not_there_is_a_clear_error(toys, build, root, tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(EdgemakeError, match=f"cannot join a Ray cluster at {address}"):
        build(toys("a"), store=Store(root, tmp_path / "share"), launcher="ray", address=address)
