"""The compile stage: ExecuTorch lowers a block or the tail for Vulkan, with stand-in weights."""

from collections import Counter
from typing import Any

import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, naive
from executorch.exir.passes import MemoryPlanningPass

from edgemake.backends.delegation import delegation
from edgemake.backends.traced.compile import StandIns
from edgemake.backends.traced.modules import Supply
from edgemake.backends.traced.params import PartCompile
from edgemake.backends.traced.parts import Block, Tail
from edgemake.backends.vulkan.graphs import operation_name, read_graph
from edgemake.backends.vulkan.modules import BlockModule, TailModule
from edgemake.engine.task import Job
from edgemake.formats.pte.program import read_program


def _export(part: Block | Tail, supply: Supply, most: int) -> Any:
    count = min(most, 3)
    tokens = {1: torch.export.Dim("tokens", min=1, max=most)} if most > 1 else None
    if isinstance(part, Tail):
        module: Any = TailModule(supply, part)
        inputs, shapes = [torch.zeros(1, count, part.classifier.columns)], [tokens]
    else:
        module = BlockModule(supply, part)
        inputs = [torch.zeros(1, count, part.linears[0].columns), torch.zeros(1, dtype=torch.int64)]
        inputs += [torch.zeros(1, count, 1, part.head_dim) for _ in ("cos", "sin")]
        shapes = [tokens, None, tokens, tokens]
    with torch.no_grad():
        return torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=shapes)


def run(job: Job[PartCompile]) -> dict[str, Any]:
    part, most, stand_ins = job.params.part, job.params.lowering.most_tokens, StandIns()
    assert isinstance(part, Block | Tail)
    edge = exir.to_edge_transform_and_lower(
        _export(part, Supply(stand_ins.make, torch.float32, fused=True), most),
        partitioner=[VulkanPartitioner({"require_dynamic_shapes": most > 1})],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    planning = MemoryPlanningPass(MemoryPlanningAlgorithmSuite([naive]), alloc_graph_input=False)
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=planning, emit_mutable_buffer_names=True
    )
    with (job.out / "part.pte").open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
    program = read_program(job.out / "part.pte")
    graphs = [read_graph(program.delegate_data(entry)) for entry in program.method()["delegates"]]
    inside = Counter(operation_name(call) for graph in graphs for call in graph["chain"])
    delegated = delegation(program.method(), inside)["delegated"]
    return {"delegated": delegated, "slots": stand_ins.find_in(program, "fp32")}
