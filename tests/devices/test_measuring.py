"""eval, sweep and verify on a device: through a real sshd, and the real adb to a stand-in."""

import json
import shutil
import threading
import time

import numpy as np
import pytest

import encoders
import media_models
import tiny
from edgemake import api
from edgemake.devices.address import parse_device
from edgemake.devices.shell import Shell
from edgemake.devices.timing import Workload, on_executor_runner
from edgemake.engine.digests import digest_file
from projects import isolated_tools, make_project  # noqa: F401

SPEED, SMALL = "decode_tokens_per_s", "export.context_length=128"


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_llama):
    embedder, whisper = map(tmp_path_factory.mktemp, ("embedder", "whisper"))
    encoders.save_bert(embedder, "BertModel")
    encoders.save_modules(embedder, {"pooling_mode_mean_tokens": True})
    media_models.save_whisper(whisper)
    text = [f"source.uri={tiny_llama}", SMALL, "export.external_weights=true"]
    return {
        "text": text,
        "embedding": [f"source.uri={embedder}"],
        "speech": [f"source.uri={whisper}"],
    }


def on(address):
    return f"verify.device={json.dumps(address)}"


def copies(sshd):
    return sshd.commands("cat >")


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_sweep_outlives_the_server_and_then_copies_nothing(sshd, tiny_llama, tmp_path):
    def sweep(*more, address=sshd.address):
        words = [f"source.uri={tiny_llama}", SMALL, "quant=8da4w,8da8w", "sweep.sensitivity=0"]
        return api.sweep(None, [*words, *more], out=tmp_path / "out", best=SPEED, device=address)

    def cut_the_power(timings, restart):
        def cut():
            wait_until(lambda: len(sshd.commands("PYTHONPATH=")) >= timings)
            sshd.kill()
            if restart:
                time.sleep(0.5)
                sshd.start()

        (thread := threading.Thread(target=cut, daemon=True)).start()
        return thread

    cutter, first = cut_the_power(2, restart=True), sweep("sweep.speed_runs=2")
    cutter.join()
    assert first.exit_status == 0 and len(sshd.commands("PYTHONPATH=")) > 4
    assert first.device.cores and all(str(first.device) in point.timed_on for point in first.points)
    speeds = [point.metrics[SPEED] for point in first.points]
    assert first.choice.point == first.points[speeds.index(max(speeds))].number
    assert all(
        p.metrics[f"{SPEED}_error"] > 0 and "peak_memory_mb" in p.metrics for p in first.points
    )
    assert {point.sha256 for point in first.points} <= {each.name for each in sshd.files.iterdir()}

    sshd.log.write_text("")
    again = sweep("sweep.speed_runs=2")
    assert (again.stages, again.points, copies(sshd)) == ({}, first.points, [])
    assert (sweep().stages, copies(sshd)) == ({"speed": 2}, [])  # a third run of each

    sshd.log.write_text("")
    impatient, cutter = f"{sshd.address}&wait=0", cut_the_power(2, restart=False)
    partial = sweep("sweep.speed_runs=1", address=impatient)
    cutter.join()
    assert partial.exit_status == 1 and "dropped out" in str(partial.problems)
    assert [(SPEED in p.metrics, "kl" in p.metrics) for p in partial.points] == [(1, 1), (0, 1)]
    sshd.start()
    assert sweep("sweep.speed_runs=1", address=impatient).stages == {"speed": 1}


@pytest.mark.parametrize("task", ["text", "speech"])
def test_a_file_is_verified_and_timed_over_ssh(sshd, models, tmp_path, edgemake, task):
    built = api.build(None, [*models[task], on(sshd.address)], out=tmp_path / "out")
    said = json.loads(edgemake("eval", built.out, "--device", sshd.address, "--json").stdout)
    assert said["speed"][SPEED] > 0 and said["speed"]["prefill_tokens_per_s"] > 0
    processor = said["device"]["processor"]
    assert processor in said["speed"]["measured_on"]
    assert any(processor in check for check in built.manifest["verified"]["checks"])
    assert [each.name for each in built.out.iterdir() if b"ssh://" in each.read_bytes()] == []
    assert [each.name for each in (sshd.folder / "home").iterdir()] == [".bashrc"]


