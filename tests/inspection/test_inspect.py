"""What `inspect` says about a file, and how it meets one that is broken or something else."""

import json
import random
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner

from edgemake.build import stages
from edgemake.cli.main import main
from edgemake.errors import InputError
from edgemake.formats import manifest
from edgemake.formats.pte.outline import Value, read_outline
from edgemake.inspection.report import inspect
from edgemake.runtime.native import load_program


def cli(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def test_the_report_agrees_with_the_runtime_and_the_manifest(built):
    program, loaded = inspect(built.parent).program, load_program(built)
    (forward,), meta = program.methods, loaded.method_meta("forward")
    assert {"forward", *program.metadata} == set(loaded.method_names())
    assert program.metadata == {name: loaded.run_method(name, [])[0] for name in program.metadata}
    assert [v.shape for v in forward.inputs] == [meta.input_tensor_meta(i).sizes() for i in (0, 1)]
    assert forward.outputs[0].size == meta.output_tensor_meta(0).nbytes()
    assert forward.dynamic and forward.inputs[0].dtype == "int64"
    needs = manifest.read_manifest(built.parent)["runtime"]
    assert sorted(forward.cpu_operators) == needs["operators"]
    assert forward.cpu_operators["llama::custom_sdpa.out"] == 3  # one a layer, for one token
    assert [group.backend for group in forward.delegates] == ["XnnpackBackend"]
    assert program.planned_bytes == needs["planned_memory_bytes"]
    assert {"xnnpack_backend", "custom_ops"} <= {each.cmake for each in program.libraries.values()}
    assert sum(program.bytes_by_kind.values()) == built.stat().st_size
    assert program.bytes_by_kind["padding"] < 0.05 * built.stat().st_size
    assert program.memory_bytes == built.stat().st_size + program.planned_bytes


def test_a_program_with_external_weights_and_its_ptd(toy, tmp_path):
    data = inspect(toy.with_suffix(".ptd")).data
    assert data.entries["table"].tensor == Value("tensor", "float32", (384, 8))
    found = inspect(toy)
    assert found.program.external_bytes == sum(entry.size for entry in data.entries.values())
    assert found.program.metadata["get_eos_ids"] == [2, 3] and not found.problems
    alone = shutil.copy(toy, tmp_path / "alone.pte")
    assert "needs weights from a .ptd" in inspect(alone).problems[0].message
    assert inspect(alone, runtime="host", data=toy.with_suffix(".ptd")).verdict.loads
    assert "table: float32 [384, 8]" in cli("inspect", toy.with_suffix(".ptd")).stdout


def test_a_bin_is_described_and_is_no_program(tiny_llama, tmp_path):
    overrides = [f"source.uri={tmp_path / 'weights'}", "backend=llama2c", "quant=none"]
    (tmp_path / "weights").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_llama / name, tmp_path / "weights")
    model = stages.build(None, overrides, out=tmp_path / "out").model
    assert inspect(model.parent).flat.params["n_layers"] == 3
    assert "run.c" in cli("inspect", model).stdout
    (failure,) = inspect(model, runtime="android").verdict.failures
    assert failure.code == 35 and "llama2.c" in failure.cause


def test_the_command_prints_text_or_json_and_sets_its_status(built, rewrite, tmp_path):
    text = cli("inspect", built, "--runtime", "android").stdout
    assert "XnnpackBackend" in text and "It will load on android" in text
    assert "not run on a phone" in text
    name = "Evil\x1b[2JBackend"
    odd = rewrite(tmp_path / "odd.pte", lambda _, forward: forward["delegates"][0].update(id=name))
    text = cli("inspect", odd, "--runtime", "ios", status=3).stdout
    assert "will not load on ios: error 32 (0x20, NotFound)" in text and "Evil\\x1b[2J" in text
    verdict = json.loads(cli("inspect", odd, "--runtime=ios", "--json", status=3).stdout)["verdict"]
    assert (verdict["loads"], verdict["code"]) == (False, 32)
    odd.write_bytes(built.read_bytes()[:-9])
    said = cli("inspect", odd, status=2).stderr
    assert "odd.pte is truncated" in said and "error 35" in said


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", b"")


