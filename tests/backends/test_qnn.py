"""Tiny models for a real chip, run on Qualcomm's emulator."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers

import tiny
from edgemake.backends.qnn.chips import HEXAGON
from edgemake.backends.qnn.encodings import covering, snap, split_scales
from edgemake.checkpoint.weights import open_tensors
from edgemake.commands import run as generation
from edgemake.errors import VerificationError
from edgemake.graph.layout import Format
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.quant.rounding import round_rows
from edgemake.runtime import vendor_libraries
from edgemake.runtime.open import open_runner
from edgemake.verify.distance import relative_errors

S23 = ("backend=qnn", "backend.soc=galaxy-s23", "export.context_length=64")
CALIBRATION = "quant.calibration.tokens=256"


def errors_of(built, tokens, expected):
    runner, ends = open_runner(built.model), [0, 7, 8, 40, 64]
    pieces = zip(ends, ends[1:], strict=False)
    got = np.concatenate([runner.feed(tokens[a:b], a, every=True) for a, b in pieces])
    return relative_errors(got, expected)


@pytest.fixture(scope="module")
def default(build, llama, tmp_path_factory):
    """Its tokenizer splits digits with RE2, of which Qualcomm's library has a copy too."""
    folder = shutil.copytree(llama[0], tmp_path_factory.mktemp("digits") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    return build(folder, *S23, CALIBRATION, "eval=quick", "eval.tokens=128")


def test_manifest_says_what_the_app_must_ship(default):
    runtime = default.manifest["runtime"]
    assert runtime["backends"] == ["QnnBackend"]
    assert {key: runtime["qnn"][key] for key in ("soc", "hexagon", "version")} == {
        "soc": "SM8550",
        "hexagon": "v73",
        "version": "2.51.0",
    }
    assert "libQnnHtpV73Skel.so" in runtime["qnn"]["libraries"]
    delegated = runtime["delegation"]["delegated"]
    assert (delegated["linear"], delegated["matmul"], delegated["softmax"]) == (22, 6, 3)


def test_figures_are_labelled_as_the_emulators(default):
    assert "emulator" in default.manifest["verified"]["ran_on"]
    assert "emulator" in default.metrics["scored_on"]
    assert 0 < default.metrics["kl"] < 0.01


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["quant=none"], 0.02),
        (["quant=16a8w", CALIBRATION], 0.05),
        (["quant=16a4w", CALIBRATION], 0.35),
    ],
    ids=["fp16", "16a8w", "16a4w"],
)
def test_each_scheme_follows_transformers(build, llama, tokens, overrides, limit):
    built = build(llama[0], *S23, *overrides)
    assert np.median(errors_of(built, tokens, llama[1])) < limit


def test_shards_of_a_windowed_model_follow_transformers(build, windowed, tokens):
    built = build(windowed[0], *S23, CALIBRATION, "backend.shard_mb=0.11")
    assert built.manifest["runtime"]["delegation"]["delegate_calls"] == 3
    assert np.median(errors_of(built, tokens, windowed[1])) < 0.05


@pytest.mark.parametrize(
    "checkpoint", ["gemma3", "gpt2", pytest.param("gemma2", marks=pytest.mark.slow)]
)
def test_other_families_lose_little_more_than_their_weights_do(
    build, planned, request, tokens, checkpoint
):
    folder, expected = request.getfixturevalue(checkpoint)
    link, tensors = planned(folder, *S23, CALIBRATION)
    weights = open_tensors(tensors, link.params.spec)
    rounded = ReferenceRunner(link.params.spec, weights, 64).feed(tokens, 0, every=True)
    of_weights = np.median(relative_errors(rounded, expected))
    on_npu = np.median(errors_of(build(folder, *S23, CALIBRATION), tokens, expected))
    assert on_npu < of_weights + 0.02 < 0.1


@pytest.mark.parametrize("chip", ["SM8350", pytest.param("SM8750", marks=pytest.mark.slow)])
def test_other_hexagon_versions_verify(build, llama, chip):
    built = build(llama[0], *S23, CALIBRATION, f"backend.soc={chip}")
    assert built.manifest["runtime"]["qnn"]["hexagon"] == f"v{HEXAGON[chip]}"
    assert built.manifest["verified"]["ran_on"].endswith(chip)


def test_text_runner_takes_a_prompt_longer_than_one_call(default):
    done = generation.run(default.out, tiny.TEXT[:150], max_new_tokens=2)
    assert done.prompt_tokens > 32
    assert done.new_tokens == 2


@pytest.mark.slow
def test_a_worker_that_ran_the_file_can_then_check_a_tokenizer(default):
    script = """
from pathlib import Path
from edgemake.runtime.open import open_runner
open_runner(Path("model.pte")).feed([5], 0)
from edgemake.verify.ids import NATIVE
(tokenizer := NATIVE["huggingface"]()).load("tokenizer.json")
assert tokenizer.encode("in 2024", 0, 0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=default.out, check=True)


def test_activations_that_overflow_fp16_fail_verification(build, tmp_path):
    model = tiny.save_model(tmp_path, num_hidden_layers=1)
    model.model.layers[0].post_attention_layernorm.weight.data *= 3000
    model.save_pretrained(tmp_path)
    with pytest.raises(VerificationError, match="range of fp16"):
        build(tmp_path, *S23, "quant=none")


def test_chips_are_those_of_executorch_and_the_sdk_is_never_fetched(monkeypatch):
    vendor_libraries.load("qnn")
    assert "QNN_SDK_ROOT" in os.environ
    from executorch.backends.qualcomm.serialization import qc_schema
    from executorch.backends.qualcomm.utils import qnn_sdk_setup

    monkeypatch.setattr(qnn_sdk_setup, "_install_qnn_sdk", lambda: pytest.fail("a download"))
    monkeypatch.setattr(qnn_sdk_setup, "_sdk_ready", False)
    qnn_sdk_setup.setup_qnn_sdk()
    table = qc_schema._soc_info_table
    assert {chip.name: int(info.htp_info.htp_arch) for chip, info in table.items()} == HEXAGON


@given(st.floats(-1e5, 1e5), st.floats(0, 1e5), st.sampled_from([8, 16]), st.booleans())
def test_encoding_holds_zero_and_clips_nothing(low, width, bits, symmetric):
    encoding = covering(low, low + width, bits=bits, symmetric=symmetric)
    values = np.array([0, low, low + width])
    back = (encoding.quantize(values).astype(np.int64) - encoding.zero) * encoding.scale
    assert back[0] == 0
    assert np.abs(back - values).max() <= 0.501 * encoding.scale


@given(st.integers(0, 2**32))
def test_snapped_scales_are_whole_steps(seed):
    random = np.random.default_rng(seed)
    weights = (random.normal(size=(8, 64)) * random.lognormal(size=(8, 64))).astype(np.float32)
    weights[0] = weights[1, :16] = 0
    snapped = snap(round_rows(weights, Format(4, 16), "mse"))
    step, counts = split_scales(snapped.scale)
    assert 1 <= counts.min() <= counts.max() <= 16
    np.testing.assert_allclose(step[:, None] * counts, snapped.scale, rtol=1e-6)
    assert np.linalg.norm(snapped.dequantize() - weights) < 0.2 * np.linalg.norm(weights)
