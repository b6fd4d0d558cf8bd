"""verify.arm runs the file on ExecuTorch's own ARM64 wheel."""

import dataclasses
import os
import platform
import re
import shutil
import sys

import pytest

import tiny
from edgemake import api
from edgemake.build import checking, stages
from edgemake.devices import wheel
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Failure
from edgemake.engine.store import Store
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.recipe.compose import compose
from edgemake.runtime import other_builds
from edgemake.verify.app_runtime import ARM_CPUS
from system import system_program

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="nothing to emulate here")


@pytest.fixture
def qemu():
    system_program("qemu-aarch64")


@pytest.fixture
def new_qemu(qemu, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/tools/bin", prepend=os.pathsep)
    if not other_builds.qemu_has_sme2():
        system_program("qemu-execve-aarch64")


def passed_on(built):
    """But for SME2, which only a new qemu has."""
    checks = built.manifest["verified"]["checks"]
    return [check for check in checks if "emulated ARM64" in check and "SME2" not in check]


def test_a_file_passes_with_both_kinds_of_kernel(qemu, tiny_llama, tmp_path):
    built = api.build(None, [f"source.uri={tiny_llama}", "verify.arm=true"], out=tmp_path / "out")
    dot_product, i8mm = passed_on(built)
    assert "dot product" in dot_product and "i8mm" in i8mm


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["8da4w", "8da8w", "none", "qc4w quant.outlier_columns=32"])
def test_a_new_qemu_runs_the_sme2_kernels_too(new_qemu, tiny_llama, tmp_path, scheme):
    words = [f"source.uri={tiny_llama}", "verify.arm=true", *f"quant={scheme}".split()]
    checks = api.build(None, words, out=tmp_path / "out").manifest["verified"]["checks"]
    assert any("with SME2 instructions" in check for check in checks)


@pytest.mark.slow
def test_a_file_with_other_weights_fails_there(qemu, tiny_llama, tmp_path):
    def plan(source, engine):
        composed = compose(None, [f"source.uri={source}", "verify.arm=true"])
        checked = checking.check_recipe(composed, checking.load_model(composed, Store()))
        return stages.plan(checked, engine)

    tiny.save_model(tmp_path, seed=1)
    with Engine(Store(), workers=1) as engine:
        right = plan(tiny_llama, engine).verify.inputs["verify-arm-max"]
        inputs = {**right.inputs, "model": plan(tmp_path, engine).program.link}
        planted = dataclasses.replace(right, inputs=inputs)
        output = engine.run([planted], keep_going=True)[planted]
    assert isinstance(output, Failure) and output.error.exit_status == 3
    assert "on emulated ARM64 with i8mm" in str(output.error) and "logits" in str(output.error)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes(qemu, tmp_path, family):
    tiny.save_model(tmp_path / "model", family, **next(iter(FAMILIES[family].TINY.values())))
    rings = ["export.context_length=256", "export.prefill_chunk=40"]
    overrides = [f"source.uri={tmp_path / 'model'}", "verify.arm=true", *rings]
    assert len(passed_on(api.build(None, overrides, out=tmp_path / "out"))) == 2


KINDS = [
    "quant=8da8w",
    "export.dtype=fp16",
    "backend.kv_cache_bits=8",
    "backend.kv_cache_bits=32",
    "quant=8da8w quant.outlier_columns=32",
    "quant=8da4w quant.outlier_columns=32",
    "quant=fast quant.calibration.tokens=256",
    "export.context_length=4096",
    "export.external_weights=true",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "quant=none", "backend=portable"])
def test_each_kind_of_file_passes(qemu, tiny_llama, tmp_path, kind):
    overrides = [f"source.uri={tiny_llama}", "verify.arm=true", *kind.split()]
    assert len(passed_on(api.build(None, overrides, out=tmp_path / "out"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ARM_CPUS)
def test_each_cpu_runs_the_instructions_that_it_is_named_for(new_qemu, tiny_llama, tmp_path, cpu):
    model = api.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "out").model
    arm, log = other_builds.emulated_arm(cpu), tmp_path / "translated"
    logged = {"QEMU_LOG": "in_asm", "QEMU_LOG_FILENAME": str(log), **arm.environment}
    other_builds.Build(arm.python, logged).run(
        model=model, data=None, calls=[([5] * 32, 0)], chunk=32
    )
    words = {int(word, 16) for word in re.findall(r"(?m)^0x\w+: +(\w{8}) ", log.read_text())}
    log.unlink()
    encodings = {"dot product": (0xBFC0F400, 0x0F80E000), "i8mm": (0xFFE0FC00, 0x4E80A400)}
    encodings["SME2"] = (0xFFE0001C, 0xA0800000)  # smopa, which XNNPACK calls only under SME2
    ran = [name for name, (mask, bits) in encodings.items() if any(w & mask == bits for w in words)]
    assert ran[-1] == ARM_CPUS[cpu]


@pytest.mark.slow
def test_the_part_of_the_wheels_that_an_arm_device_gets_runs_a_file(qemu, tiny_llama, tmp_path):
    model = api.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "out").model
    arm, platform = other_builds.emulated_arm("cortex-a76"), "aarch64-manylinux_2_28"
    version = arm.python[-2].rpartition("python")[2]
    wheel._pack(other_builds.packages_for(platform, version), tmp_path / "wheels.zip")
    shutil.unpack_archive(tmp_path / "wheels.zip", tmp_path / "site")
    device = other_builds.Build(
        arm.python, {**arm.environment, "PYTHONPATH": str(tmp_path / "site")}
    )
    assert device.run(model=model, data=None, calls=[([5], 0)], chunk=1)["logits"].any()
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_real_model_passes(qemu, tmp_path):
    assert len(passed_on(api.build("smollm2", ["verify.arm=true"], out=tmp_path / "out"))) == 2
    shutil.rmtree(tmp_path)


def test_check_says_how_to_get_qemu(tiny_llama, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if "qemu" in name else which(name))
    with pytest.raises(InputError, match="sudo apt-get install qemu-user"):
        api.check(None, [f"source.uri={tiny_llama}", "verify.arm=true"])


def test_a_backend_without_cpu_kernels_is_refused(tiny_llama):
    overrides = [f"source.uri={tiny_llama}", "verify.arm=true", "backend=llama2c", "quant=none"]
    with pytest.raises(InputError, match="but the backend is llama2c"):
        api.check(None, overrides)
