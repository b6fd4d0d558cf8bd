"""For each kind of broken or mismatched file, the predicted code is the one ExecuTorch gives."""

import shutil
import struct

import pytest
import torch

from edgemake.formats.pte import program as files
from edgemake.formats.pte.outline import read_outline
from edgemake.inspection.binaries import host_profile
from edgemake.inspection.explanation import explain
from edgemake.inspection.libraries import BACKENDS
from edgemake.inspection.profile import STOCK
from edgemake.inspection.report import inspect
from edgemake.runtime.native import load_program, native_output, runtime


def put(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def in_delegate(path, at, new):
    return put(
        path.read_bytes(), read_outline(path).method("forward").delegates[0].offset + at, new
    )


BYTES = {
    "empty": (18, lambda path: b""),
    "shorter than a header": (18, lambda path: path.read_bytes()[:40]),
    "cut in the program": (35, lambda path: path.read_bytes()[:2000]),
    "cut in the weights": (35, lambda path: path.read_bytes()[:-1]),
    "zeros": (35, lambda path: bytes(4096)),
    "git lfs pointer": (35, lambda path: b"version https://git-lfs.github.com/spec/v1\n" * 3),
    "web page": (35, lambda path: b"<!DOCTYPE html><html>" + b"sign in " * 20),
    "the tokenizer": (35, lambda path: path.with_name("tokenizer.json").read_bytes()),
    "another format": (35, lambda path: put(path.read_bytes(), 4, b"ET13")),
    "bad header": (35, lambda path: put(path.read_bytes(), 12, bytes(4))),
    "bad root": (35, lambda path: put(path.read_bytes(), 0, b"\xff\xff\xff\x0f")),
    "newer xnnpack format": (48, lambda path: path.read_bytes().replace(b"XN01", b"XN09")),
    "xnnpack graph past its end": (18, lambda path: in_delegate(path, 14, b"\xff\xff\xff\x0f")),
    "xnnpack graph damaged": (48, lambda path: in_delegate(path, 32, b"\xff\xff\xff\x0f")),
    "bytes after the end": (None, lambda path: path.read_bytes() + bytes(100)),
    "intact": (None, lambda path: path.read_bytes()),
}


def backend(name):
    return lambda tree, forward: forward["delegates"][-1].update(id=name)


def operator(name, overload):
    return lambda tree, forward: forward["operators"][-1].update(name=name, overload=overload)


def first_call(forward):
    return forward["chains"][0]["instructions"][0]["instr_args"]


def both(tree, forward):
    operator("mine::op", "out")(tree, forward)
    backend("MyBackend")(tree, forward)


TREES = {
    "core ml backend": (32, backend("CoreMLBackend")),
    "vulkan backend": (32, backend("VulkanBackend")),
    "custom backend": (32, backend("MyBackend")),
    "custom operator": (20, operator("mine::op", "out")),
    "aten operator without a kernel": (20, operator("aten::linalg_svd", "U")),
    "unknown overload": (20, operator("aten::add", "other_out")),
    "unknown primitive": (20, operator("executorch_prim::future", "Scalar")),
    "backend before operator": (32, both),
    "named weight missing": (32, lambda tree, forward: tree["named_data"].pop()),
    "newer schema": (35, lambda tree, forward: tree.update(version=1)),
    "operator index": (35, lambda tree, forward: first_call(forward).update(op_index=999)),
    "argument index": (35, lambda tree, forward: first_call(forward).update(args=[99999])),
    "constant segment": (35, lambda tree, _: tree["constant_segment"].update(segment_index=999)),
    "too little planned memory": (
        33,
        lambda _, f: f.update(non_const_buffer_sizes=[0, 64, 64, 64]),
    ),
    "no planned memory": (18, lambda _, forward: forward.update(non_const_buffer_sizes=[0])),
    "short constants": (18, lambda tree, _: tree["segments"][0].update(size=16)),
    "named segment": (18, lambda tree, _: tree["named_data"][0].update(segment_index=9999)),
    "rewritten": (None, lambda tree, forward: None),
}


def resized(data):
    return data.replace(struct.pack("<3i", 2, 384, 8), struct.pack("<3i", 2, 8, 384))


DATA = {
    "no ptd": (2, lambda data: None),
    "empty ptd": (18, lambda data: b""),
    "truncated ptd": (36, lambda data: data[:-200]),
    "not a ptd": (36, lambda data: b"{}" * 200),
    "another model's names": (32, lambda data: data.replace(b"classifier", b"classifiex")),
    "another model's shapes": (36, resized),
    "its own ptd": (None, lambda data: data),
}


def predicted(path):
    verdict = inspect(path, runtime="host").verdict
    assert verdict.loads == (verdict.code is None)
    return verdict.code


@pytest.mark.parametrize("kind", BYTES)
def test_a_damaged_file_gets_the_runtimes_code(kind, built, real_code, tmp_path):
    code, change = BYTES[kind]
    path = tmp_path / "model.pte"
    path.write_bytes(change(built))
    assert (predicted(path), real_code(path)) == (code, code)


@pytest.mark.parametrize("kind", TREES)
def test_a_mismatched_program_gets_the_runtimes_code(kind, rewrite, real_code, tmp_path):
    code, change = TREES[kind]
    path = rewrite(tmp_path / "model.pte", change)
    assert (predicted(path), real_code(path)) == (code, code)


@pytest.mark.parametrize("kind", DATA)
def test_wrong_external_weights_get_the_runtimes_code(kind, toy, real_code, tmp_path):
    code, change = DATA[kind]
    path = tmp_path / "model.pte"
    shutil.copy(toy, path)
    if (data := change(toy.with_suffix(".ptd").read_bytes())) is not None:
        path.with_suffix(".ptd").write_bytes(data)
    assert (predicted(path), real_code(path)) == (code, code)


def test_a_delegates_weights_are_found_in_a_ptd(built, rewrite, real_code, tmp_path):
    path = rewrite(tmp_path / "model.pte", lambda tree, forward: tree["named_data"].pop())
    key, blob = list(files.read_program(built).named_data.items())[-1]
    for name, code in ((key, None), ("other", 32)):
        tree = {
            "segments": [{"offset": 0, "size": blob.size}],
            "named_data": [{"key": name, "segment_index": 0}],
        }
        files.write_data_file(path.with_suffix(".ptd"), tree, {0: blob})
        assert (predicted(path), real_code(path)) == (code, code)
    assert inspect(path).program.external_bytes == blob.size
    assert inspect(path, runtime="android").verdict.code == 36  # it has the weight cache


def test_the_host_profile_is_what_the_runtime_registers():
    host, registered = host_profile(), set(runtime()._get_operator_names())
    assert host.backends & BACKENDS.keys() == set(runtime()._get_registered_backend_names())
    assert [name for name in registered if not host.has_operator(name)] == []
    assert {name for name in host.operators if name.startswith("aten::")} <= registered
    unstocked = {name for name in registered if not STOCK["android"].has_operator(name)}
    assert unstocked == {"preprocess::tile_crop.out"}  # built for Python only


def test_explain_reads_what_the_runtime_prints(rewrite, tmp_path):
    for kind, words in (("custom backend", "does not link"), ("custom operator", "kernel library")):
        code, change = TREES[kind]
        path = rewrite(tmp_path / "model.pte", change)
        with pytest.raises(RuntimeError) as raised, native_output():
            runtime()._load_program(str(path)).load_method("forward")
        (meaning,) = explain(f"{raised.value.__notes__[0]}\n{raised.value}").codes
        (reason,) = meaning.reasons
        assert (meaning.code, reason.certain) == (code, True) and words in reason.cause


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        (torch.tensor([[9999]]), "outside the embedding"),
        (torch.ones(1, 9, dtype=torch.long), "upper bound"),
        (torch.ones(1, 2), "number, type or shape"),
    ],
)
def test_explain_reads_a_failed_call(tokens, words, toy):
    with pytest.raises((RuntimeError, ValueError)) as raised, native_output():
        load_program(toy).forward([tokens, torch.tensor([0])])
    said = f"{raised.value.__notes__[0]}\n{raised.value}"
    proved = [r.cause for meaning in explain(said).codes for r in meaning.reasons if r.certain]
    assert words in " ".join(proved), said
