"""The verify stage away from a Mac: the file is read back and held to the model, but not run."""

import json
from typing import Any

import numpy as np
from coremltools.converters.mil.mil import types

from edgemake.backends.coreml import METADATA
from edgemake.backends.coreml.packages import matrix_of, packages, read_function
from edgemake.backends.delegation import unrun_result
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import fail
from edgemake.formats.pte.program import Tree, read_program
from edgemake.graph.spec import ModelSpec

_TYPES = {"FLOAT": types.fp32, "HALF": types.fp16}
_ROUNDING = 2.0**-9  # of a row's largest weight: fp16 rounds a scale, and then its products


def _check_call(function: Any, metadata: dict[str, Any], arguments: list[Tree]) -> None:
    """The runtime pairs the call's arguments with the names in the metadata, in order."""
    named = function.inputs | {output.name: output for output in function.outputs}
    features = [named[name] for name in metadata["inputNames"] + metadata["outputNames"]]
    wanted = [(feature.dtype, list(feature.shape)) for feature in features]
    if wanted != [(_TYPES.get(given["scalar_type"]), given["sizes"]) for given in arguments]:
        fail("a Core ML model is called with other tensors than it takes")


def read_back(job: Job[ModelSpec]) -> dict[str, Any]:
    spec, runtime = job.params, job.results["model"]["runtime"]
    program = read_program(job.files["model"]["model.pte"])
    weights, names = open_tensors(job.files["tensors"], spec), list(spec.shapes("matrix"))
    forward, states = program.method(), 0
    steps = [step["instr_args"] for step in forward["chains"][0]["instructions"]]
    calls = [step["args"] for step in steps if "delegate_index" in step]
    for package, call in zip(packages(program), calls, strict=True):
        function = read_function(package)
        metadata = json.loads(package.with_name(METADATA).read_text())
        _check_call(function, metadata, [forward["values"][index]["val"] for index in call])
        states += sum(op.op_type == "coreml_update_state" for op in function.operations)
        for linear in (op for op in function.operations if op.op_type == "linear"):
            name = names.pop(0)
            expected = weights.read(name)
            limit = _ROUNDING * np.abs(expected).max(1, keepdims=True) + 2.0**-17
            if not (np.abs(matrix_of(linear) - expected) <= limit).all():
                fail(f"Core ML's copy of {name} is not the model's")
    if names:
        fail(f"no Core ML model holds {names[0]}")
    caches = sum(len(part.graph.of("cache")) for part in spec.parts) * ("input_pos" in spec.inputs)
    if states != (caches if "state" in runtime["coreml"]["kv_cache"] else 0):
        fail(f"the Core ML models update {states} states, for {spec.n_layers} layers")
    units = runtime["requested"]["compute_units"]
    return unrun_result(
        "each Core ML model loads in coremltools, takes what the program passes it, and holds the "
        "model's weights",
        "the file was not run: Core ML needs macOS or iOS, and only its structure was checked",
        f"which device runs each operation: compute_units={units} is a request, and Core ML "
        "decides on the device. Build on a Mac to see its compute plan",
    )
