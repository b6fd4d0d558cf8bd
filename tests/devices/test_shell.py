"""Reaching a device, and copying to it, through the real ssh and adb."""

import hashlib
import shlex
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgemake.devices import shell
from edgemake.devices.address import parse_device
from edgemake.devices.shell import Shell, UnreachableError, read_temperature
from edgemake.devices.timing import ready
from edgemake.errors import EdgemakeError, InputError


@pytest.fixture(params=["ssh", "adb"])
def device(request):
    if request.param == "ssh":
        return parse_device(request.getfixturevalue("sshd").address, Path())
    return parse_device(request.getfixturevalue("adb").address("llama_main"), Path())


def test_bytes_and_names_arrive_unchanged_and_a_file_is_sent_once(device, tmp_path):
    data, text = np.random.default_rng(0).bytes(300_000), "a 'b' \"$(touch x)\" `c` \\ é; *"
    (path := tmp_path / text).write_bytes(data)
    there = Shell(device)
    assert there.run(f"printf %s {shlex.quote(text)}; exit 255") == shell.Reply(
        255, text.encode(), ""
    )
    (place,) = there.copy([path]).values()
    assert place == f"files/{hashlib.sha256(data).hexdigest()}"
    assert there.run(f"cat {place}").output == data
    before = Path(device.folder, place).stat().st_ino
    assert Shell(device).copy([path]) == {path: place}
    assert Path(device.folder, place).stat().st_ino == before
    assert [each.name for each in Path(device.folder).parent.iterdir()] == ["edgemake"]


def test_a_file_that_arrives_damaged_is_not_kept(device, tmp_path, monkeypatch):
    (path := tmp_path / "model.pte").write_bytes(b"cut")
    monkeypatch.setattr(shell, "digest_file", lambda _: "0" * 64)
    with pytest.raises(EdgemakeError, match=r"cannot take model\.pte"):
        Shell(device).copy([path])
    assert not [*Path(device.folder).glob("files/000*"), *Path(device.folder).glob("files/part*")]


def test_a_full_device_keeps_only_the_files_in_use(adb, tmp_path, monkeypatch):
    device, paths = parse_device(adb.address("llama_main"), Path()), []
    for name in "abc":
        paths.append(tmp_path / name)
        paths[-1].write_text(name)
    Shell(device).copy(paths[:2])
    monkeypatch.setattr(shell, "_SPARE_BYTES", 2**60)
    Shell(device).copy(paths[1:])
    assert sorted(each.read_text() for each in Path(device.folder).glob("files/*")) == ["b", "c"]


def test_a_phone_tells_its_processor_and_is_waited_for(adb, monkeypatch):
    monkeypatch.setattr(shell, "_PAUSE", 0.01)
    device = ready(parse_device(adb.address("llama_main"), Path()))
    assert str(device.facts).startswith("SM8650 in a Phone (Android, ")
    adb.offline = 3
    assert Shell(device).temperature() is not None and adb.offline == 0


def test_a_command_is_run_again_when_the_server_comes_back(sshd, monkeypatch):
    monkeypatch.setattr(shell, "_PAUSE", 0.1)
    device, mark = ready(parse_device(sshd.address, Path())), sshd.files.with_name("began")

    def cut_the_power():
        while not mark.exists():
            threading.Event().wait(0.01)
        sshd.kill()
        sshd.start()

    (cutter := threading.Thread(target=cut_the_power, daemon=True)).start()
    reply = Shell(device).run(
        "test -e began || { touch began; echo half; sleep 60; }; rm began; echo whole"
    )
    cutter.join()
    assert reply.lines == ["whole"]


def test_a_device_that_stays_away_is_waited_for_only_once(sshd, monkeypatch):
    monkeypatch.setattr(shell, "_PAUSE", 0.1)
    device = replace(ready(parse_device(sshd.address, Path())), wait=1)
    sshd.kill()
    attempts = []
    for each, said in [
        (device, "dropped out"),
        (device, "dropped out"),
        (replace(device, facts=None), "cannot be reached"),
    ]:
        sshd.log.write_text("")
        with pytest.raises(UnreachableError, match=said) as caught:
            Shell(each).run("true")
        attempts.append(len(sshd.commands()))
    assert attempts[0] > 1 and attempts[1:] == [1, 1] and "refused" in str(caught.value)


@pytest.mark.parametrize(
    ("said", "degrees"),
    [
        ("cpu-thermal 48312", 48.3),
        ("cpu-0-0 41000\ncpu-1-0 55100\npm-bcl-lvl0 9000\nsoc 87\n  temperature: 300", 55.1),
        ("acpitz\n  level: 80\n  temperature: 312", 31.2),
        ("", None),
    ],
)
def test_the_temperature_is_the_processors_or_else_the_batterys(said, degrees):
    assert read_temperature(said) == degrees


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("pi", "names no device"),
        ("ssh://", "names no device"),
        ("ssh://-V", "names no device"),
        ("ssh://pi;true", "names no device"),
        ("ssh://pi/a%0Ab", "names no device"),
        ("ssh://me:secret@pi", "may hold no password"),
        ("ssh://pi?runner=a", "cannot take the option 'runner'"),
        ("ssh://pi?wait=soon", "wait is 'soon'"),
        ("adb://A1", "needs one of ExecuTorch's runners"),
        ("adb://A1?runner=llama_main", "there is no runner at"),
        ("adb://A1?runner=other", "has neither llama_main nor"),
    ],
)
def test_a_bad_address_is_refused(tmp_path, text, said):
    (tmp_path / "other").touch()
    with pytest.raises(InputError, match=said):
        parse_device(text, tmp_path)
