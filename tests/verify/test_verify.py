"""Verify rejects wrong files, and a rejected file is never published."""

import time

import numpy as np
import pytest

from edgemake.build import checking, stages
from edgemake.engine.step import Job, Stage, Step
from edgemake.engine.store import Store
from edgemake.errors import VerificationError
from edgemake.linker import stage as link_stage
from edgemake.linker import weights as link_weights
from edgemake.recipe.compose import compose
from plans import publish_plan, with_model

_GIVEN = Stage("given", "given:pass_on", light=True)


def swap_layers(key, read):
    layers = {"layers.1.": "layers.2.", "layers.2.": "layers.1."}
    return read(layers.get(key[:9], key[:9]) + key[9:])


def shrink_a_scale(key, read):
    """Tiny but not zero, so that the kernel takes it and only the logits can tell."""
    return read(key) * np.float32(1e-20 if key == "layers.1.o:scale" else 1)


def zero_a_scale(key, read):
    return read(key) * np.float32(0) if key == "layers.1.o:scale" else read(key)


def pair_rope(key, read):
    rows = read(key)
    if not key.endswith((".q:q", ".q:scale", ".k:q", ".k:scale")):
        return rows
    half = 8 if len(rows) <= 64 else 32  # of a tiny head, or of a real one
    return rows.reshape(-1, 2, half, rows.shape[1]).transpose(0, 2, 1, 3).reshape(rows.shape)


SHORT_OF_MEMORY = "launcher.memory_gb=0.5"


@pytest.mark.parametrize(
    ("model", "fault", "more"),
    [
        *(("tiny", f, []) for f in (swap_layers, shrink_a_scale, zero_a_scale, pair_rope)),
        ("tiny", swap_layers, [SHORT_OF_MEMORY]),
        *(
            pytest.param("real", f, [], marks=[pytest.mark.real_model, pytest.mark.slow])
            for f in (swap_layers, shrink_a_scale, zero_a_scale, pair_rope)
        ),
    ],
)
def test_a_wrongly_linked_file_fails_and_is_not_published(
    tiny_llama, tmp_path, monkeypatch, model, fault, more
):
    composed = (
        compose(None, [f"source.uri={tiny_llama}", "quant=8da4w", *more])
        if model == "tiny"
        else compose("smollm2", ["quant=8da4w", *more])
    )
    checked = checking.check_recipe(composed, checking.load_model(composed, Store()))
    with stages.engine_for(composed, checked.model.store) as engine:
        plan = stages.plan(checked, engine)
        good = engine.run(plan.wanted)
        before = publish_plan(plan, good, tmp_path / "out").model.read_bytes()

        honest, inputs = link_weights.ModelTensors.raw, plan.program.link.inputs

        def faulty(self, key, rows=slice(None)):
            values = fault(key, lambda name: honest(self, name))
            return values[rows].astype(honest(self, key).dtype)

        monkeypatch.setattr(link_weights.ModelTensors, "raw", faulty)
        files = {n: {f: x.path for f, x in good[t].files.items()} for n, t in inputs.items()}
        results = {name: good[step].result for name, step in inputs.items()}
        linked = link_stage.link_model(
            Job(plan.program.link.params, files, results, tmp_path, print)
        )
        broken = Step(
            _GIVEN,
            linked,
            {"file": {"model.pte": checked.model.store.file(tmp_path / "model.pte")}},
        )
        verify = with_model(plan.verify, broken)
        outputs = {**good, plan.verify: engine.run([verify], keep_going=True)[verify]}

    with pytest.raises(VerificationError, match="verification failed") as caught:
        publish_plan(plan, outputs, tmp_path / "out")
    assert caught.value.exit_status == 3
    assert (tmp_path / "out/model.pte").read_bytes() == before


@pytest.mark.parametrize(
    "more", [[], ["export.external_weights=true"], ["export.dynamic_shape=false", "quant=none"]]
)
def test_a_file_too_large_to_run_is_verified_part_by_part(tiny_llama, tmp_path, more):
    overrides = [f"source.uri={tiny_llama}", *more]
    whole = stages.build(None, overrides, out=tmp_path / "whole").manifest
    parts = stages.build(None, [*overrides, SHORT_OF_MEMORY], out=tmp_path / "parts").manifest
    assert parts["outputs"] == whole["outputs"]
    assert parts["verified"]["checks"][0] == f"ran part by part: {whole['verified']['checks'][0]}"
    assert "the file as a whole" in " ".join(parts["verified"]["not_checked"])


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_verifying_a_whole_file_imports_no_torch(tiny_llama, tmp_path, edgemake, dtype):
    overrides = [f"source.uri={tiny_llama}", "quant=none", f"export.dtype={dtype}"]
    stages.build(None, overrides, out=tmp_path / "first")
    unique = f"metadata.extra={{moment: '{time.time_ns()}'}}"  # so only link and verify run
    tracing = {"EDGEMAKE_VERBOSE": 1, "PYTHONPROFILEIMPORTTIME": 1}
    done = edgemake("build", *overrides, unique, "--out", tmp_path / "second", env=tracing)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "executorch.extension.pybindings.portable_lib" in imported and "torch" not in imported
    assert "checked: the C++ text runner" in done.stdout + done.stderr


def test_a_model_that_predicts_nothing_gets_a_warning(tiny_llama, tmp_path):
    built = stages.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "out")
    assert any("no better than chance" in problem.message for problem in built.problems)


def test_an_unverified_artifact_says_so(tiny_llama, tmp_path):
    overrides = [f"source.uri={tiny_llama}", "verify.enabled=false"]
    built = stages.build(None, overrides, out=tmp_path / "out")
    assert built.manifest["verified"] is None
    assert any("never been run" in problem.message for problem in built.problems)


def test_the_machines_memory_changes_neither_a_key_nor_the_manifest(
    tiny_llama, tmp_path, monkeypatch
):
    first = stages.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "first")
    monkeypatch.setattr("edgemake.routes.family.model.total_memory", lambda: 100_000)
    second = stages.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "second")
    assert second.manifest == first.manifest
    assert {stage.status for stage in second.stages} == {"cached"}
    assert any("to run it part by part" in (problem.fix or "") for problem in second.problems)


@pytest.mark.slow
def test_a_context_too_long_for_the_reference_is_still_run_to_its_end(tiny_llama, tmp_path):
    overrides = [f"source.uri={tiny_llama}", "export.context_length=4096"]
    verified = stages.build(None, overrides, out=tmp_path / "out").manifest["verified"]
    assert any("a prompt of 4096 tokens" in line for line in verified["checks"])
    assert verified["not_checked"] == ["running on a phone"]
