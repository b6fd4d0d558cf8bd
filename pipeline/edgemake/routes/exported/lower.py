"""The lower stage: ExecuTorch's partitioners hand the graph to a backend, and write the .pte."""

import json
import math
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from executorch import exir
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import get_lowered_submodules
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from edgemake.engine.step import Job
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.linker.one_call import SCHEMA
from edgemake.recipe.schema.accelerators import CoremlOptions, QnnOptions
from edgemake.routes.exported import program as programs
from edgemake.routes.exported.network import explained
from edgemake.routes.exported.params import MODEL, Lower
from edgemake.routes.exported.report import runtime_of
from edgemake.runtime.native import native_output, runtime

# `_of_varying_shapes` for QNN, which needs their names before the graph has them.
_PADDING = {
    f"aten.{name}"
    for name in (
        "sym_size.int",
        "slice_scatter.default",
        "arange.start_step",
        "index_select.default",
    )
}
_PRODUCTS = {"linear": 0, "addmm": 1, "mm": 0, "bmm": 0}  # the argument whose last axis is summed


def _of_varying_shapes(program: ExportedProgram) -> set[str]:
    """The operators that pad a text and cut the result, for a backend that takes fixed shapes."""
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return {
        node.target.__name__.lower()
        for node in calls
        if free_symbols([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    }


def _coreml(options: CoremlOptions, dtype: str) -> Any:
    import coremltools as ct
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    class OfFixedShapes(CoreMLPartitioner):
        def partition(self, program: ExportedProgram) -> Any:
            self.skip_ops_for_coreml_delegation = [*_of_varying_shapes(program)]
            return super().partition(program)

    settings = CoreMLBackend.generate_compile_specs(
        ct.ComputeUnit[options.compute_units.upper()],
        ct.target[options.minimum_os.replace("ios", "iOS")],
        ct.precision.FLOAT16 if dtype == "fp16" else ct.precision.FLOAT32,
    )
    return OfFixedShapes(compile_specs=settings)


def _for_qnn(program: ExportedProgram, params: Lower, constants: dict[str, Any]) -> Any:
    programs.load_qnn()
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    assert isinstance(params.backend, QnnOptions)
    settings = utils.generate_qnn_executorch_compiler_spec(
        QcomChipset[params.backend.soc], utils.generate_htp_compiler_spec(not params.quantized)
    )
    return utils.to_edge_transform_and_lower_to_qnn(
        program, None, settings, constants, skip_node_op_set=_PADDING
    )


def _partitioners(params: Lower) -> Iterator[Any]:
    if isinstance(params.backend, CoremlOptions):
        yield _coreml(params.backend, params.dtype)
    elif params.backend.name == "xnnpack":
        from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS, LogConfig
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        # Its logarithm is off in the last bit, which moves DeBERTa's distances to another bucket.
        yield XnnpackPartitioner(
            [each for each in ALL_PARTITIONER_CONFIGS if each is not LogConfig]
        )
    elif params.backend.name == "vulkan":
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        varies = any(x.least != x.most for x in params.inputs)
        yield VulkanPartitioner({"require_dynamic_shapes": varies})
    elif params.backend.name == "openvino":
        # Importing the converter sends a usage report to Intel, and the quantizer needs NNCF.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
        unused: Any = SimpleNamespace(OpenVINOQuantizer=None)
        sys.modules.setdefault("executorch.backends.openvino.quantizer.quantizer", unused)
        from executorch.backends.openvino.partitioner import OpenvinoPartitioner

        yield OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def _operations(graph: GraphModule) -> Iterator[tuple[str, Node]]:
    for node in graph.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            yield schema.name, node


def _work(name: str, node: Node) -> int:
    """Multiplications for a product, and otherwise the values written, at the traced shapes."""

    def shape(of: Node) -> list[int]:
        tensor = next(iter(torch.utils._pytree.tree_leaves(of.meta.get("val"))), None)
        sizes = tensor.shape if isinstance(tensor, torch.Tensor) else [0]
        return [n if isinstance(n, int) else n.node.hint or 1 for n in sizes]

    name, written = name.partition("::")[2], math.prod(shape(node))
    if name == "convolution":
        return written * math.prod(shape(node.args[1])[1:])
    return written * (shape(node.args[_PRODUCTS[name]])[-1] if name in _PRODUCTS else 1)


def _delegation(graph: GraphModule) -> dict[str, Any]:
    parts = [
        lowered.original_module.graph_module for _, lowered, _ in get_lowered_submodules(graph)
    ]
    # A delegate fuses quantizing with the product that it serves.
    inside = [op for part in parts for op in _operations(part) if "quantize" not in op[0]]
    outside = [op for op in _operations(graph) if op[0] != "aten::view_copy" and _work(*op)]
    work = [sum(_work(*op) for op in each) for each in (inside, outside)]
    return {
        "share": math.floor(1e4 * work[0] / max(sum(work), 1)) / 1e4,
        "delegate_calls": len(parts),
        "delegated": dict(sorted(Counter(name for name, _ in inside).items())),
        "on_cpu": dict(sorted(Counter(name for name, _ in outside).items())),
    }


def _without_kernels(graph: GraphModule) -> Iterator[Problem]:
    kernels = {name.partition(".")[0] for name in runtime()._get_operator_names()}
    for name, node in dict(_operations(graph)).items():
        is_call = name not in kernels and isinstance(
            node.meta.get("val"), torch.Tensor | tuple | list
        )
        if is_call and not name.startswith("executorch_prim"):
            module = programs.module_of(node) or "the model"
            message = f"ExecuTorch has no kernel for {name}, which {module} uses"
            fix = "compute it in another way, or outside the model"
            yield Problem(message, fix, where=programs.line_of(node))


def _schema(program: ExportedProgram, params: Lower) -> dict[str, Any]:
    """A .pte holds only its shapes' bounds. React Native ExecuTorch reads their ranges here."""
    inputs = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    sides = {"input": inputs, "output": program.graph.output_node().args[0]}
    ends = [
        {
            size.node.expr: bound
            for node, given in zip(inputs, params.inputs, strict=True)
            for size, bound in zip(node.meta["val"].shape, getattr(given, end), strict=True)
            if not isinstance(size, int)
        }
        for end in ("least", "most")
    ]
    places: dict[Any, list[dict[str, Any]]] = {}

    def axis(size: Any, **place: Any) -> dict[str, Any]:
        if isinstance(size, int):
            return {"kind": "constant", "value": size}
        places.setdefault(size.node.expr, []).append(place)
        least, most = (size.node.expr.xreplace(end) for end in ends)
        if getattr(most, "free_symbols", None):
            message = "the shape of an output depends on the values of the inputs"
            raise InputError(Problem(message, "return a fixed number of rows, with a mask"))
        return {"kind": "range", "range": {"min": int(least), "max": int(most), "step": 1}}

    def tensor(value: Any, **place: Any) -> dict[str, Any]:
        shape = [axis(size, **place, dimIdx=at) for at, size in enumerate(value.shape)]
        return {"kind": "Tensor", "dtype": str(value.dtype).removeprefix("torch."), "shape": shape}

    described = {
        f"{side}s": [
            tensor(n.meta["val"], paramSide=side, tensorIdx=i) for i, n in enumerate(nodes)
        ]
        for side, nodes in sides.items()
    }
    equal = [{"kind": "equality", "dims": dims} for dims in places.values() if dims[1:]]
    return described | {"runtimeConstraints": equal}


def run(job: Job[Lower]) -> dict[str, Any]:
    """Holds the whole model in memory."""
    if job.params.backend.name != "openvino":
        return _lower(job)
    # OpenVINO names nodes by a count of all that its process has ever made.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_lower, replace(job, progress=print)).result()  # it pickles


def _lower(job: Job[Lower]) -> dict[str, Any]:
    params, program, name = job.params, programs.load(job.files["program"]), job.params.backend.name
    schema = _schema(program, params)
    if params.labels and (last := schema["outputs"][0]["shape"][-1]).get("value") != params.labels:
        message = (
            f"there are {params.labels} labels, but the model gives {last.get('value')} scores"
        )
        raise InputError(Problem(message, "list each in params.labels", key="params.labels"))
    constants = params.constants | {SCHEMA: json.dumps({"forward": schema})}
    other = "xnnpack" if name != "xnnpack" else "portable"
    fix = f"try quant=none, export.dynamic_shape=false or backend={other}"
    with native_output(), explained(f"ExecuTorch cannot lower the model for {name}", fix):
        if name == "qnn":
            edge = _for_qnn(program, params, constants)
        else:
            edge = exir.to_edge_transform_and_lower(
                program,
                transform_passes=get_transform_passes(),
                partitioner=[*_partitioners(params)],
                constant_methods=constants,
                compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
            )
        graph = edge.exported_program().graph_module
        raise_errors(_without_kernels(graph))
        report = _delegation(graph)
        planning = MemoryPlanningPass(alloc_graph_input=False)
        with (job.out / MODEL).open("wb") as file:
            config = exir.ExecutorchBackendConfig(memory_planning_pass=planning)
            edge.to_executorch(config).write_to_file(file)
    names = job.results["program"]["output_names"]
    return {"runtime": runtime_of(job) | {"delegation": report, "output_names": names}}
