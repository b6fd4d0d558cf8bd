"""Each bad input, through the command line: its message, its fix and its exit status."""

import json
import os
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from checkpoint_forms import Original
from edgemake.cli.main import main

WEIGHTS = "model.safetensors"
Q = "model.layers.1.self_attn.q_proj.weight"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 269060552\n"


@pytest.fixture
def fails(capfd, monkeypatch, tmp_path):
    def run(command, source, *overrides):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("gc.freeze", lambda: None)  # at exit it would hide torch from cleanup
        monkeypatch.setattr(sys, "argv", ["edgemake", command, f"source.uri={source}", *overrides])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capfd.readouterr().err
        assert stopped.value.code == 2, printed
        assert "Traceback" not in printed
        assert not (tmp_path / "artifacts").exists()
        return printed

    return run


def holding(data, name=WEIGHTS):
    return lambda folder: (folder / name).write_bytes(data)


def saved(make, **options):
    def spoil(folder):
        value = make(load_file(folder / WEIGHTS))
        torch.save(value, folder / "model.pt", **options)
        (folder / WEIGHTS).unlink()

    return spoil


def tensors(changes):
    def spoil(folder):
        state = {name: t.clone() for name, t in load_file(folder / WEIGHTS).items()} | changes
        save_file({name: t for name, t in state.items() if t is not None}, folder / WEIGHTS)

    return spoil


