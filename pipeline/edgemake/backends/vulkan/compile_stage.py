"""The compile stage: ExecuTorch lowers a block or the tail for Vulkan, with stand-in weights."""

import zlib
from collections import Counter
from typing import Any

import numpy as np
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from numpy.typing import NDArray
from torch import Tensor

from edgemake.backends.cpu.params import PartCompile
from edgemake.backends.traced.interpreter import Module, Traced, lower, rope_key
from edgemake.backends.vulkan import OPERATIONS
from edgemake.backends.vulkan.read_back import operation_name, read_graph
from edgemake.engine.step import Job
from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.program import Program, Tree, read_program
from edgemake.formats.quantized import Quantized, pack4
from edgemake.graph.decompositions import decomposed
from edgemake.graph.layout import Format
from edgemake.graph.ops import Node, Weight
from edgemake.linker.positions import rope_names
from edgemake.linker.stage import LOWERED
from edgemake.linker.weights import encode

_HEAVY = {
    *(f"aten::{name}" for name in ("mm", "addmm", "bmm", "linear", "convolution", "_softmax")),
    *("llama::custom_sdpa", "llama::sdpa_with_kv_cache"),
}


def check_delegated(forward: Tree) -> None:
    """Fails if the compiler has left a matrix product or attention on the CPU."""
    if heavy := sorted(_HEAVY & {operator["name"] for operator in forward["operators"]}):
        message = f"heavy operations fell back to the CPU: {', '.join(heavy)}"
        fix = "use backend=xnnpack, or a smaller export.context_length"
        detail = "The delegate does not take them at these shapes."
        raise VerificationError(Problem(message, fix, detail, key="backend.name"))


class _StandIns:
    """Distinct tensors that can be found again by their hashes.

    Only the first rows are random. The rest is untouched zeros, which cost no memory.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def add(self, module: Module, weight: Weight, form: Format | None) -> None:
        name, random = weight.name, np.random.default_rng(zlib.crc32(weight.name.encode()))
        values = np.zeros(weight.shape, np.int8 if form else np.float32)
        if form is None:
            values[:32] = random.integers(128, 256, values[:32].shape) / 128
            self._arrays[name] = values
            return module.hold(name, torch.from_numpy(values))
        values[:32] = random.integers(*form.limits, values[:32].shape, endpoint=True)
        scale = np.ones((len(values), form.groups(weight.shape[1])), np.float32)
        scale[:32] = random.integers(128, 256, scale[:32].shape) / 128
        self._arrays |= {f"{name}:q": pack4(values, 8), f"{name}:scale": scale}
        return module.hold_matrix(name, Quantized(values, scale), grouped=True)

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._arrays[key][rows]

    def find_in(self, program: Program) -> dict[str, Any]:
        """For each stand-in's hash in the program: its tensor, shape and encoding."""
        held = {b.digest for b in (*program.tensor_data.values(), *program.named_data.values())}
        slots = {}
        for key, array in self._arrays.items():
            for encoding in ("bytes",) if key.endswith(":q") else ("fp32", "fp32 transposed"):
                if (digest := encode(self, key, array.shape, encoding).digest) in held:
                    slots[digest] = {"tensor": key, "shape": array.shape, "encoding": encoding}
                    break
            else:
                raise RuntimeError(f"the compiler stored {key} in a form that cannot be linked")
        return slots


class _Vulkan(Traced):
    def attention(self, node: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The shader's scale is fixed, so any other is put into q."""
        if abs((factor := node.value * node.shape[1] ** 0.5) - 1) > 1e-9:
            q = q * factor
        return torch.ops.llama.custom_sdpa(q, k, v, self.position, None, 0.0, True)

    def full_attention(self, node: Node, q: Tensor, k: Tensor, v: Tensor, pad: Tensor) -> Tensor:
        heads, groups = q.shape[2], k.shape[2]
        q, k, v = (x[0].transpose(0, 1) for x in (q * node.value, k, v))
        if groups < heads:
            k, v = (torch.cat([x[i * groups // heads][None] for i in range(heads)]) for x in (k, v))
        return ((q @ k.mT + pad.mT).softmax(-1) @ v).transpose(0, 1)[None]


def run(job: Job[PartCompile]) -> dict[str, Any]:
    graph, settings = decomposed(job.params.graph, OPERATIONS), job.params.settings
    ropes, caches = {rope_key(node): node for node in graph.nodes if node.rope}, graph.of("cache")
    stand_ins, inputs = _StandIns(), [graph.nodes[index] for index in graph.of("input")]

    def forward(module: Module, *given: Tensor) -> Tensor:
        own, rest = given[: len(inputs)], given[len(inputs) :]
        position, tables = (rest[0][0].item(), rest[1:]) if caches else (0, rest)
        rows = {key: list(tables[2 * at : 2 * at + 2]) for at, key in enumerate(ropes)}
        interpreter = _Vulkan(module.read, module=module, position=position, rows=rows)
        return graph.walk(interpreter, [x[:, -1] if settings.last_only else x for x in own])[0]

    module, count = Module(forward), min(settings.chunk, 3)
    for weight in graph.weights:
        stand_ins.add(module, weight, dict(job.params.forms).get(weight.name))
    for at, index in enumerate(caches, 1):
        module.hold(f"cache{at}", torch.zeros(1, settings.context, *graph.nodes[index].shape))
    example = {str(at): (torch.zeros(1, count, *x.shape), True) for at, x in enumerate(inputs)}
    if caches:
        example["input_pos"] = torch.zeros(1, dtype=torch.int64), False
    for node in ropes.values():
        example |= {
            n: (torch.zeros(1, count, 1, node.shape[1]), True) for n in rope_names(node, "FLOAT")
        }
    partitioner = VulkanPartitioner({"require_dynamic_shapes": settings.chunk > 1})
    lower(module, list(example.values()), settings.chunk, [partitioner], job.out / LOWERED)
    program = read_program(job.out / LOWERED)
    graphs = [read_graph(program.delegate_data(entry)) for entry in program.method()["delegates"]]
    check_delegated(program.method())
    delegated = Counter(operation_name(call) for each in graphs for call in each["chain"])
    names = {"inputs": list(example), "outputs": ["0"]}
    return {"delegated": delegated, "slots": stand_ins.find_in(program), **names}
