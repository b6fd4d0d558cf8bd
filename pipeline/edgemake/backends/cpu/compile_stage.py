"""The compile stage: one part's graph as ExecuTorch instructions, with stand-ins for its weights.

XNNPACK's nodes are as coarse as the graph's, so they are written directly. That takes a fraction
of a second and no torch, and every axis keeps its name. `export.link=false` has ExecuTorch's own
compiler lower the same graph, and the tests hold the two to the same bits.
"""

from typing import Any

from edgemake.backends.cpu.attention import Cache, handed_on
from edgemake.backends.cpu.delegates import delegated
from edgemake.backends.cpu.operations import LOWERINGS
from edgemake.backends.cpu.params import PartCompile
from edgemake.backends.cpu.primitives import Primitive, as_kernels
from edgemake.backends.cpu.writer import Shared, Writer
from edgemake.engine.step import Job
from edgemake.graph import rewrites
from edgemake.graph.decompositions import decomposed
from edgemake.graph.ops import INPUTS, Graph
from edgemake.linker.assembly import Assembly, Axis, Skip, Value, either
from edgemake.linker.stage import ASSEMBLED

# After a block's last of these, each token's values depend on that token's alone.
_ACROSS_TOKENS = ("attention", "conv", "delta_rule", "rope", "add_positions", "position_bias")


def _last_token(way: Writer, x: Value) -> Value:
    return way.a.tensor_of("aten::slice_copy.Tensor_out", (x, 1, -1, None, 1), x.dtype, *x.shape)


def _walk(graph: Graph, way: Writer, inputs: list[Any]) -> list[Any]:
    """Lowers every node. The last block finishes only the last token, whose logits are wanted."""
    values: dict[int, Any] = dict(zip(graph.of(*INPUTS), inputs, strict=True))
    shortens = way.settings.last_block and way.tokens.bound > 1
    cut = max(graph.of("cache", *_ACROSS_TOKENS, *INPUTS)) if shortens else None
    for index, node in enumerate(graph.nodes):
        if index not in values:
            values[index] = LOWERINGS[node.op](way, node, *(values[i] for i in node.inputs))
        if index == cut:
            read_later = (at for at in values if max(graph.users[at], default=0) > index)
            values |= {at: _last_token(way, values[at]) for at in read_later}
    return [values[index] for index in graph.outputs]


def _lower(graph: Graph, shared: Shared, tokens: Axis) -> tuple[list[Any], dict[str, Value]]:
    """One way through the part: its steps, and its outputs by name."""
    settings, inputs = shared.settings, list[Any]()
    way = Writer(shared, tokens)
    for at, node in enumerate(graph.nodes[index] for index in graph.of(*INPUTS)):
        if node.op != "input":
            inputs.append(LOWERINGS[node.op](way, node, str(at)))
        else:
            dtype, lead = shared.dtype if node.shape else "LONG", (1, *(node.sizes or [tokens]))
            inputs.append(way.given(str(at), dtype, *lead, *node.shape))
            way.lead = way.lead if at else lead
    if settings.last_only:
        x, way.lead = inputs[0], (1,)
        inputs = [way.a.tensor_of("aten::select_copy.int_out", (x, 1, -1), x.dtype, 1, x.shape[2])]
    outputs: dict[str, Value] = {}
    for at, value in enumerate(_walk(graph, way, inputs)):
        if isinstance(value, Cache):
            outputs |= {f"{at}:{i}": tensor for i, tensor in enumerate(handed_on(way, value))}
        else:
            outputs[str(at)] = value
    if settings.xnnpack:
        cut, results = settings.decode_path, list(outputs.values())
        views = cut and tokens.bound == 1
        return delegated(way.a.steps, results, shared.a.named, cut=cut, views=views), outputs
    plain = Assembly()
    for step in way.a.steps:
        as_kernels(plain, step) if isinstance(step, Primitive) else plain.steps.append(step)
    return plain.steps, outputs


def compile_part(job: Job[PartCompile]) -> dict[str, Any]:
    graph, settings, forms = job.params.graph, job.params.settings, dict(job.params.forms)
    graph = rewrites.fold_attention_scale(decomposed(graph, LOWERINGS))
    if settings.xnnpack:
        graph = rewrites.join_ropes(rewrites.join_linears(graph, forms.get))
    graph, forms = rewrites.split_outliers(graph, forms)
    shared, first, one = Shared(settings, forms), graph.nodes[0], Axis("tokens", 1, 1)
    if not first.sizes:
        dtype = shared.dtype if first.shape else "LONG"
        x = shared.input("0", dtype, 1, Axis("tokens", settings.chunk), *first.shape)
        shared.count = shared.integer("aten::sym_size.int", x, 1)
    many = Axis("tokens", settings.chunk, shared.count) if settings.chunk > 1 else one
    steps, outputs = _lower(graph, shared, many)
    if graph.of("keep"):
        steps = [Skip(len(steps), shared.is_first()), *steps]
    if settings.decode_path and many is not one:
        # A jump on the token count leads to a second sequence, of fixed shapes.
        single, same = _lower(graph, shared, one)
        for name, value in same.items():
            value.same = outputs[name]
        several = shared.a.scalar_of("executorch_prim::gt.Scalar", shared.count, 1, dtype="Bool")
        steps = either(several, steps, single)
    shared.a.steps += steps
    shared.a.program(list(outputs.values())).save(job.out / ASSEMBLED)
    return {"slots": shared.slots, "inputs": shared.names, "outputs": list(outputs)}
