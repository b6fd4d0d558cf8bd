"""The quantize stage: torchao takes the convolutions, and edgemake's methods round the matrices."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from edgemake.engine.step import Job
from edgemake.errors import Problem, raise_errors
from edgemake.formats.faults import some
from edgemake.formats.quantized import pack4
from edgemake.graph.layout import Format
from edgemake.quant.rounding import column_costs, round_rows
from edgemake.quant.schemes import SCHEMES
from edgemake.routes.exported import program as programs
from edgemake.routes.exported.equalize import equalize
from edgemake.routes.exported.network import example, explained
from edgemake.routes.exported.params import SAMPLES, Quantize

aten, kernels, torchao = torch.ops.aten, torch.ops.quantized_decomposed, torch.ops.torchao
_LINEAR, _TABLE = aten.linear.default, aten.embedding.default
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv_transpose2d.input)
# Between two int8 layers these stay in int8. Elsewhere, as in masks and gates, they stay float.
_BETWEEN = {
    *("_native_batch_norm_legit_no_training", "getitem", "relu", "hardtanh", "add", "cat"),
    *("max_pool2d", "adaptive_avg_pool2d"),
}
_GROUP = 32


def _weight(node: Node) -> Node:
    return node.args[0 if node.target == _TABLE else 1]


def _layers(model: GraphModule) -> dict[Node, str]:
    """The operations with a matrix, a kernel or a table of their own, and their modules' names."""
    layers = {}
    for node in model.graph.nodes:
        if node.target in (_LINEAR, _TABLE, *_CONVOLUTIONS) and _weight(node).op == "get_attr":
            tensor = _weight(node).target  # one that export computed has no name of the model's
            named = tensor.removeprefix("model.").rpartition(".")[0]
            layers[node] = named if tensor.startswith("model.") else programs.module_of(node)
    return layers


def _widths(layers: dict[Node, str], params: Quantize) -> dict[Node, tuple[int, int | None]]:
    """Bits and group size, of the layers to quantize. A rule covers what lies inside a module."""
    own, table = (SCHEMES[params.scheme].bits, params.group_size), params.embedding
    chosen = {n: (table.bits, table.group_size) if n.target == _TABLE else own for n in layers}
    problems = []
    for index, rule in enumerate(params.rules):
        globs, key = (rule.match, f"{rule.match}.*"), f"quant.rules.{index}.match"
        matched = [n for n in layers if any(fnmatch.fnmatchcase(layers[n], g) for g in globs)]
        chosen |= {n: (rule.bits or chosen[n][0], rule.group_size or chosen[n][1]) for n in matched}
        if not matched:
            names = some([*dict.fromkeys(layers.values())], 16)
            message = f"{key} is {rule.match!r}, which matches no module with weights"
            fix = "write a glob over their names, or remove the rule"
            problems.append(Problem(message, fix, f"Those are {names}.", key))
    raise_errors(problems)
    return {node: (bits, group) for node, (bits, group) in chosen.items() if bits in (4, 8)}


class _Xnnpack(xnnpack.XNNPACKQuantizer):
    """Annotates `layers`, and with static ranges what lies between them."""

    # torchao has folded the batch norms by then, and their patterns take seconds to trace.
    SUPPORTED_PATTERNS = [
        each for each in xnnpack.XNNPACKQuantizer.SUPPORTED_PATTERNS if "_bn" not in each.name
    ]

    def __init__(self, layers: Sequence[Node], static: bool) -> None:
        super().__init__()
        self._layers, self._static = set(layers), static
        self.set_global(xnnpack.get_symmetric_quantization_config(True, is_dynamic=not static))

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        equalize(model, chosen := set(self._layers))
        for node in model.graph.nodes:
            name = getattr(node.target, "__name__", "").partition(".")[0]
            operands = node.args[:2] if name == "add" else node.args[:1]
            if name in _BETWEEN and chosen.issuperset(torch.utils._pytree.tree_leaves(operands)):
                chosen.add(node)
        self.set_filter_function(lambda node: node in chosen or node.op == "get_attr")
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        """Without static ranges, ExecuTorch's own would pass over a convolution before a ReLU."""
        if self._static:
            return super().annotate(model)
        how = self.global_config
        for node in self._layers:
            specs = {node.args[0]: how.input_activation, _weight(node): how.weight}
            # XNNPACK computes wrongly if two convolutions share one quantized input.
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
                specs, allow_implicit_sharing=False, _annotated=True
            )
        return model


