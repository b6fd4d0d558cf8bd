"""A graph as a program in MIL, Core ML's intermediate language."""

import math
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types

from edgemake.backends.baked.graph import Graph, Node
from edgemake.backends.coreml.settings import SPECIFICATIONS, Settings
from edgemake.errors import InputError, Problem
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.spec import Weights

_BINARY = {"add": mb.add, "multiply": mb.mul, "matmul": mb.matmul}

Var = Any


class Translator:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._weights, self._settings = weights, settings
        self._float = np.float16 if settings.dtype == "fp16" else np.float32

    def translate(self, graph: Graph) -> Any:
        """Inputs and the result are fp32, and caches fp16, the only type that state can have."""
        mb.name_count.clear()  # or names would depend on what this process built before
        pasts, stateful = graph.of("past"), self._settings.stateful
        places = {node.name: mb.TensorSpec(node.shape, types.fp32) for node in graph.of("input")}
        if pasts and stateful:
            slots = (1, 1, pasts[0].shape[pasts[0].axis], graph.nodes[-1].shape[2])
            places["slots"] = mb.TensorSpec(slots, types.fp32)
        cache = mb.StateTensorSpec if stateful else mb.TensorSpec
        places |= {past.name: cache(past.shape, types.fp16) for past in pasts}
        target = ct.target(SPECIFICATIONS[self._settings.minimum_os])
        with Function(places, opset_version=target) as function:
            values: dict[Node, Var] = {}
            outputs, writes = [], self._writes(function.inputs.get("slots"))
            for node in graph.nodes:
                arguments = [values[argument] for argument in node.arguments]
                if node.op not in ("input", "past"):
                    values[node] = self._node(node, arguments)
                    continue
                given = function.inputs[node.name]
                if node.op == "past" and stateful:
                    given = self._update(given, _cast(arguments[0], "fp16"), node.axis, writes)
                elif node.op == "past":
                    outputs.append(mb.cast(x=arguments[0], dtype="fp16", name=f"{node.name}_new"))
                values[node] = _cast(given, self._settings.dtype)
            result = mb.cast(x=values[graph.nodes[-1]], dtype="fp32", name="result")
            function.set_outputs([*outputs, result])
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

    def _floats(self, name: str) -> Any:
        values = self._weights.read(name)
        if (largest := float(np.abs(values).max())) > float(np.finfo(self._float).max):
            message = f"{name} holds {largest:.3g}, which is too large for fp16"
            raise InputError(Problem(message, "use export.dtype=fp32", key="export.dtype"))
        return values.astype(self._float)

    def _matrix(self, name: str) -> Var:
        weights = self._weights
        if not isinstance(weights, QuantizedFile) or name not in weights.layout:
            return self._floats(name)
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
        return mb.mul(x=mb.real_div(x=x, y=root), y=self._floats(node.weight), name=node.name)

    def _node(self, node: Node, arguments: list[Var]) -> Var:
        x, y, name = arguments[0], arguments[-1], node.name
        match node.op:
            case "linear":  # which takes ranks up to 3
                rows = mb.reshape(x=x, shape=x.shape[1:])
                product = mb.linear(x=rows, weight=self._matrix(node.weight), name=name)
                return mb.reshape(x=product, shape=node.shape)
            case "bias":
                return mb.add(x=x, y=self._floats(node.weight), name=name)
            case "norm":
                return self._norm(x, node)
            case "scale":
                return mb.mul(x=x, y=self._float(node.value), name=name)
            case "sigmoid":
                return mb.sigmoid(x=x, name=name)
            case "softmax":
                return mb.softmax(x=mb.add(x=x, y=y), axis=3, name=name)
            case "reshape":
                return mb.reshape(x=x, shape=node.shape, name=name)
            case "transpose":
                return mb.transpose(x=x, perm=node.order, name=name)
            case "slice":
                return mb.slice_by_size(
                    x=x, begin=(0, 0, 0, node.start), size=node.shape, name=name
                )
            case "concat":
                return mb.concat(values=arguments, axis=node.axis, name=name)
            case _:
                return _BINARY[node.op](x=x, y=y, name=name)


def _cast(x: Var, dtype: str) -> Var:
    return x if types.builtin_to_string(x.dtype) == dtype else mb.cast(x=x, dtype=dtype)
