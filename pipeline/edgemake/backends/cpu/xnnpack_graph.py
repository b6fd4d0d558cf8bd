"""Primitives as the graph inside an XNNPACK delegate's blob. Its constants are named data."""

from collections.abc import Sequence
from typing import Any

from edgemake.backends.cpu.primitives import Matrix, Primitive
from edgemake.formats.pte.program import Blob, Tree
from edgemake.formats.pte.xnn_graph import NO_VALUE
from edgemake.linker.assembly import Axis, Value

_NODES = {
    "abs": "XNNAbs",
    "add": "XNNAdd",
    "cast": "XNNConvert",
    "concat": "XNNConcatenate2",
    "exp": "XNNExp",
    "gelu": "XNNGelu",
    "linear": "XNNFullyConnected",
    "log": "XNNLog",
    "matmul": "XNNBatchMatrixMultiply",
    "mul": "XNNMultiply",
    "reshape": "XNNStaticReshape",
    "rsqrt": "XNNReciprocalSquareRoot",
    "sigmoid": "XNNSigmoid",
    "slice": "XNNStaticSlice",
    "softmax": "XNNSoftmax",
    "square": "XNNSquare",
    "sub": "XNNSubtract",
    "tanh": "XNNTanh",
    "transpose": "XNNStaticTranspose",
}
_TYPES = {"FLOAT": "fp32", "HALF": "fp16"}
_INPUT, _OUTPUT = 1, 2  # a value's flags
_TRANSPOSE_B = 1
_EXAMPLE = 3  # declared for every named axis. Each call gives the real extents.


def _dims(value: Value, axis: int = _EXAMPLE) -> list[int]:
    return [axis if isinstance(extent, Axis) else extent for extent in value.shape]


class _Graph:
    def __init__(self, named: dict[str, Blob]) -> None:
        self.values: list[Tree] = []
        self.nodes: list[Tree] = []
        self.data: list[Tree] = [{}]
        self.ids: dict[Value, int] = {}
        self._named, self._rounded = named, dict[Value, int]()

    def declare(self, kind: str, dims: list[int], quantization: Any = None, **fields: int) -> int:
        tensor = {"datatype": f"xnn_datatype_{kind}", "num_dims": len(dims), "dims": dims}
        tensor |= {"id_out": len(self.values), "external_id": NO_VALUE, **fields}
        value: Tree = {"xvalue_union_type": "XNNTensorValue", "xvalue_union": tensor}
        if quantization:
            how = dict(zip(("quant_params_type", "quant_params"), quantization, strict=True))
            quantized = {"tensor_value": tensor, **how}
            value = {"xvalue_union_type": "XNNQuantizedTensorValue", "xvalue_union": quantized}
        self.values.append(value)
        return len(self.values) - 1

    def id_of(self, value: Value, **fields: int) -> int:
        if value not in self.ids:
            self.ids[value] = self.declare(_TYPES[value.dtype], _dims(value), **fields)
        return self.ids[value]

    def _data(self, value: Value, prefix: str = "") -> int:
        assert value.data
        self._named[key := prefix + value.data.digest] = value.data
        self.data.append({"offset": 2**64 - 1, "size": value.data.size, "named_key": key})
        return len(self.data) - 1

    def _constant(self, value: Value) -> int:
        return self.declare(
            _TYPES[value.dtype], _dims(value), constant_buffer_idx=self._data(value)
        )

    def _node(self, op: str, **fields: Any) -> None:
        self.nodes.append({"xnode_union_type": _NODES[op], "xnode_union": fields})

    def _linear(self, x: Value, matrix: Matrix) -> Tree:
        bias = self._constant(matrix.bias) if matrix.bias else NO_VALUE
        if not (matrix.form and matrix.scale):
            return {
                "input1_id": self.ids[x],
                "filter_id": self._constant(matrix.values),
                "bias_id": bias,
            }
        if x not in self._rounded:
            per_token = ("PerTokenDynamicQuant", {"num_nonbatch_dims": 1})
            self._rounded[x] = self.declare("qdint8", _dims(x), per_token)
            self._node("cast", input_id=self.ids[x], output_id=self._rounded[x])
        data, (rows, groups) = self._data(matrix.values), matrix.scale.bounds
        scales: Tree = {"scale": [], "channel_dim": 0, "num_scales": rows * groups}
        scales["scale_buffer_idx"] = self._data(matrix.scale, "scale_")
        kind, how = f"qcint{matrix.form.bits}", ("PerChannelQuant", scales)
        if group := matrix.form.group_size:
            kind, how = "qbint4", ("PerChannelGroupQuant", scales | {"group_size": group})
        weights = self.declare(kind, _dims(matrix.values), how, constant_buffer_idx=data)
        return {"input1_id": self._rounded[x], "filter_id": weights, "bias_id": bias}

    def add(self, primitive: Primitive) -> None:
        op, result, settings = primitive.op, primitive.result, primitive.settings
        names = ["input_id"] if len(primitive.inputs) == 1 else ["input1_id", "input2_id"]
        fields: Tree = {n: self.ids[x] for n, x in zip(names, primitive.inputs, strict=True)}
        rank = {"num_dims": len(result.shape)}
        match op:  # an extent of 0 is whatever the input has
            case "linear":
                fields = self._linear(primitive.inputs[0], settings["matrix"])
            case "matmul":
                fields["flags"] = _TRANSPOSE_B if settings.get("transposed") else 0
            case "reshape":
                fields |= rank | {"new_shape": _dims(result, 0)}
            case "slice":
                offsets = [
                    settings["start"] * (i == settings["axis"]) for i in range(len(result.shape))
                ]
                fields |= rank | {"offsets": offsets, "sizes": _dims(result, 0)}
            case "transpose":
                fields |= rank | {"perm": settings["order"]}
            case "concat":
                fields["axis"] = settings["axis"]
        self._node(op, **fields, output_id=self.id_of(result))


def xnnpack_graph(
    primitives: Sequence[Primitive],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    named: dict[str, Blob],
) -> Tree:
    """A graph that is called with `inputs` and then `outputs`. Its constants are put in `named`."""
    graph = _Graph(named)
    for at, value in enumerate([*inputs, *outputs]):
        graph.id_of(value, external_id=at, flags=_INPUT if at < len(inputs) else _OUTPUT)
    for primitive in primitives:
        graph.add(primitive)
    return {
        "version": "0",
        "xnodes": graph.nodes,
        "xvalues": graph.values,
        "num_externs": len(inputs) + len(outputs),
        "input_ids": [graph.ids[value] for value in inputs],
        "output_ids": [graph.ids[value] for value in outputs],
        "constant_data": graph.data,
    }
