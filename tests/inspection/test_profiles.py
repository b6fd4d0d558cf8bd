"""Profiles from YAML and from native code, the accelerators' needs, and the recipe's gate."""

import re
import zipfile

import pytest

from edgemake.build import stages
from edgemake.errors import InputError, VerificationError
from edgemake.formats.pte import wheel
from edgemake.inspection.delegates import CHIPS
from edgemake.inspection.profile_file import NAMES, find_profile
from edgemake.inspection.report import inspect
from edgemake.recipe import keys

QNN_SDK = b"\x7fELF\0v%s.260929181845\0"
PHONE = ("System", "HtpV73Stub", "HtpV73Skel")


@pytest.fixture
def written(tmp_path):
    def write(text, name="app.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def qnn(tiny_llama, tmp_path_factory):
    """A real QNN program for the Galaxy S23."""
    overrides = ["backend=qnn", "backend.soc=galaxy-s23", "export.context_length=64"]
    overrides += ["quant.calibration.tokens=256", "verify.enabled=false"]
    out = tmp_path_factory.mktemp("qnn") / "out"
    return stages.build(None, [f"source.uri={tiny_llama}", *overrides], out=out)


def app(path, *libraries, abi="arm64-v8a", extra=()):
    """An Android package with the wheel's real libraries in it."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("", *libraries):
            library = wheel.wheel_file(f"lib/libexecutorch{name}.so")
            archive.write(library, f"lib/{abi}/{library.name}")
        for name, data in dict(extra).items():
            archive.writestr(f"lib/{name}" if "/" in name else f"lib/{abi}/{name}", data)
    return path


def test_a_qnn_file_on_an_xnnpack_app_gets_error_32_and_the_backend_is_named(qnn, written):
    own = written("backends: [xnnpack]\nkernels: [optimized, quantized, llm]\n")
    for runtime in (own, "android", "ios"):
        verdict = inspect(qnn.model, runtime=runtime).verdict
        assert (verdict.loads, verdict.code, len(verdict.failures)) == (False, 32, 1)
        assert "needs QnnBackend" in verdict.failures[0].cause
    assert "executorch-android-qnn" in inspect(qnn.model, runtime="android").verdict.failures[0].fix
    assert inspect(qnn.model, runtime="host").verdict.loads


def test_a_qnn_file_says_what_it_was_compiled_for(qnn):
    program, needs = inspect(qnn.model).program, qnn.manifest["runtime"]["qnn"]
    assert program.methods[0].delegates[0].settings == {
        "soc": ["SM8550"],
        "hexagon": ["v73"],
        "processor": "htp",
        "precision": "quantized",
        "qnn_version": needs["version"],
    }
    assert set(program.vendor_libraries) == {n for n in needs["libraries"] if "libQnn" in n}
    assert sum(program.bytes_by_kind.values()) == program.file_bytes


def test_the_chips_are_those_of_executorchs_schema():
    schema = wheel.wheel_file("backends/qualcomm/serialization/qc_compiler_spec.fbs").read_text()
    listed = re.findall(r"(\w+) = (\d+)", re.search(r"enum QcomChipset.*?}", schema, re.S)[0])
    assert {int(number): name for name, number in listed if int(number)} == CHIPS


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("soc: galaxy-s23\nqnn_version: 2.60", None, "must also have"),
        ("soc: SM8450", 1, "older v69"),
        ("soc: SM8650", None, "may refuse"),
        ("qnn_version: 2.40", 1, "has 2.40"),
        ("qnn_libraries: [libQnnHtp.so, libQnnSystem.so]", 1, "lacks libQnnHtpV73Stub.so"),
        ("memory_mb: 0.1", None, "would end the app"),
    ],
)
def test_a_qnn_file_is_held_to_the_phone(qnn, written, text, code, words):
    verdict = inspect(qnn.model, runtime=written(f"extends: android-qnn\n{text}")).verdict
    assert verdict.code == code and words in str([*verdict.failures, *verdict.warnings])


def test_core_ml_settings_are_requests_and_its_minimum_os_is_checked(rewrite, written, tmp_path):
    specs = {"min_deployment_target": b"9", "compute_units": b"cpu_and_ne"}

    def to_coreml(tree, forward):
        for delegate in forward["delegates"]:
            listed = [{"key": key, "value": list(value)} for key, value in specs.items()]
            delegate.update(id="CoreMLBackend", compile_specs=listed)

    path = rewrite(tmp_path / "model.pte", to_coreml)
    (group,) = inspect(path).program.methods[0].delegates
    assert group.settings == {"compute_units_requested": "cpu_and_ne", "minimum_ios": 18}
    assert "iOS 18" in inspect(path, runtime="ios").verdict.warnings[0].message
    assert inspect(path, runtime=written("extends: ios\nios: 17.4")).verdict.code == 35
    assert inspect(path, runtime=written("extends: ios\nios: 18")).verdict.loads


def test_an_app_is_read_for_what_it_really_holds(built, qnn, tmp_path):
    def verdict(model, *arguments, **options):
        return inspect(model, runtime=app(*arguments, **options)).verdict

    cpu = ("_backend_xnnpack", "_kernels_optimized", "_kernels_quantized")
    (failure,) = verdict(built, tmp_path / "a.aar", *cpu).failures
    assert failure.code == 20 and "llama::custom_sdpa.out" in failure.cause
    llm = wheel.wheel_file(wheel.LLM_KERNELS).read_bytes()
    assert verdict(built, tmp_path / "b.aar", *cpu, extra={"libllm.so": llm}).loads
    assert not verdict(built, tmp_path / "c.aar", *cpu, extra={"x86_64/libllm.so": llm}).loads
    assert verdict(qnn.model, tmp_path / "d.apk", *cpu).code == 32
    npu = ("_backend_qnn", *cpu[1:])
    assert verdict(qnn.model, tmp_path / "e.apk", *npu).code == 1
    assert verdict(qnn.model, tmp_path / "f.aar", *npu).loads  # the app may add Qualcomm's
    for version, code in ((b"2.51.0", None), (b"2.37.0", 1)):
        sdk = {f"libQnn{name}.so": b"" for name in PHONE} | {"libQnnHtp.so": QNN_SDK % version}
        assert verdict(qnn.model, tmp_path / "g.apk", *npu, extra=sdk).code == code


def test_a_library_or_a_folder_is_a_profile(tmp_path):
    assert find_profile(wheel.wheel_file("lib/*xnnpack.so")).backends >= {"XnnpackBackend"}
    zipfile.ZipFile(app(tmp_path / "a.aar", "_kernels_quantized")).extractall(tmp_path / "jni")
    profile = find_profile(tmp_path / "jni")
    assert profile.has_operator("quantized_decomposed::embedding_byte.out")
    assert not profile.has_operator("aten::add.out")


def test_a_broken_or_empty_package_is_named(tmp_path):
    whole = app(tmp_path / "a.aar", "_kernels_quantized").read_bytes()
    for data in (whole[:-500], whole[:1000] + b"x" * 99 + whole[1099:]):
        (tmp_path / "a.aar").write_bytes(data)
        with pytest.raises(InputError, match="damaged archive"):
            find_profile(tmp_path / "a.aar")
    zipfile.ZipFile(tmp_path / "base.apk", "w").close()
    with pytest.raises(InputError, match="split_config"):
        find_profile(tmp_path / "base.apk")


def test_a_profile_is_read_as_people_save_it(written):
    clean = find_profile(written("backends: [xnnpack]\nkernels: [llm]\nmemory_mb: 2000\n"))
    text = (
        '\ufeff# mine\r\nbackends: XnnpackBackend\r\nkernels:\r\n- custom_ops \r\nmemory_mb: "2000"'
    )
    assert find_profile(written(text)) == clean
    written("extends: android\noperators: [mine::op.out]", "base.yaml")
    profile = find_profile(written("extends: base.yaml\nbackends: [MyBackend]"))
    assert profile.backends == {"XnnpackBackend", "MyBackend"}
    assert profile.has_operator("mine::op.out") and profile.has_operator("aten::add.out")


def test_every_mistake_in_a_profile_is_named_with_its_line(written):
    text = (
        "backend: [qnn]\nbackends:\n- xnpack\n- {a: 1}\nkernels: [lm]\nmemory_mb: 2 GB\nformat: 2\n"
    )
    with pytest.raises(InputError) as raised:
        find_profile(written(text))
    problems = raised.value.problems
    assert [problem.where.rpartition(":")[2] for problem in problems] == list("134567")
    assert "did you mean backends" in problems[0].fix and "did you mean xnnpack" in problems[1].fix
    for text, words in (
        ("", "does not say"),
        ("- xnnpack", "does not say"),
        ("extends: app.yaml", "extends itself"),
        ("extends: andriod", "did you mean android"),
    ):
        with pytest.raises(InputError, match=words):
            find_profile(written(text))


def test_a_recipe_can_name_every_stock_profile():
    entry = keys.entry_at(("gates", "runtime"))
    assert set(entry.choices) == set(NAMES) and str in entry.types


def test_check_catches_a_misspelled_or_hopeless_gate(tiny_llama):
    source = f"source.uri={tiny_llama}"
    with pytest.raises(InputError, match="did you mean android"):
        stages.check(None, [source, "gates.runtime=andriod"])
    with pytest.raises(VerificationError, match="needs QnnBackend"):
        stages.check(
            None,
            [source, "backend=qnn", "backend.soc=SM8550", "quant=16a8w", "gates.runtime=android"],
        )


def test_a_runtime_is_a_gate(tiny_llama, written, tmp_path):
    source, out = f"source.uri={tiny_llama}", tmp_path / "out"
    lacking = written("backends: [xnnpack]\nkernels: [optimized, quantized]")
    with pytest.raises(VerificationError, match="error 20"):
        stages.build(None, [source, f"gates.runtime={lacking}"], out=out)
    assert not out.exists()
    passed = stages.build(None, [source, "gates.runtime=android"], out=out)
    assert passed.manifest["recipe"]["gates"]["runtime"] == "android"


def test_the_swift_package_has_mlx_and_no_mps():
    assert find_profile("ios").backends == {"XnnpackBackend", "CoreMLBackend", "MLXBackend"}