def cut(name, first=None):
    def spoil(folder):
        if first:
            first(folder)
        os.truncate(folder / name, (folder / name).stat().st_size // 2)

    return spoil


def without_shard(form, name):
    def spoil(folder):
        return Original(folder).save(form, folder / "x"), (folder / "x" / name).unlink()

    return spoil


def adapter_alone(folder):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({name: torch.ones(4, 64)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    (folder / WEIGHTS).unlink()


def plain_zip(folder):
    with zipfile.ZipFile(folder / WEIGHTS, "w") as archive:
        archive.writestr("model/config.json", "{}")


def huge(name):
    return lambda folder: os.truncate(folder / name, 200 << 20)


LEGACY = {"_use_new_zipfile_serialization": False}
BITSANDBYTES = {Q: torch.ones(2048, 1, dtype=torch.uint8), f"{Q}.absmax": torch.ones(64)}
CASES = {
    "lfs pointer": (holding(LFS), "is a Git LFS pointer", "git lfs pull"),
    "lfs tokenizer": (holding(LFS, "tokenizer.json"), "tokenizer.json is a Git LFS", "git lfs"),
    "html": (holding(b"\n<!DOCTYPE html>\n<html>"), "is an HTML or XML page", "/resolve/"),
    "empty": (holding(b""), "model.safetensors is empty", "download"),
    "text": (holding(b"Entry not found"), "the text 'Entry not found'", "weights file"),
    "gguf": (holding(b"GGUF\x03\0\0\0" + bytes(99)), "is a GGUF file", "it was made from"),
    "pte": (holding(b"\x24\0\0\0ET12eh00" + bytes(99)), "ExecuTorch program", "it was made from"),
    "zip": (plain_zip, "is a zip archive", "unzip it"),
    "pickle": (holding(pickle.dumps({"a": 1})), "is a plain pickle", "torch.save"),
    "cut safetensors": (cut(WEIGHTS), "model.safetensors is truncated", "copy it again"),
    "cut zip": (cut("model.pt", saved(dict)), "model.pt is truncated", "copy it again"),
    "cut legacy": (cut("model.pt", saved(dict, **LEGACY)), "model.pt is truncated", "again"),
    "cut config": (cut("config.json"), "config.json is not valid JSON", "ends too early"),
    "cut tokenizer": (cut("tokenizer.json"), "tokenizer.json is not valid JSON", "too early"),
    "missing shard": (
        without_shard("safetensors-sharded", "model-00002-of-00003.safetensors"),
        "1 of the checkpoint's 3 shards is missing: model-00002-of-00003.safetensors",
        "the same folder",
    ),
    "missing first parallel shard": (
        without_shard("meta-parallel-llama2", "consolidated.00.pth"),
        "is missing: consolidated.00.pth",
        "the same folder",
    ),
    "missing last parallel shard": (
        without_shard("meta-parallel-llama3", "consolidated.01.pth"),
        "there should be 2 in all",
        "the same folder",
    ),
    "whole model": (saved(lambda _: tiny.make_model()), "whole pickled model", "state_dict()"),
    "whole legacy model": (
        saved(lambda _: torch.nn.Linear(2, 2), **LEGACY),
        "whole pickled model, a torch.nn.modules.linear.Linear",
        "state_dict()",
    ),
    "meta tensors": (
        saved(lambda state: state | {Q: state[Q].to("meta")}),
        f"meta device when it was saved: {Q}",
        "device_map",
    ),
    "bitsandbytes": (tensors(BITSANDBYTES), "quantized by bitsandbytes", "source.adapter"),
    "fp8": (
        saved(lambda state: state | {Q: state[Q].to(torch.float8_e4m3fn)}),
        "already quantized",
        "quantized from",
    ),
    "adapter alone": (adapter_alone, "names the base model owner/base", "source.adapter"),
    "unknown tensor": (tensors({"v_head.weight": torch.ones(2)}), "v_head.weight", "remove"),
    "missing tensor": (tensors({Q: None}), f"lacks 1 of its tensors: {Q}", "one model"),
    "odd shape": (tensors({Q: torch.ones(64, 8)}), "is [64, 8], not [64, 64]", "one model"),
    "other model": (saved(lambda _: {"h.0.attn.weight": torch.ones(2)}), "h.0.attn", "families"),
    "long header": (holding(b"\0\0\0\x40\0\0\0\0{}"), "the limit is 16,777,216", "again"),
    "long config": (huge("config.json"), "the limit for such a file is 16,777,216", "right file"),
    "long tokenizer": (huge("tokenizer.json"), "the limit for such a file", "right file"),
    "long pickle": (saved(lambda _: list(range(1 << 20))), "past the limit", "weights alone"),
    "deep config": (holding(b'{"a":' + b"[" * 99999, "config.json"), "more than 32 deep", "file"),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input(case, copy, fails):
    spoil, message, fix = CASES[case]
    spoil(copy)
    printed = fails("check", copy / "x" if (copy / "x").exists() else copy)
    assert printed.count("error:") == 1, printed
    assert message in printed
    assert fix in printed.partition("fix:")[2]


def test_a_saved_string_named_pte_gets_one_error(tmp_path, edgemake):
    torch.save("llama3_2.pte", tmp_path / "model.pte")
    printed = edgemake("build", "source.uri=model.pte", status=2, cwd=tmp_path).stderr
    assert printed.count("error:") == 1
    assert "warning" not in printed
    assert "model.pte is a torch.save of a string ('llama3_2.pte'), not of a model's" in printed


@pytest.mark.parametrize(
    ("dtype", "value", "options", "what"),
    [
        (torch.float32, "nan", ["backend=llama2c", "quant=none"], "NaN"),
        (torch.bfloat16, "-inf", ["backend=llama2c", "quant=q8_0"], "an infinite value"),
        (torch.float16, "inf", ["backend=llama2c", "quant=q8_0"], "an infinite value"),
    ],
)
def test_a_weight_that_is_not_finite_stops_the_build(copy, fails, dtype, value, options, what):
    weight = torch.ones(64, 64, dtype=dtype)
    weight[3, 5] = float(value)
    tensors({Q: weight})(copy)
    assert f"{Q} in {WEIGHTS} holds {what}, first at [3, 5]" in fails("build", copy, *options)


def test_every_problem_is_reported_at_once(copy, fails, edit):
    edit(copy / "config.json", hidden_act="gelu", num_hidden_layers=4)
    (copy / "tokenizer.json").write_bytes(LFS)
    printed = fails("check", copy, "metadata.bos_id=999", "quant=8da4w", "quant.group_size=96")
    for part in ("hidden_act", "num_hidden_layers is 4", "Git LFS", "bos_id is 999", "96"):
        assert part in printed


def test_check_imports_no_heavy_library(tiny_llama, tmp_path):
    source = Original(tiny_llama).save("meta", tmp_path / "model")
    script = (
        "import json, sys; from edgemake.build import stages;"
        "stages.check(None, [sys.argv[1]]); print(json.dumps(list(sys.modules)))"
    )
    command = [sys.executable, "-c", script, f"source.uri={source}"]
    loaded = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert not {"torch", "executorch", "transformers", "tokenizers", "jinja2"} & set(loaded)