def test_a_fault_on_the_device_fails_the_build(sshd, tmp_path):
    built = []
    for seed in (1, 2):
        tiny.save_model(tmp_path / f"model{seed}", seed=seed)
        words = [f"source.uri={tmp_path}/model{seed}", SMALL]
        built.append(api.build(None, words, out=tmp_path / f"out{seed}").model)
    sshd.files.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(built[0], sshd.files / digest_file(built[1]))
    with pytest.raises(api.VerificationError, match=r"on the device, .*logits are not those"):
        api.build(None, [*words, on(sshd.address)], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "task", ["text", "embedding", pytest.param("speech", marks=pytest.mark.slow)]
)
def test_a_file_is_verified_and_timed_on_android(adb, models, tmp_path, task):
    built = api.build(
        None, [*models[task], on(adb.address("executor_runner"))], out=tmp_path / "out"
    )
    verified = built.manifest["verified"]
    assert any("SM8650" in check for check in verified["checks"]) and "PHONE1" not in str(
        built.manifest
    )
    assert "running on a phone" not in verified["not_checked"]
    runner = "llama_main" if task == "text" else "executor_runner"
    done = api.evaluate(built.out, device=adb.address(runner))
    assert done.speed.measured_on.startswith(runner) and done.device.system == "Android"
    assert (
        done.speed.temperature_c and (done.speed.latency_ms or done.speed.decode_tokens_per_s) > 0
    )


def test_executor_runner_says_where_it_cannot_feed_the_workload(adb, models, tmp_path):
    model = api.build(None, models["embedding"], out=tmp_path / "out").model
    shell = Shell(parse_device(adb.address("executor_runner"), tmp_path))
    short = [("forward", [np.ones((1, 3), np.int64)] * 2)]
    found = on_executor_runner(shell, model, Workload(short, 3, []))
    assert "largest shapes" in found.runner and (found.read, len(found.readings)) == (0, 5)
    with pytest.raises(api.InputError, match="cannot decode"):
        on_executor_runner(shell, model, Workload(short, 3, [short]))


def test_a_phone_that_computes_something_else_fails_the_build(adb, models, tmp_path):
    faulty = tmp_path / "faulty_executor_runner"
    zeroed = "dd if=/dev/zero of=scratch/output-0.bin bs=64 count=1 conv=notrunc"
    faulty.write_text(f'#!/bin/sh\n{adb.bin}/executor_runner "$@" && {zeroed}\n')
    with pytest.raises(api.VerificationError, match="forward gives other outputs than here"):
        api.build(None, [*models["embedding"], on(adb.address(faulty))], out=tmp_path / "out")


def test_what_a_device_cannot_do_is_refused_before_any_work(sshd, adb, models, tmp_path):
    text = models["text"][:1]

    def sweep(address, *words):
        api.sweep(
            None, [*text, "metadata.bos_id=1,2", *words], out=tmp_path / "out", device=address
        )

    for call, said in [
        (lambda: api.check(None, [*text, "verify.device=pi"]), "names no device"),
        (lambda: api.check(None, [*text, on(adb.address("llama_main"))]), "takes executor_runner"),
        (
            lambda: api.check(None, [*text, "backend=llama2c", on(sshd.address)]),
            "cannot run the backend",
        ),
        (lambda: sweep(adb.address("executor_runner")), "takes llama_main"),
        (lambda: sweep(sshd.address, "sweep.speed_runs=0"), "times nothing"),
        (lambda: sweep(sshd.address.partition("?")[0] + "?python=none"), "has no Python 3.11"),
        (lambda: api.evaluate("a", device=sshd.address, speed=False), "--no-speed"),
    ]:
        with pytest.raises(api.InputError, match=said):
            call()
    sshd.kill()
    with pytest.raises(api.EdgemakeError, match="cannot be reached"):
        sweep(sshd.address)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "embedding"])
def test_a_core_ml_file_is_sent_to_the_device_to_be_run(sshd, models, tmp_path, kind):
    """This one is no Mac, so the runtime there must refuse it."""
    with pytest.raises(api.VerificationError, match=r"(?s)cannot run the file.*CoreMLBackend"):
        api.build(
            None, [*models[kind][:2], "backend=coreml", on(sshd.address)], out=tmp_path / "out"
        )


@pytest.mark.slow
def test_a_release_holds_no_address_and_is_reproduced_without_connecting(
    sshd, tiny_llama, tmp_path
):
    recipe = json.dumps({"source": {"uri": "checkpoint"}, "verify": {"device": sshd.address}})
    root = make_project(tmp_path / "project", tiny_llama, recipe=recipe)
    api.release("chat", "1.0.0", root=root)
    assert sshd.commands("PYTHONPATH=")
    for name in ("release.json", "MODEL_CARD.md"):
        text = (root / "releases" / "chat" / name).read_text()
        assert "on the device, " in text and "ssh://" not in text
    sshd.log.write_text("")
    assert api.reproduce("chat@1.0.0", repo=root).files and sshd.commands() == []
