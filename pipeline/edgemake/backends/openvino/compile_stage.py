"""The compile stage: OpenVINO compiles one shard for the CPU, with its weights left compressed."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.backends.baked.graph import Node
from edgemake.backends.baked.params import BLOB, Compile
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.spec import Weights

_HIDDEN = np.float32(-1e30)
# Otherwise the CPU that loads the file picks bf16, or rounds activations to 8 bits.
_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def import_openvino() -> Any:
    """OpenVINO without its model converter, whose import sends a usage report to Intel."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _matrix(ov: Any, weights: Weights, name: str) -> Any:
    """A quantized matrix takes the form that the CPU plugin unpacks as it multiplies."""
    ops = ov.opset13
    if not isinstance(weights, QuantizedFile) or name not in weights.layout:
        return ops.constant(weights.read(name))
    stored, scale = weights.raw(f"{name}:q"), weights.raw(f"{name}:scale")
    if (group := weights.layout[name].group_size) is None:
        return ops.multiply(ops.convert(ops.constant(stored), "f32"), scale)
    signed = ov.Tensor((stored ^ 0x88).ravel(), ov.Shape([*scale.shape, group]), ov.Type.i4)
    integers = ops.convert(ov.op.Constant(signed, False), "f16")
    grouped = ops.multiply(integers, scale.astype(np.float16)[..., None])
    return ops.convert(ops.reshape(grouped, [len(scale), -1], False), "f32")


def _translate(ov: Any, weights: Weights, node: Node, arguments: list[Any]) -> Any:
    ops, x, y = ov.opset13, arguments[0], arguments[-1]
    match node.op:
        case "linear":
            return ops.matmul(x, _matrix(ov, weights, node.weight), False, True)
        case "bias":
            return ops.add(x, weights.read(node.weight))
        case "norm":
            mean = ops.reduce_mean(ops.multiply(x, x), [3], True)
            normed = ops.divide(x, ops.sqrt(ops.add(mean, np.float32(node.value))))
            return ops.multiply(normed, weights.read(node.weight))
        case "scale":
            return ops.multiply(x, np.float32(node.value))
        case "gelu":
            return ops.gelu(x, "tanh")
        case "matmul":
            return ops.matmul(x, y, False, False)
        case "softmax":
            return ops.softmax(ops.select(y, x, _HIDDEN), 3)
        case "reshape":
            return ops.reshape(x, list(node.shape), False)
        case "transpose":
            return ops.transpose(x, list(node.order))
        case "slice":
            return ops.slice(x, [node.start], [node.start + node.shape[3]], [1], [3])
        case "concat":
            return ops.concat(arguments, node.axis)
        case _:  # add, multiply, sigmoid
            return getattr(ops, node.op)(*arguments)


def run(job: Job[Compile]) -> dict[str, Any]:
    """In a new process: OpenVINO names nodes by a count of all that its process has ever made."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_compile, replace(job, progress=print)).result()  # it pickles


def _compile(job: Job[Compile]) -> dict[str, Any]:
    ov, graph = import_openvino(), job.params.shard.graph()
    weights = open_tensors(job.files["tensors"], job.params.shard.spec)
    given, values = graph.of("input") + graph.of("past"), {}
    for node in given:
        kind = ov.Type.boolean if node.name.startswith("mask") else ov.Type.f32
        values[node] = ov.opset13.parameter(list(node.shape), kind)
    for node in graph.nodes:
        if node not in values:
            values[node] = _translate(ov, weights, node, [values[a] for a in node.arguments])
    for node, value in values.items():
        value.set_friendly_name(node.name)
    results = [*(past.arguments[0] for past in graph.of("past")), graph.nodes[-1]]
    model = ov.Model([values[n] for n in results], [values[n] for n in given], "forward")
    for key, value in _PRECISION.items():
        model.set_rt_info(value, ["runtime_options", key])
    compiled = ov.Core().compile_model(model, "CPU", _PRECISION)
    (job.out / BLOB).write_bytes(compiled.export_model().getbuffer())
    needs = {
        "version": ov.get_version().partition("-")[0],
        "device": "CPU",
        "cpu": compiled.get_property("RUNTIME_REQUIREMENTS").rpartition("isa=")[2],
        "libraries": ["libopenvino_c.so"],
    }
    settings = {"device": b"CPU".hex(), "inference_precision": b"f32".hex()}
    return {"settings": settings, "runtime": {"openvino": needs}}
