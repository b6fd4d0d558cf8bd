"""Reads a Vulkan file back, through the wheel's own schema: the link's report, and verify.

ExecuTorch's Python runtime has no Vulkan delegate, so the file is held to the model, but not run.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from edgemake.backends.delegation import link_result, unrun_result
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import fail
from edgemake.formats.pte.program import Blob, Program, Tree, from_flatbuffer, read_program
from edgemake.formats.quantized import Quantized, unpack4
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.linker.stage import Linking, link_model

_ATTENDS = ("sdpa_with_kv_cache", "_softmax")
_TYPES = {"UINT8": np.uint8, "INT8": np.uint8, "FLOAT32": np.float32}
_SCHEMA = "backends/vulkan/serialization/schema.fbs"


def read_graph(blob: Blob) -> Tree:
    data = blob.read()
    start, size = struct.unpack_from("<II", data, 10)
    return from_flatbuffer(_SCHEMA, data[start : start + size])


def operation_name(call: Tree) -> str:
    """linear_q4gsw for et_vk.linear_q4gsw.default."""
    return str(call["name"].split(".")[-2])


def link(job: Job[Linking]) -> dict[str, Any]:
    """As for the CPU backends, with a report of what the GPU was given."""
    runtime, delegated = link_model(job)["runtime"], Counter[str]()
    for name in job.params.compiled:
        delegated.update(job.results[name].get("delegated", {}))
    return link_result(job.out / "model.pte", runtime, delegated)


def _constant(program: Program, graph: Tree, index: int) -> Any:
    tensor = graph["values"][index]["value"]
    data = program.named_data[graph["constants"][tensor["constant_id"]]["named_key"]].read()
    return np.frombuffer(data, _TYPES[tensor["datatype"]]).reshape(tensor["dims"])


def _matrices(program: Program, graph: Tree) -> Iterator[Floats]:
    """The weights of each linear layer, unpacked as its shader unpacks them."""
    for call in graph["chain"]:
        if operation_name(call) == "linear_q4gsw":
            packed, scale = (_constant(program, graph, index) for index in call["args"][1:3])
            yield Quantized(unpack4(packed, 8), scale.T).dequantize()
        elif operation_name(call) == "linear":
            yield _constant(program, graph, call["args"][1])


def verify(job: Job[ModelSpec]) -> dict[str, Any]:
    spec, program = job.params, read_program(job.files["model"]["model.pte"])
    weights, names = open_tensors(job.files["tensors"], spec), list(spec.shapes("matrix"))
    attentions = 0
    for delegate in program.method()["delegates"]:
        graph = read_graph(program.delegate_data(delegate))
        for constant in graph["constants"]:
            key = constant.get("named_key")
            blob = program.named_data.get(key)
            if key and not (blob and blob.size == constant["length"] and blob.digest == key):
                fail(f"the file lacks the weight {key}, or holds other bytes under that name")
        attentions += sum(operation_name(call) in _ATTENDS for call in graph["chain"])
        for matrix in _matrices(program, graph):
            name = names.pop(0)
            if not np.array_equal(matrix, weights.read(name)):
                fail(f"Vulkan's copy of {name} is not the model's")
    if names:
        fail(f"no Vulkan graph holds {names[0]}")
    if attentions != sum(len(part.graph.of("attention", "full_attention")) for part in spec.parts):
        fail(f"the Vulkan graphs attend {attentions} times, for {spec.n_layers} layers")
    return unrun_result(
        "each Vulkan graph finds its data in the file, and holds the model's weights",
        "the file was not run: ExecuTorch's Python runtime has no Vulkan delegate, and only its "
        "structure was checked",
    )
