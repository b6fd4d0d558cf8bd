"""A graph as QNN operations, in fp16 or with 16-bit integer activations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.backends.baked import operand
from edgemake.backends.qnn.encodings import FIXED, Encoding, Ranges, covering, origin, split_scales
from edgemake.formats.quantized_file import QuantizedFile
from edgemake.graph.ops import INPUTS, Graph, Node
from edgemake.graph.spec import Floats, Weights
from edgemake.graph.static import caches

_HEADROOM = 1.5  # text unlike the calibration text may go this far past its ranges
_NAMES = {
    **dict.fromkeys(("add", "bias"), "ElementWiseAdd"),
    **dict.fromkeys(("multiply", "scale", "gain"), "ElementWiseMultiply"),
    **dict.fromkeys(("gelu", "exact_gelu"), "Gelu"),  # the two differ by under 0.0005
    **{op: op.capitalize() for op in ("sigmoid", "tanh", "reshape")},
    "subtract": "ElementWiseSubtract",
}
_SCALE_OFFSET = np.dtype([("scale", np.float32), ("offset", np.int32)])
_NO_DATA = np.array([])

Tensor = Any  # a TensorWrapper


class Translator:
    """`api` is ExecuTorch's binding of QNN. Without `ranges`, the graph computes in fp16.

    The runtime binds tensors by their names: input_N is argument N, and those called output_
    follow in the order in which they were made.
    """

    def __init__(
        self, api: Any, graph: Graph, weights: Weights, ranges: Ranges | None, cache_bits: int
    ) -> None:
        self._api, self._graph, self._weights, self._ranges = api, graph, weights, ranges
        self._cache_bits, self._operations = cache_bits, list[Any]()
        products = (graph.nodes[index] for index in graph.of("matmul"))
        self._centred = {origin(graph, graph.nodes[node.inputs[1]]) for node in products}
        self._caches = {
            node: (at, shape)
            for at, (node, shape, _) in enumerate(caches(graph), len(graph.of(*INPUTS)))
        }

    def translate(self) -> list[Any]:
        """OpWrappers that take the inputs and caches, and give the new cache rows and result."""
        graph = self._graph
        inputs = [self._input(graph.nodes[index], at) for at, index in enumerate(graph.of(*INPUTS))]
        *_, last = graph.walk(self._node, inputs)
        result = self._tensor("output_result", "APP_READ", "FLOAT_32", graph.nodes[-1].shape)
        self._operation("Cast" if self._ranges is None else "Dequantize", [last], result)
        return [operation.GetOpWrapper() for operation in self._operations]

    def _encoding(self, node: Node, bits: int = 16) -> Encoding | None:
        if self._ranges is None:
            return None
        source = origin(self._graph, node)
        if source.op in FIXED:
            return FIXED[source.op]
        low, high = self._ranges[source.name]
        room = _HEADROOM if bits == 16 else 1.0
        # A matrix product needs its second operand centred.
        return covering(low * room, high * room, bits=bits, symmetric=source in self._centred)

    def _tensor(
        self,
        name: str,
        role: str,
        dtype: str,
        shape: tuple[int, ...],
        quantization: tuple[str, dict[str, Any]] = ("UNDEFINED", {}),
        data: NDArray[Any] = _NO_DATA,
    ) -> Tensor:
        api, (kind, settings) = self._api, quantization
        return api.TensorWrapper(
            name,
            getattr(api.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{role}"),
            getattr(api.Qnn_DataType_t, f"QNN_DATATYPE_{dtype}"),
            getattr(api.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{kind}"),
            settings,
            len(shape),
            list(shape),
            [],
            np.ascontiguousarray(data),
            data.size > 0,
        )

    def _real(
        self,
        name: str,
        shape: tuple[int, ...],
        encoding: Encoding | None,
        role: str = "NATIVE",
        data: NDArray[Any] = _NO_DATA,
    ) -> Tensor:
        if encoding is None:
            return self._tensor(name, role, "FLOAT_16", shape, data=data.astype(np.float16))
        settings = {"scale": encoding.scale, "offset": -encoding.zero}
        dtype = f"UFIXED_POINT_{encoding.bits}"
        integers = encoding.quantize(data)
        return self._tensor(name, role, dtype, shape, ("SCALE_OFFSET", settings), integers)

    def _constant(self, name: str, values: Floats, encoding: Encoding | None = None) -> Tensor:
        if self._ranges is not None and encoding is None:
            encoding = covering(float(values.min()), float(values.max()))
        return self._real(name, values.shape, encoding, "STATIC", values)

    def _operation(self, kind: str, inputs: list[Tensor], output: Tensor, **settings: Any) -> None:
        types = self._api.Qnn_DataType_t
        operation = self._api.PyQnnOpWrapper(f"op_{len(self._operations)}", "qti.aisw", kind)
        operation.AddInputTensors(inputs)
        operation.AddOutputTensors([output])
        for name, value in settings.items():
            dtype = {
                "uint32": types.QNN_DATATYPE_UINT_32,
                "int32": types.QNN_DATATYPE_INT_32,
                "bool": types.QNN_DATATYPE_BOOL_8,
                "float32": types.QNN_DATATYPE_FLOAT_32,
            }[value.dtype.name]
            if value.ndim:
                operation.AddTensorParam(name, dtype, value.ndim, list(value.shape), value, True)
            else:
                operation.AddScalarParam(name, dtype, {"data": value})
        self._operations.append(operation)

    def _input(self, node: Node, place: int) -> Tensor:
        name = f"input_{place}_{node.name}"
        if node.op.endswith("mask"):
            return self._tensor(name, "APP_WRITE", "BOOL_8", node.shape)
        given = self._tensor(name, "APP_WRITE", "FLOAT_32", node.shape)
        inside = self._real(node.name, node.shape, self._encoding(node))
        self._operation("Cast" if self._ranges is None else "Quantize", [given], inside)
        return inside

    def _narrowed(self, name: str, node: Node, x: Tensor, role: str = "NATIVE") -> Tensor:
        """Keys or values, in the bits of a cache."""
        encoding = self._encoding(node, self._cache_bits)
        rows = self._real(name, node.shape, encoding, role)
        self._operation("Reshape" if encoding == self._encoding(node) else "Convert", [x], rows)
        return rows

    def _matrix(self, name: str) -> Tensor:
        """A linear layer's weights as those of a 1x1 convolution, the NPU's fastest operation."""
        weights = self._weights
        if self._ranges is None:
            return self._constant(name, weights.read(name).T[None, None])
        assert isinstance(weights, QuantizedFile)
        matrix = weights.quantized(name)
        rows = np.zeros(len(matrix.q), _SCALE_OFFSET)
        if weights.layout[name].bits == 8:
            rows["scale"] = matrix.scale[:, 0]
            quantization = "AXIS_SCALE_OFFSET", {"axis": 3, "scale_offset": rows}
        else:
            rows["scale"], counts = split_scales(matrix.scale)
            storage = self._api.Qnn_BlockwiseExpansionBlockScaleStorageType_t
            settings = {
                "axis": 3,
                "block_scale_offset": rows,
                "num_blocks_per_axis": counts.shape[1],
                "block_scale_bitwidth": 4,
                "block_storage_type": storage.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
                "block_scales": counts.ravel(),
            }
            quantization = "BLOCKWISE_EXPANSION", settings
        data = matrix.q.T[None, None]
        return self._tensor(name, "STATIC", "SFIXED_POINT_8", data.shape, quantization, data)

    def _node(self, node: Node, *arguments: Tensor) -> Tensor:
        inputs, sources = list(arguments), [self._graph.nodes[index] for index in node.inputs]
        encoding = self._encoding(node, self._cache_bits if node in self._caches else 16)
        result = self._real(node.name, node.shape, encoding)
        if node.op in ("scale", "gain", "bias", "norm"):
            inputs.append(self._constant(f"{node.name}_operand", operand(self._weights, node)))
        match node.op:
            case "after_past":
                place, shape = self._caches[node]
                past = self._real(f"input_{place}_{node.name}", shape, encoding, "APP_WRITE")
                rows = self._narrowed(f"output_{node.name}", sources[0], inputs[0], "APP_READ")
                self._operation("Concat", [past, rows], result, axis=np.uint32(node.axis))
            case "matmul":
                if self._cache_bits == 8 and sources[1] not in self._caches:
                    inputs[1] = self._narrowed(f"{node.name}_narrow", sources[1], inputs[1])
                self._operation("MatMul", inputs, result)
            case "mean":
                axes = np.array([3], np.uint32)
                self._operation("ReduceMean", inputs, result, axes=axes, keep_dims=np.True_)
            case "linear":
                inputs.append(self._matrix(node.weights[0].name))
                stride, padding = np.ones(2, np.uint32), np.zeros((2, 2), np.uint32)
                self._operation("Conv2d", inputs, result, stride=stride, pad_amount=padding)
            case "norm":
                zeros = np.zeros(node.shape[3], np.float32)
                inputs.append(self._constant(f"{node.name}_shift", zeros))
                epsilon, axes = np.float32(node.value), np.array([3], np.uint32)
                self._operation("RmsNorm", inputs, result, epsilon=epsilon, axes=axes)
            case "masked_softmax":
                scores = self._encoding(sources[0])
                least = -scores.zero * scores.scale if scores else -3e4
                floor = self._constant(f"{node.name}_floor", np.full(1, least, np.float32), scores)
                masked = self._real(f"{node.name}_masked", node.shape, scores)
                self._operation("ElementWiseSelect", [inputs[1], inputs[0], floor], masked)
                self._operation("Softmax", [masked], result, axis=np.uint32(3))
            case "slice":
                bounds = np.array([(0, size, 1) for size in node.shape], np.int32)
                bounds[node.axis, :2] += node.start
                self._operation("StridedSlice", inputs, result, ranges=bounds)
            case "transpose":
                self._operation("Transpose", inputs, result, perm=np.array(node.order, np.uint32))
            case "concat":
                self._operation("Concat", inputs, result, axis=np.uint32(3))
            case _:
                self._operation(_NAMES[node.op], inputs, result)
        return result
