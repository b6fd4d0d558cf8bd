"""OpenVINO computes in fp32 here, so it also proves the graph that QNN and Core ML share."""

import subprocess
import sys

import numpy as np
import pytest

from edgemake.runtime.open import open_runner

CHUNKED = ("backend=openvino", "export.context_length=64", "export.prefill_chunk=8")
SHARDED = (*CHUNKED, "quant=none", "export.logits=all", "backend.shard_mb=0")


def logits_of(built, tokens):
    """Calls of every length up to a chunk, of which the last ends with the context."""
    runner, ends = open_runner(built.model), [0, 7, 8, 9, 30, 32, 61, 64]
    pieces = zip(ends, ends[1:], strict=False)
    return np.concatenate([runner.feed(tokens[a:b], a, every=True) for a, b in pieces])


def ran(built):
    return {report.stage for report in built.stages if report.status == "ran"}


def test_default_build_is_verified_by_running(build, tiny_llama):
    manifest = build(tiny_llama, "backend=openvino").manifest
    assert manifest["verified"]["ran_on"].startswith("OpenVINO")
    assert manifest["runtime"]["backends"] == ["OpenvinoBackend"]
    assert manifest["runtime"]["delegation"]["delegated"]["linear"] == 3 * 7 + 1
    assert manifest["runtime"]["openvino"]["cpu"] in manifest["verified"]["not_checked"][-1]


@pytest.mark.parametrize("checkpoint", ["llama", "windowed", "gemma3", "gemma2", "gpt2"])
def test_float_shards_match_transformers(build, request, tokens, checkpoint):
    folder, expected = request.getfixturevalue(checkpoint)
    built = build(folder, *SHARDED)
    assert built.manifest["runtime"]["delegation"]["delegate_calls"] == 3 + 1
    assert np.abs(logits_of(built, tokens) - expected).max() < 1e-3


def test_partial_rotation_matches_transformers(build, make_checkpoint, tokens):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    folder, expected = make_checkpoint("phi3", rope_parameters=rope)
    assert np.abs(logits_of(build(folder, *SHARDED), tokens) - expected).max() < 1e-3


def test_four_bit_weights_and_embedding_verify_and_score(build, tiny_llama):
    built = build(tiny_llama, *CHUNKED, "quant=4w", "quant.embedding.bits=4", "eval=quick")
    assert 0 < built.metrics["kl"] < 0.2
    assert "all logits" in built.metrics["scored_on"]


def test_metadata_change_compiles_no_block_again(build, llama):
    build(llama[0], *SHARDED)
    assert "compile" not in ran(build(llama[0], *SHARDED, "metadata.eos_ids=[5]"))


def test_text_starts_afresh_at_position_zero(build, llama, tokens):
    runner = open_runner(build(llama[0], *SHARDED).model)
    runner.feed(tokens[::-1], 0)
    assert np.abs(runner.feed(tokens[:11], 0, every=True) - llama[1][:11]).max() < 1e-3


def test_importing_openvino_loads_no_telemetry():
    script = (
        "import sys; from edgemake.backends.openvino.compile_stage import import_openvino\n"
        "import_openvino().Core(); print([m for m in sys.modules if 'telemetry' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
