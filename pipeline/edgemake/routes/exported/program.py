"""Tracing a model at its inputs' shapes, and keeping the ExportedProgram between stages."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Importing these defines the operators that a quantized program calls.
import executorch.exir.passes._quant_patterns_and_replacements
import executorch.kernels.quantized  # noqa: F401
import torch
import torchao.quantization.quant_primitives  # noqa: F401
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from edgemake.formats.arrays import TensorSpec
from edgemake.formats.discover import Files
from edgemake.routes.exported.network import example, is_the_models
from edgemake.routes.exported.params import PROGRAM
from edgemake.runtime import native, vendor_libraries

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def trace(model: nn.Module, inputs: Sequence[TensorSpec]) -> ExportedProgram:
    """PyTorch finds out which of the lengths that vary must be equal."""
    tensors, shapes = tuple(example(x, x.shape) for x in inputs), torch.export.ShapesCollection()
    for given, tensor in zip(inputs, tensors, strict=True):
        ranges = enumerate(zip(given.least, given.most, strict=True))
        shapes[tensor] = {axis: Dim.DYNAMIC(min=a, max=b) for axis, (a, b) in ranges if a < b}
    with torch.no_grad():
        return torch.export.export(model, tensors, dynamic_shapes=shapes, strict=False)


def module_of(node: Node) -> str:
    """The name of the module that made the node, as `named_modules` gives it for the model."""
    *_, (path, _) = (node.meta.get("nn_module_stack") or {"": ("", "")}).values()
    return re.sub(r"^model(\.|$)", "", path)


def line_of(node: Node) -> str | None:
    """The last line of the model's code on the way to the node, as FILE:LINE."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [f"{Path(file).name}:{line}" for file, line in frames if is_the_models(file)]
    return lines[-1] if lines else None


def load_qnn() -> None:
    """Call this before importing ExecuTorch's code for Qualcomm, which would download the SDK."""
    native.runtime()
    vendor_libraries.preload(["QnnBackend"])


def save(program: ExportedProgram, folder: Path) -> None:
    """Without this machine's paths and addresses, so that equal programs are equal files."""
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            node.meta.pop("from_node", None)
            if "stack_trace" in node.meta:
                name, _, line = (line_of(node) or "").partition(":")
                node.meta["stack_trace"] = name and f'File "{name}", line {line}'
            stack: dict[str, Any] = node.meta.get("nn_module_stack", {})
            stack |= {
                k: (path, re.sub(r"^_code_\w+\.", "", kind)) for k, (path, kind) in stack.items()
            }
    for name, tensor in program.constants.items():  # a computed one may be a view of a weight
        program.constants[name] = tensor.clone(memory_format=torch.contiguous_format)
    with (folder / PROGRAM).open("wb") as file:
        torch.export.save(program, file)


def load(files: Files) -> ExportedProgram:
    with files[PROGRAM].open("rb") as file:
        return torch.export.load(file)
