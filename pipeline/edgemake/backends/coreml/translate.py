"""A graph as a program in MIL, Core ML's intermediate language."""

import math
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types

from edgemake.backends.baked import operand
from edgemake.backends.coreml import SPECIFICATIONS, Settings
from edgemake.errors import refuse
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.ops import INPUTS, Graph, Node
from edgemake.graph.spec import Weights
from edgemake.graph.static import caches

_BINARY = {"add": mb.add, "subtract": mb.sub, "multiply": mb.mul, "matmul": mb.matmul}
_GELUS = {"gelu": "TANH_APPROXIMATION", "exact_gelu": "EXACT"}

Var = Any


class Translator:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._weights, self._settings = weights, settings
        self._float = np.float16 if settings.dtype == "fp16" else np.float32

    def translate(self, graph: Graph) -> Any:
        """Inputs and the result are fp32, and caches fp16, the only type that state can have."""
        mb.name_count.clear()  # or names would depend on what this process built before
        pasts, stateful, dtype = caches(graph), self._settings.stateful, self._settings.dtype
        inputs = [node for node in graph.nodes if node.op in INPUTS]
        places = {node.name: mb.TensorSpec(node.shape, types.fp32) for node in inputs}
        if pasts and stateful:
            slots = (1, 1, pasts[0][0].start, inputs[0].shape[2])
            places["slots"] = mb.TensorSpec(slots, types.fp32)
        cache = mb.StateTensorSpec if stateful else mb.TensorSpec
        places |= {f"{node.name}_cache": cache(shape, types.fp16) for node, shape, _ in pasts}
        target = ct.target(SPECIFICATIONS[self._settings.minimum_os])
        with Function(places, opset_version=target) as function:
            outputs, writes = [], self._writes(function.inputs.get("slots"))

            def compute(node: Node, x: Var, *others: Var) -> Var:
                if node.op != "after_past":
                    return self._node(node, x, *others)
                past = function.inputs[f"{node.name}_cache"]
                if stateful:
                    past = self._update(past, _cast(x, "fp16"), node.axis, writes)
                else:
                    outputs.append(mb.cast(x=x, dtype="fp16", name=f"{node.name}_new"))
                return mb.concat(values=[_cast(past, dtype), x], axis=node.axis, name=node.name)

            *_, last = graph.walk(compute, [_cast(function.inputs[n.name], dtype) for n in inputs])
            function.set_outputs([*outputs, mb.cast(x=last, dtype="fp32", name="result")])
        program = Program()
        program.add_function("main", function)
        return program

    @staticmethod
    def _writes(slots: Var | None) -> dict[int, tuple[Var, Var]]:
        """By a cache's growing axis: the row that each slot gets, and the slots that stay."""
        if slots is None:
            return {}
        down = _cast(slots, "fp16")
        across = mb.transpose(x=down, perm=[0, 1, 3, 2])
        return {
            axis: (
                chosen,
                mb.sub(x=np.float16(1), y=mb.reduce_sum(x=chosen, axes=[rows], keep_dims=True)),
            )
            for axis, rows, chosen in ((2, 3, down), (3, 2, across))
        }

    @staticmethod
    def _update(state: Var, new: Var, axis: int, writes: dict[int, tuple[Var, Var]]) -> Var:
        """Writes by arithmetic, so that no operation has an index that changes between calls."""
        chosen, kept = writes[axis]
        placed = mb.matmul(x=chosen, y=new) if axis == 2 else mb.matmul(x=new, y=chosen)
        value = mb.add(x=mb.mul(x=mb.read_state(input=state), y=kept), y=placed)
        return mb.coreml_update_state(state=state, value=value)

    def _floats(self, node: Node) -> Any:
        values = operand(self._weights, node)
        if (largest := float(np.abs(values).max())) > float(np.finfo(self._float).max):
            name = node.weights[0].name if node.weights else node.name
            message = f"{name} holds {largest:.3g}, which is too large for fp16"
            raise refuse(message, "use export.dtype=fp32", key="export.dtype")
        return values.astype(self._float)

    def _matrix(self, node: Node) -> Var:
        weights, name = self._weights, node.weights[0].name
        if not isinstance(weights, QuantizedFile) or name not in weights.layout:
            return self._floats(node)
        matrix = weights.quantized(name)
        scale = matrix.scale.astype(self._float)
        if weights.layout[name].bits == 4:
            data = matrix.q.astype(types.nptype_from_builtin(types.int4))
            return mb.constexpr_blockwise_shift_scale(data=data, scale=scale)
        return mb.constexpr_affine_dequantize(
            quantized_data=matrix.q, zero_point=np.int8(0), scale=scale[:, 0], axis=0
        )

    def _norm(self, x: Var, node: Node) -> Var:
        """Each row is first divided by its largest value, as squares overflow fp16 from 256."""
        floor = self._float(math.sqrt(node.value))
        top = mb.maximum(x=mb.reduce_max(x=mb.abs(x=x), axes=[3], keep_dims=True), y=floor)
        x, rest = mb.real_div(x=x, y=top), mb.real_div(x=floor, y=top)
        mean = mb.reduce_mean(x=mb.mul(x=x, y=x), axes=[3], keep_dims=True)
        root = mb.sqrt(x=mb.add(x=mean, y=mb.mul(x=rest, y=rest)))
        return mb.mul(x=mb.real_div(x=x, y=root), y=self._floats(node), name=node.name)

    def _node(self, node: Node, *arguments: Var) -> Var:
        x, y, name = arguments[0], arguments[-1], node.name
        match node.op:
            case "linear":  # which takes ranks up to 3
                rows = mb.reshape(x=x, shape=x.shape[1:])
                product = mb.linear(x=rows, weight=self._matrix(node), name=name)
                return mb.reshape(x=product, shape=node.shape)
            case "scale" | "gain" | "bias":
                return (mb.add if node.op == "bias" else mb.mul)(
                    x=x, y=self._floats(node), name=name
                )
            case "norm":
                return self._norm(x, node)
            case "mean":
                return mb.reduce_mean(x=x, axes=[3], keep_dims=True, name=name)
            case "sigmoid" | "tanh":
                return getattr(mb, node.op)(x=x, name=name)
            case "gelu" | "exact_gelu":
                return mb.gelu(x=x, mode=_GELUS[node.op], name=name)
            case "masked_softmax":
                return mb.softmax(x=mb.add(x=x, y=y), axis=3, name=name)
            case "reshape":
                return mb.reshape(x=x, shape=node.shape, name=name)
            case "transpose":
                return mb.transpose(x=x, perm=node.order, name=name)
            case "slice":
                begin = [node.start * (axis == node.axis) for axis in range(4)]
                return mb.slice_by_size(x=x, begin=begin, size=node.shape, name=name)
            case "concat":
                return mb.concat(values=[x, y], axis=3, name=name)
            case _:
                return _BINARY[node.op](x=x, y=y, name=name)


def _cast(x: Var, dtype: str) -> Var:
    return x if types.builtin_to_string(x.dtype) == dtype else mb.cast(x=x, dtype=dtype)