def _samples(path: Path, count: int) -> Iterator[list[Tensor]]:
    with np.load(path) as arrays:  # the calls' inputs, one after another
        names = iter(arrays)
        while call := [*itertools.islice(names, count)]:
            yield [torch.from_numpy(arrays[name]) for name in call]


def _observed(model: GraphModule, quantizer: Any, job: Job[Quantize]) -> GraphModule:
    """Without samples the ranges are found in each call, and the one run only shows the weights."""
    model, inputs = prepare_pt2e(model, quantizer), job.params.inputs
    calls: Any = [[example(x, x.shape) for x in inputs]]
    if "samples" in job.files:
        calls = _samples(job.files["samples"][SAMPLES], len(inputs))
    for call in calls:
        model(*call)
    return convert_pt2e(model)


def _qualcomm(params: Quantize, skipped: list[Node]) -> Any:
    programs.load_qnn()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    quantizer = QnnQuantizer(soc_model=QcomChipset[params.chip])
    quantizer.set_default_quant_config(
        QuantDtype[f"use_{params.scheme}"],
        act_observer=MinMaxObserver,  # its own, a moving average, heeds little but the first sample
        is_conv_per_channel=True,
        is_linear_per_channel=True,
    )
    quantizer.add_discard_nodes([node.name for node in skipped])
    return quantizer


def _round(model: GraphModule, weight: Node, form: Format, table: bool, method: str) -> list[str]:
    """Put the integers, scales and zero points into `model`, as its kernel takes them."""
    values = attrgetter(weight.target)(model).detach().contiguous().numpy()
    costs = column_costs([values]) if method == "mse" and form.bits == 4 and not table else None
    rounded = round_rows(values, form, method, costs)
    q, scale = rounded.q, rounded.scale if form.group_size else rounded.scale[:, 0].copy()
    if table and form.bits == 4:  # the kernel has the even column in the high nibble
        q = pack4(q, 8) << 4 | pack4(q, 8) >> 4
    tensors = [q, scale, np.zeros_like(scale, np.int8)][: 2 if table else 3]
    names = [f"quantized{len([*model.buffers(False)])}_{at}" for at in range(len(tensors))]
    for name, tensor in zip(names, tensors, strict=True):
        model.register_buffer(name, torch.from_numpy(tensor))
    return names


def _quantized_call(node: Node, form: Format, names: list[str], params: Quantize) -> Node:
    """The patterns that ExecuTorch's partitioners know as a lookup or a product of integers."""
    tracer, int8 = GraphAppendingTracer(node.graph), torch.int8
    q, scale, *zero = (Proxy(node.graph.get_attr(name), tracer) for name in names)
    limits = (-8, 7) if form.bits == 4 else (-128, 127)
    first, second, *rest = torch.fx.map_arg(node.args, lambda n: Proxy(n, tracer))
    if node.target == _TABLE and form.bits == 8 and params.backend == "xnnpack":
        # For an id outside the table, this lookup returns an error. The quantized kernel aborts.
        return (_TABLE(q, second).float() * _TABLE(scale.unsqueeze(1), second)).node
    if node.target == _TABLE:
        kernel = kernels.embedding_4bit if form.bits == 4 else kernels.embedding_byte
        return kernel.dtype(q, scale, None, *limits, second, dtype=torch.float32).node
    width = _weight(node).meta["val"].shape[1]
    if SCHEMES[params.scheme].activations != "float":
        # torchao's affine operators do the same, but are far slower to trace.
        ranges = kernels.choose_qparams_per_token_asymmetric.default(first, int8)
        how = ranges[0], ranges[1], -128, 127, int8
        first = kernels.quantize_per_token.default(first, *how)
        first = kernels.dequantize_per_token.default(first, *how, torch.float32)
    block = [1, form.group_size or width]
    weight = torchao.dequantize_affine.default(q, block, scale, *zero, int8, *limits)
    return _LINEAR(first, weight, *rest).node


