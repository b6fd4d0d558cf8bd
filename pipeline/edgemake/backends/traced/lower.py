"""The calls into ExecuTorch's compiler."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements
import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401 (their out variants)
import torch
import torchao.quantization.quant_primitives  # noqa: F401 (torchao's operators)
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, greedy, naive
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor, nn

from edgemake.backends.traced.params import Lowering


def lower(
    module: nn.Module,
    example: Sequence[tuple[Tensor, int | None]],
    lowering: Lowering,
    constants: Mapping[str, Any] | None,
    path: Path,
) -> None:
    """Write `module` as a .pte. Without `constants` it is a part, whose memory the linker plans."""
    is_part, shapes = constants is None, None
    if lowering.most_tokens > 1 and any(axis is not None for _, axis in example):
        tokens = torch.export.Dim("tokens", min=1, max=lowering.most_tokens)
        shapes = tuple(None if axis is None else {axis: tokens} for _, axis in example)
    with torch.no_grad():
        inputs = tuple(tensor for tensor, _ in example)
        exported = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes, strict=False)
    partitioner = XnnpackPartitioner()
    if is_part and lowering.dtype == "fp32":
        # Skips 17 passes, for convolutions and the like, that would each trace the graph again.
        partitioner.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    edge = exir.to_edge_transform_and_lower(
        exported,
        partitioner=[partitioner] if lowering.xnnpack else [],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        constant_methods=None if constants is None else dict(constants),
    )
    planner = MemoryPlanningAlgorithmSuite([naive if is_part else greedy])
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(planner, alloc_graph_input=False),
        emit_mutable_buffer_names=is_part,
    )
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