OTHERS = {
    "a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "an HTML or XML page": lambda path: path.write_text("<!DOCTYPE html><html></html>"),
    "a GGUF file": lambda path: path.write_bytes(b"GGUF" + bytes(100)),
    "a safetensors checkpoint": lambda path: path.write_bytes(struct.pack("<Q", 2) + b"{}"),
    "a PyTorch checkpoint": archive,
    "an app or a library": lambda path: path.write_bytes(b"\x7fELF" + bytes(100)),
    "a JSON file": lambda path: path.write_text('{"dim": 64}'),
    "is empty": lambda path: path.touch(),
    "does not exist": lambda path: None,
    "no .pte and no manifest.json": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("what", OTHERS)
def test_a_wrong_kind_of_file_is_named(what, tmp_path):
    OTHERS[what](tmp_path / "model.pte")
    with pytest.raises(InputError, match=what) as raised:
        inspect(tmp_path / "model.pte")
    assert raised.value.problems[0].fix


_CAPPED = """
import json, resource, sys
from pathlib import Path
import psutil
from edgemake.cli.output import plain_data
from edgemake.errors import InputError
from edgemake.inspection.report import inspect

cap = psutil.Process().memory_info().vms + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outcomes = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        json.dumps(inspect(path), default=plain_data, allow_nan=False)
        inspect(path, runtime="android", tokenizer=sys.argv[2])
        outcomes[path.name] = "read"
    except InputError as error:
        assert path.name in error.problems[0].message and error.problems[0].fix, error
        outcomes[path.name] = error.problems[0].message
assert not {"torch", "executorch"} & set(sys.modules)
print(json.dumps(outcomes))
"""


def inspect_capped(folder, tokenizer):
    """Inspect every file with 256 MB to spare. Anything but a report or an InputError fails."""
    command = [sys.executable, "-c", _CAPPED, folder, tokenizer]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def amplifier(count):
    """A program whose methods are all one table, whose values are all one table."""
    head = (
        struct.pack("<I4s", 16, b"ET12") + struct.pack("<4H", 8, 8, 0, 4) + struct.pack("<iI", 8, 4)
    )
    methods = struct.pack(f"<{count + 1}I", count, *(4 * (count - n) + 12 for n in range(count)))
    method = struct.pack("<6H", 10, 8, 0, 0, 4, 0) + struct.pack("<iI", 12, 4)
    values = struct.pack(f"<{count + 1}I", count, *(4 * (count - n) + 4 for n in range(count)))
    return head + methods + method + values + struct.pack("<HHi", 4, 4, 4)


def test_truncated_and_fuzzed_files_get_a_clear_error_under_a_memory_cap(built, toy, tmp_path):
    chance = random.Random(0)
    words = (b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80", bytes(4), b"\0\0\x01\0")
    for label, source in (("built", built), ("toy", toy), ("data", toy.with_suffix(".ptd"))):
        data = source.read_bytes()
        spans = [(0, 64), (0, 600)]
        if source.suffix == ".pte":
            outline = read_outline(source)
            spans += [(0, outline.program_bytes)] * 4
            spans += [(d.offset, d.offset + 200) for d in outline.method("forward").delegates[:2]]
        for number in range(20):
            cut = chance.randrange(*chance.choice([*spans, (0, len(data))]))
            (tmp_path / f"cut-{label}-{number}").write_bytes(data[:cut])
        for number in range(120):
            fuzzed = bytearray(data)
            for _ in range(chance.choice((1, 3, 30))):
                at = chance.randrange(*chance.choice(spans)) // 4 * 4
                fuzzed[at : at + 4] = chance.choice((*words, chance.randbytes(4)))
            (tmp_path / f"fuzzed-{label}-{number}").write_bytes(fuzzed)
    (tmp_path / "amplifier").write_bytes(amplifier(100_000))
    with (tmp_path / "huge").open("wb") as file:  # sparse: its weights must not be read or mapped
        file.write(built.read_bytes())
        file.truncate(4 << 30)
    outcomes = inspect_capped(tmp_path, built.parent)
    (tmp_path / "huge").unlink()
    assert outcomes["huge"] == "read" and "more data than it holds" in outcomes["amplifier"]
    assert [name for name in outcomes if name.startswith("cut") and outcomes[name] == "read"] == []
    assert sum("is damaged" in outcome for outcome in outcomes.values()) > 50