def _round_matrices(model: GraphModule, forms: dict[Node, Format], params: Quantize) -> None:
    stored: dict[Any, list[str]] = {}
    for node, form in forms.items():
        key = _weight(node).target, form, node.target == _TABLE
        stored[key] = stored.get(key) or _round(model, _weight(node), *key[1:], params.method)
        with model.graph.inserting_before(node):
            node.replace_all_uses_with(_quantized_call(node, form, stored[key], params))
        model.graph.erase_node(node)
    model.graph.eliminate_dead_code()
    model.recompile()


def _feeding(model: GraphModule, layers: dict[Node, str]) -> set[Node]:
    """The nodes whose results reach one of the layers."""
    found: set[Node] = set()
    for node in reversed(model.graph.nodes):
        if node in layers or node in found:
            found.update(node.all_input_nodes)
    return found


def _has_dynamic_kernel(node: Node) -> bool:
    """XNNPACK's convolution that finds its input's range in each call: 2D, and not in groups.
    ExecuTorch takes one with a single input channel for depthwise, and would not delegate it."""
    is_plain = node.target == aten.conv2d.default and node.args[6:] in ((), (1,))
    return is_plain and _weight(node).meta["val"].shape[1] > 1


def run(job: Job[Quantize]) -> dict[str, Any]:
    """Holds the whole model in memory."""
    params, scheme = job.params, SCHEMES[job.params.scheme]
    model = programs.load(job.files["program"]).module(check_guards=False)
    layers = _layers(model)
    widths, uses = _widths(layers, params), Counter(_weight(node).target for node in layers)
    sizes = {
        node: _weight(node).meta["val"].numel() / uses[_weight(node).target] for node in layers
    }
    static, rounds_input = scheme.activations.startswith("static"), scheme.activations != "float"
    # A fixed range would clip a last layer's best scores, and not fit all steps of a recurrence.
    inner = {
        node
        for node in _feeding(model, layers)
        if node in layers and uses[_weight(node).target] == 1
    }
    observed, forms, misfits = [], {}, []
    for node, (bits, group) in widths.items():
        table, (rows, width, *_) = node.target == _TABLE, _weight(node).meta["val"].shape
        size = group or _GROUP
        if params.chip:
            observed.append(node)
        elif node.target in _CONVOLUTIONS:
            observed += [node] * (static or (rounds_input and _has_dynamic_kernel(node)))
        elif static and bits == 8 and not table and node in inner:
            observed.append(node)
        elif params.backend == "vulkan" and not table and (bits == 8 or rows % 4 or width % size):
            continue  # its one kernel has 4 bits, and packs four rows together
        elif bits == 8 or width % size:
            forms[node] = Format(8)
            misfits += [layers[node]] * (bits == 4)
        else:
            forms[node] = Format(4, size, "fp16" if table else scheme.group_scale)
    left = [node for node in layers if node not in {*observed, *forms}]
    with torch.no_grad(), explained(f"{params.scheme} cannot quantize the model", "use quant=none"):
        if observed:
            quantizer = _qualcomm(params, left) if params.chip else _Xnnpack(observed, static)
            model = _observed(model, quantizer, job)
        by_name = {node.name: node for node in model.graph.nodes}  # torchao may copy the graph
        forms = {by_name[node.name]: form for node, form in forms.items()}
        _round_matrices(model, forms, params)
        programs.save(programs.trace(model, params.inputs), job.out)
    notes = []
    if misfits:
        names = some([*dict.fromkeys(misfits)])
        notes.append(f"the groups do not divide the rows of {names}, so those have 8 bits")
    unable = [node for node in left if node in widths]
    if (share := sum(sizes[n] for n in unable) / max(sum(sizes.values()), 1)) > 0.05:
        names = some([*dict.fromkeys(layers[n] for n in unable)])
        why = f"{params.scheme} has no kernel for these layers: {names}"
        notes.append(f"{share:.0%} of the weights stay float, since {why}; try 8a8w on xnnpack")
    if not (observed or forms):
        notes.append(f"{params.scheme} quantizes no layer of this model")
    return {**job.results["program"], "notes": notes}
