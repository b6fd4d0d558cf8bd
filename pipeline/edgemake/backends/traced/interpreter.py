"""The interpreter in the patterns that ExecuTorch's compiler knows, and the calls into that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements
import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401 (their out variants)
import torch
import torch.nn.functional as F
import torchao.quantization.quant_primitives  # noqa: F401 (torchao's operators)
from executorch import exir
from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, greedy, naive
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor, nn

from edgemake.formats.quantized import Quantized
from edgemake.graph.ops import Node
from edgemake.interpreter.operations import Interpreter


class Module(nn.Module):
    """Holds tensors by any name, and runs `function` on itself and its inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self._names = function, dict[str, str]()

    def hold(self, key: str, tensor: Tensor) -> None:
        self.register_buffer(self._names.setdefault(key, f"t{len(self._names)}"), tensor)

    def hold_matrix(self, name: str, matrix: Quantized, *, grouped: bool) -> None:
        scale = torch.from_numpy(matrix.scale if grouped else matrix.scale[:, 0].copy())
        self.hold(f"{name}:q", torch.from_numpy(matrix.q))
        self.hold(f"{name}:scale", scale)
        self.hold(f"{name}:zero", torch.zeros_like(scale, dtype=torch.int8))

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def __getitem__(self, key: str) -> Tensor:
        return getattr(self, self._names[key])

    def read(self, key: str, rows: slice) -> Tensor:
        return self[key]

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(self, *inputs)


@dataclass
class Traced(Interpreter):
    """On one text, with the tensors of `module`. A part's Nth cache is its tensor "cacheN"."""

    module: Any = None
    position: Any = 0
    rows: Mapping[Any, list[Tensor]] = field(default_factory=dict)  # by `rope_key`

    def tables(self, node: Node, x: Tensor) -> list[Tensor]:
        return self.rows[rope_key(node)]

    def rounded(self, x: Tensor) -> Tensor:
        """A quantized matrix's input."""
        return x

    def linear(self, node: Node, x: Tensor) -> Tensor:
        name = self.prefix + node.weights[0].name
        bias = self.weight(node, 1) if node.weights[1:] else None
        if name in self.module:
            return F.linear(x, self.module[name], bias)
        q, scale, zero = (self.module[f"{name}:{key}"] for key in ("q", "scale", "zero"))
        groups, limits = (scale.shape[1], (-8, 7)) if scale.dim() == 2 else (1, (-128, 127))
        x, dequantize = self.rounded(x), torch.ops.torchao.dequantize_affine
        weight = dequantize(q, [1, q.shape[1] // groups], scale, zero, torch.int8, *limits, x.dtype)
        return F.linear(x, weight, bias)

    def next_cache(self) -> Tensor:
        self._states += 1
        return self.module[f"{self.prefix}cache{self._states}"]

    def cache(self, node: Node, x: Tensor) -> Any:
        torch.ops.llama.update_cache(x, rows := self.next_cache(), self.position)
        return rows


def rope_key(node: Node) -> Any:
    return node.rope, node.shape[1], node.value


def lower(
    module: nn.Module,
    example: Sequence[tuple[Tensor, bool]],
    chunk: int,
    partitioners: Sequence[Any],
    path: Path,
    constants: Mapping[str, Any] | None = None,
) -> None:
    """Write `module` as a .pte. Each example input says whether its axis 1 is the tokens'.

    Without `constants` it is a part, whose memory the linker plans.
    """
    is_part, shapes = constants is None, None
    if chunk > 1:
        tokens = torch.export.Dim("tokens", min=1, max=chunk)
        shapes = (tuple({1: tokens} if varies else None for _, varies in example),)
    with torch.no_grad():
        inputs = tuple(tensor for tensor, _ in example)
        exported = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes, strict=False)
    edge = exir.to_edge_transform_and_lower(
        exported,
        partitioner=list(partitioners),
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
