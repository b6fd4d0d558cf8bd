"""`check` rejects what a backend cannot build, before any work."""

import subprocess
import sys

import pytest

from edgemake.backends.qnn.chips import find_chip
from edgemake.build import stages
from edgemake.errors import InputError, VerificationError
from edgemake.runtime import vendor_libraries

QNN = "backend=qnn backend.soc=SM8550"


def errors_of(source, overrides):
    with pytest.raises(InputError) as raised:
        stages.check(None, [f"source.uri={source}", *overrides.split()])
    return [problem for problem in raised.value.problems if problem.severity == "error"]


@pytest.mark.parametrize(
    ("overrides", "key", "fix"),
    [
        (f"{QNN} quant=8da4w", "quant.scheme", "quant=16a8w"),
        ("backend=coreml quant=16a8w", "quant.scheme", "quant=8w"),
        ("backend=vulkan quant=8w", "quant.scheme", "quant=4w"),
        ("backend=openvino quant=8da8w", "quant.scheme", "quant=8w"),
        ("backend=qnn", "backend.soc", "backend.soc=SM8550"),
        ("backend=qnn backend.soc=SM8551", "backend.soc", "SM8550"),
        ("backend=qnn backend.soc=galaxy-s24", "backend.soc", "Exynos"),
        ("backend=qnn backend.soc=SM8350 quant=16a4w", "backend.soc", "quant=16a8w"),
        ("backend=qnn backend.soc=SM8350 quant=none", "backend.soc", "quant=16a8w"),
        (f"{QNN} quant=none export.dtype=fp32", "export.dtype", "fp16"),
        (f"{QNN} quant.classifier.bits=16", "quant.classifier.bits", "quant.classifier.bits"),
        (f"{QNN} export.link=false", "export.link", "export.link=true"),
        ("backend=coreml quant=4w backend.minimum_os=ios17", "backend.minimum_os", "ios18"),
        (
            "backend=coreml export.dtype=fp32 backend.compute_units=cpu_and_ne",
            "export.dtype",
            "fp16",
        ),
        ("backend=coreml export.external_weights=true", "export.external_weights", "false"),
        ("backend=vulkan quant.classifier.bits=8", "quant.classifier.bits", "remove"),
        ("backend=vulkan export.dtype=fp16", "export.dtype", "fp32"),
        ("backend=openvino export.dtype=fp16", "export.dtype", "fp32"),
    ],
)
def test_wrong_combination_names_the_key_and_the_fix(tiny_llama, overrides, key, fix):
    (problem,) = errors_of(tiny_llama, overrides)
    assert problem.key == key
    assert fix in problem.fix


def test_vulkan_refuses_a_window_shorter_than_the_context(windowed):
    (problem,) = errors_of(windowed[0], "backend=vulkan")
    assert "export.context_length=12" in problem.fix


@pytest.mark.parametrize(("extra", "overrides"), [("qnn", QNN), ("openvino", "backend=openvino")])
def test_missing_extra_is_named(tiny_llama, monkeypatch, extra, overrides):
    monkeypatch.setitem(vendor_libraries._PACKAGES, extra, "a_package_that_is_not_installed")
    (problem,) = errors_of(tiny_llama, overrides)
    assert f"pip install '.[{extra}]'" in problem.fix


@pytest.mark.parametrize(
    "name", ["SM8550", "sm8550", "galaxy-s23", "Samsung Galaxy S23+", "Snapdragon 8 Gen 2"]
)
def test_chip_is_found_however_it_is_written(name):
    assert find_chip(name) == "SM8550"


def test_planning_imports_no_compiler(tiny_llama, tmp_path):
    script = f"""
import sys
from edgemake.build import stages
for backend in ("{QNN}", "backend=coreml", "backend=vulkan", "backend=openvino"):
    stages.build(None, ["source.uri=" + sys.argv[1], *backend.split()], dry_run=True)
print(sorted({{"torch", "executorch", "coremltools", "openvino"}} & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, tiny_llama]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"


def test_matrix_product_on_the_cpu_fails_the_build():
    from edgemake.backends.vulkan.compile_stage import check_delegated

    forward = {"operators": [{"name": "aten::add"}]}
    check_delegated(forward)
    with pytest.raises(VerificationError, match="fell back to the CPU: aten::mm"):
        check_delegated(forward | {"operators": [{"name": "aten::mm"}]})
