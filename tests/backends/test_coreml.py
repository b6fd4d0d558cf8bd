"""Core ML files are built and read back. Core ML itself cannot run on Linux."""

import itertools

import numpy as np
import pytest
import torch
from coremltools.models import compute_device, compute_plan
from executorch.backends.apple.coreml import executorchcoreml

import mil_programs
from edgemake.backends.baked.link_stage import Prologue
from edgemake.backends.coreml import mac_stage
from edgemake.backends.coreml.packages import write_archive
from edgemake.backends.coreml.verify_stage import read_back
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import VerificationError
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Reader, ReferenceRunner, run_part
from edgemake.linker.link import Instance, Method, link
from edgemake.runtime.native import load_program
from edgemake.verify.distance import relative_errors

SMALL = ("backend=coreml", "export.context_length=64", "export.prefill_chunk=8")


def prologue_of(params, path):
    """What the file does on the CPU between the embedding and its first delegate, in the real
    runtime."""
    prologue = Prologue(params)
    values = prologue.inputs(params.shards[0].static())
    part = Instance(prologue.a.program(list(values.values())), tuple(prologue.names), tuple(values))
    link(path, {"forward": Method([part], part.inputs, part.outputs)}, {})
    module = load_program(path)

    def run(given, position):
        given = given | {"input_pos": torch.tensor([position])}
        outputs = module.forward([given[name] for name in prologue.names])
        return {name: np.from_dlpack(out).copy() for name, out in zip(values, outputs, strict=True)}

    return run


def test_build_says_plainly_that_it_was_not_run(build, tiny_llama):
    overrides = ("backend=coreml", "backend.compute_units=cpu_and_ne", "eval=quick")
    built = build(tiny_llama, *overrides, "eval.tokens=256")
    runtime, verified = built.manifest["runtime"], built.manifest["verified"]
    assert verified["ran_on"] is None
    assert runtime["requested"] == {"compute_units": "cpu_and_ne"}
    assert not any("cpu_and_ne" in check or "Neural" in check for check in verified["checks"])
    assert any("cpu_and_ne is a request" in line for line in verified["not_checked"])
    assert runtime["coreml"]["kv_cache"] == "Core ML state"
    assert "not run" in built.metrics["scored_on"]
    assert 0 < built.metrics["kl"] < 0.01


def test_other_compute_units_only_relink(build, tiny_llama):
    first = build(tiny_llama, "backend=coreml")
    second = build(tiny_llama, "backend=coreml", "backend.compute_units=cpu_and_gpu")
    assert {s.status for s in second.stages if s.stage == "compile"} == {"cached"}
    assert b"cpu_and_gpu" in second.model.read_bytes()
    assert b"cpu_and_gpu" not in first.model.read_bytes()


@pytest.mark.parametrize(
    "overrides", [["quant=none"], ["backend.minimum_os=ios17"]], ids=["fp16", "ios17"]
)
def test_other_forms_build(build, tiny_llama, overrides):
    runtime = build(tiny_llama, *SMALL, *overrides).manifest["runtime"]
    assert ("aten::index_put_" in runtime["operators"]) == ("ios17" in overrides[0])


@pytest.mark.parametrize(
    ("checkpoint", "scheme", "limit"),
    [("windowed", "8w", 0.04), ("llama", "4w", 0.4), ("gemma3", "8w", 0.04), ("gpt2", "8w", 0.04)],
)
def test_stateful_models_compute_what_transformers_does(
    build, planned, request, tokens, tmp_path, checkpoint, scheme, limit
):
    folder, expected = request.getfixturevalue(checkpoint)
    overrides = (*SMALL, f"quant={scheme}", "export.logits=all")
    blocks, tail = mil_programs.read_models(build(folder, *overrides).model)
    step, tensors = planned(folder, *overrides)
    spec, prologue, rows = step.params.spec, prologue_of(step.params, tmp_path / "prologue.pte"), []

    def run_blocks(ids, position):
        interpreter = Interpreter(Reader(open_tensors(tensors, spec)), start=position)
        embedded = run_part(spec.parts[0], interpreter, {"tokens": torch.tensor([ids])})
        return blocks(prologue(embedded, position))[0]

    run_blocks(tokens[-8:], 0)  # a text that the next must not see
    for first, end in itertools.pairwise([0, 5, 6, *range(7, 64, 8), 64]):
        hidden = run_blocks(tokens[first:end], first)
        rows.append(tail({"tail_input0": hidden})[0][0, 0, : end - first])
    if checkpoint == "gemma3":  # its 8-bit weights alone move this tiny model past the limit
        runner = ReferenceRunner(spec, open_tensors(tensors, spec), 64)
        expected = runner.feed(tokens, 0, every=True)
    errors = relative_errors(np.concatenate(rows), expected)
    assert np.median(errors) < limit
    assert errors.max() < 3 * limit


def test_other_weights_fail_verification(build, planned, tiny_llama, tmp_path):
    built = build(tiny_llama, "backend=coreml")
    step, others = planned(tiny_llama, "backend=coreml", "quant=4w")
    files = {"model": {"model.pte": built.model}, "tensors": others}
    job = Job(step.params.shards[0].spec, files, {"model": built.manifest}, tmp_path, print)
    with pytest.raises(VerificationError, match=r"copy of layers\.0\.q"):
        read_back(job)


def test_executorch_unpacks_the_archive(tmp_path):
    files = {"root/b/empty": b"", "root/b/c/data": bytes(range(256)), "root/a.json": b"{}"}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    write_archive(tmp_path / "root", tmp_path / "blob")
    (out := tmp_path / "out").mkdir()
    executorchcoreml.unflatten_directory_contents((tmp_path / "blob").read_bytes(), str(out))
    assert {name: (out / name).read_bytes() for name in files} == files


def test_report_gives_the_observed_device_and_not_the_requested_one():
    """The plan is made up, from coremltools' own classes."""

    def operation(kind, name):
        outputs = [compute_plan.MLModelStructureProgramNamedValueType(name, None)]
        return compute_plan.MLModelStructureProgramOperation({}, kind, outputs, [], None)

    operations = [operation("const", "w"), operation("ios18.linear", "layer0_2_linear")]
    block = compute_plan.MLModelStructureProgramBlock([], operations, [])
    functions = {"main": compute_plan.MLModelStructureProgramFunction([], block)}
    program = compute_plan.MLModelStructureProgram(functions)
    cpu = object.__new__(compute_device.MLCPUComputeDevice)

    class Plan:
        model_structure = compute_plan.MLModelStructure(None, program, None)

        def get_compute_device_usage_for_mlprogram_operation(self, operation):
            usage = compute_plan.MLComputePlanDeviceUsage(cpu, [cpu])
            return None if operation.operator_name == "const" else usage

    placed = mac_stage.placements([Plan()])
    assert placed == [mac_stage.Placement(0, "layer0_2_linear", "linear", "CPU")]
    observed, warnings = mac_stage.report(placed, "cpu_and_ne")
    assert observed == ["on this Mac, Core ML's compute plan gives the CPU 1 linear"]
    assert "cpu_and_ne was requested" in warnings[0]
    assert mac_stage.report(placed, "cpu_only") == (observed, [])
