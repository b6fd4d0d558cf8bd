"""The compile stage: OpenVINO compiles one shard for the CPU, with its weights left compressed."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.backends.baked import BLOB, Compile, operand
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.ops import INPUTS, Node
from edgemake.graph.spec import Weights
from edgemake.graph.static import caches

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


def _translate(ov: Any, weights: Weights, node: Node, *arguments: Any) -> Any:
    ops, x, y = ov.opset13, arguments[0], arguments[-1]
    match node.op:
        case "linear":
            return ops.matmul(x, _matrix(ov, weights, node.weights[0].name), False, True)
        case "scale" | "gain" | "bias":
            return (ops.add if node.op == "bias" else ops.multiply)(x, operand(weights, node))
        case "norm":
            mean = ops.reduce_mean(ops.multiply(x, x), [3], True)
            normed = ops.divide(x, ops.sqrt(ops.add(mean, np.float32(node.value))))
            return ops.multiply(normed, operand(weights, node))
        case "mean":
            return ops.reduce_mean(x, [3], True)
        case "gelu" | "exact_gelu":
            return ops.gelu(x, "tanh" if node.op == "gelu" else "erf")
        case "matmul":
            return ops.matmul(x, y, False, False)
        case "masked_softmax":
            return ops.softmax(ops.select(y, x, _HIDDEN), 3)
        case "reshape":
            return ops.reshape(x, list(node.shape), False)
        case "transpose":
            return ops.transpose(x, list(node.order))
        case "slice":
            stop = node.start + node.shape[node.axis]
            return ops.slice(x, [node.start], [stop], [1], [node.axis])
        case "concat" | "after_past":
            return ops.concat([x, y], node.axis or 3)
        case _:  # add, subtract, multiply, sigmoid, tanh
            return getattr(ops, node.op)(*arguments)


def run(job: Job[Compile]) -> dict[str, Any]:
    """In a new process: OpenVINO names nodes by a count of all that its process has ever made."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_compile, replace(job, progress=print)).result()  # it pickles


def _compile(job: Job[Compile]) -> dict[str, Any]:
    ov, graph = import_openvino(), job.params.shard.static().graph
    weights = open_tensors(job.files["tensors"], job.params.shard.spec)

    def parameter(name: str, shape: tuple[int, ...]) -> Any:
        kind = ov.Type.boolean if "mask" in name else ov.Type.f32
        return ov.opset13.parameter(list(shape), kind, name=name)

    def compute(node: Node, *arguments: Any) -> Any:
        past = [pasts[node]] if node in pasts else []
        (value := _translate(ov, weights, node, *past, *arguments)).set_friendly_name(node.name)
        return value

    given = [parameter(n.name, n.shape) for n in graph.nodes if n.op in INPUTS]
    pasts = {node: parameter(f"{node.name}_cache", shape) for node, shape, _ in caches(graph)}
    model = ov.Model(graph.walk(compute, given), [*given, *pasts.values()], "forward")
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
    verified = [
        f"OpenVINO {needs['version']}, on the build machine's CPU",
        f"any other machine: the file needs this OpenVINO version and {needs['cpu']}",
    ]
    return {"settings": settings, "runtime": {"openvino": needs}, "verified": verified}
