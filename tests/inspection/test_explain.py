"""What `explain` makes of a code, a log and a file."""

import json
import re

import pytest
from click.testing import CliRunner

from edgemake.cli.main import main
from edgemake.errors import InputError
from edgemake.formats.pte import wheel
from edgemake.inspection.explanation import explain

LOGCAT = """\
03-20 12:18:35.101 2032 2035 I ExecuTorch: Reading file /data/local/tmp/llama/model.pte at 0x7f3a20
03-20 12:18:35.102 2032 2035 I ExecuTorch: loaded 32 layers, status 1.5 s, 0 errors
03-20 12:18:35.120 2032 2035 E ExecuTorch: Backend QnnBackend is not registered.
03-20 12:18:35.121 2032 2035 E ETLogging: Model could not load (Error Code: 32)
"""


def test_every_code_of_the_installed_runtime_is_explained():
    header = wheel.wheel_file("include/executorch/runtime/core/error.h").read_text()
    real = {name: int(code, 16) for name, code in re.findall(r"(\w+) = (0x\w+),", header)}
    assert {meaning.name: meaning.code for meaning in explain().codes} == real
    for name, code in real.items():
        for spelling in (code, str(code), hex(code), name, name.lower()):
            (meaning,) = explain(spelling).codes
            assert meaning.name == name and bool(meaning.reasons) == bool(code)


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("0X20", [32]),
        ("0x00000020", [32]),
        (" 32\r\n", [32]),
        ("0x32", [50]),
        ("23", [35]),
        ("not found", [32]),
        ("Error::InvalidProgram", [35]),
        ("Model could not load (Error Code: 32)", [32]),
        ("[ExecuTorch Error 0x14] Operator missing: Failed to load model runner", [20]),
        ("Failed to load method forward, error: 0x:14", [20]),
        ("Error Domain=ExecuTorchErrorDomain Code=35", [35]),
        ("Error resizing tensor at input 0: 0x10\nforward failed with error 0x12", [16, 18]),
        ("E [method.cpp:32] Missing operator: [20] llama::custom_sdpa.out", [20]),
        (LOGCAT, [32]),
    ],
)
def test_a_code_is_found_however_it_is_written(text, codes):
    assert [meaning.code for meaning in explain(text).codes] == codes


def test_a_number_with_two_readings_gets_a_note():
    found = explain("20")
    assert found.codes[0].name == "OperatorMissing" and "NotFound" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [("99", "no error code 99"), ("0x48", "decimal"), ("NotFund", "NotFound"), ("", "no Exec")],
)
def test_what_is_no_code_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        explain(text)


def test_a_log_settles_the_cause():
    assert len(explain("32").codes[0].reasons) == 3
    (reason,) = explain(LOGCAT).codes[0].reasons
    assert reason.certain and reason.evidence.endswith("Backend QnnBackend is not registered.")


def test_the_file_narrows_the_causes(built, toy, tmp_path):
    (reason,) = explain(32, built).codes[0].reasons
    assert "XnnpackBackend" in reason.evidence and not reason.certain
    (reason,) = explain(32, toy).codes[0].reasons
    assert ".ptd" in reason.evidence
    (meaning,) = explain(35, built).codes
    assert "looks sound" in meaning.reasons[0].evidence and "Core ML" in meaning.ruled_out[0]
    (tmp_path / "cut.pte").write_bytes(built.read_bytes()[:5000])
    (reason,) = explain(35, tmp_path / "cut.pte").codes[0].reasons
    assert reason.certain and "it has 5,000 of its" in reason.cause
    assert "error 35" in explain(32, tmp_path / "cut.pte").notes[-1]
    (tmp_path / "app.yaml").write_text("backends: [xnnpack]\nkernels: [portable, quantized]\n")
    (reason,) = explain(20, built, runtime=tmp_path / "app.yaml").codes[0].reasons
    assert reason.certain and "llama::" in reason.cause and "custom_ops" in reason.fix


def test_the_command_takes_words_a_file_or_its_input(built, tmp_path):
    (tmp_path / "log.txt").write_text(LOGCAT, encoding="utf-16")
    for arguments, text in (
        (["Error", "Code:", "32", str(built)], None),
        ([LOGCAT * 20], None),
        ([str(tmp_path / "log.txt"), str(built.parent)], None),
        ([str(built), "32"], None),
        (["-"], LOGCAT),
    ):
        done = CliRunner().invoke(main, ["explain", *arguments, "--json"], input=text)
        assert [meaning["name"] for meaning in json.loads(done.stdout)["codes"]] == ["NotFound"]
    assert len(CliRunner().invoke(main, ["explain"]).stdout.splitlines()) == 21
    for arguments in (["32", "absent"], ["absent.log"]):
        done = CliRunner().invoke(main, ["explain", *arguments])
        assert done.exit_code == 2 and "absent" in done.stderr
