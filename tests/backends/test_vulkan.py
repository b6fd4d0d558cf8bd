"""Vulkan files are built and read back. ExecuTorch's Python runtime cannot run them."""

import pytest

from edgemake.backends.vulkan import read_back
from edgemake.engine.step import Job
from edgemake.errors import VerificationError
from edgemake.formats.pte.program import read_program


@pytest.fixture(scope="module")
def built(build, tiny_llama):
    return build(tiny_llama, "backend=vulkan", "eval=quick", "eval.tokens=256")


def test_every_linear_layer_and_all_attention_are_delegated(built):
    report = built.manifest["runtime"]["delegation"]
    assert built.manifest["runtime"]["backends"] == ["VulkanBackend"]
    assert report["delegated"]["linear_q4gsw"] == 3 * 7 + 1
    assert report["delegated"]["sdpa_with_kv_cache"] == 3
    assert report["delegate_calls"] == 3 + 1


def test_build_says_plainly_that_it_was_not_run(built):
    assert built.manifest["verified"]["ran_on"] is None
    assert "was not run" in built.manifest["verified"]["not_checked"][0]
    assert "not run" in built.metrics["scored_on"]
    assert 0 < built.metrics["kl"] < 0.2


def test_other_weights_only_relink(build, built, make_checkpoint):
    other = build(make_checkpoint(seed=1)[0], "backend=vulkan")
    assert {s.status for s in other.stages if s.stage == "compile"} == {"cached"}
    assert other.model.read_bytes() != built.model.read_bytes()


def test_damaged_weight_fails_verification(built, planned, tiny_llama, tmp_path):
    data = built.model.read_bytes()
    weight = next(b.read() for b in read_program(built.model).named_data.values() if b.size == 4096)
    (tmp_path / "model.pte").write_bytes(data.replace(weight, weight[::-1]))
    step, tensors = planned(tiny_llama, "backend=vulkan")
    files = {"model": {"model.pte": tmp_path / "model.pte"}, "tensors": tensors}
    job = Job(step.params.spec, files, {"model": built.manifest}, tmp_path, print)
    with pytest.raises(VerificationError, match="holds other bytes"):
        read_back.verify(job)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["4w", "none"])
def test_biases_and_qk_norm_are_delegated(build, make_checkpoint, scheme):
    folder, _ = make_checkpoint("qwen3", head_dim=32, attention_bias=True)
    report = build(folder, "backend=vulkan", f"quant={scheme}").manifest["runtime"]["delegation"]
    assert report["delegate_calls"] == 3 + 1


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["gemma3", "gpt2"])
def test_other_families_are_delegated_whole(build, request, checkpoint):
    folder, _ = request.getfixturevalue(checkpoint)
    built = build(folder, "backend=vulkan", "export.context_length=24")
    assert built.manifest["runtime"]["delegation"]["delegate_calls"] == 3 + 1
