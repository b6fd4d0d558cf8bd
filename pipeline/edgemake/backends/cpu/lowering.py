"""One way through a part: each operation as primitives and kernel calls. No torch.

Decoding pays for every call and node, so these are written for the fewest. XNNPACK's weights cache
frees any constant that no product packs, so every other constant is an input of its delegate.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemake.backends.cpu.params import Settings
from edgemake.backends.cpu.primitives import Matrix, Primitive
from edgemake.graph.layout import Format
from edgemake.graph.ops import Node
from edgemake.linker import positions
from edgemake.linker.assembly import TYPES, Assembly, Axis, Extent, Value
from edgemake.linker.encodings import literal
from edgemake.linker.stand_ins import Slots

_GELU = 2 * math.sqrt(2 / math.pi)  # gelu(x) = x * sigmoid(_GELU * (x + 0.044715 x^3))


class Shared:
    """What all ways through a part have in common: inputs, weights, and the steps before them."""

    def __init__(self, settings: Settings, forms: dict[str, Format]) -> None:
        self.settings, self.forms, self.dtype = settings, forms, TYPES[settings.dtype]
        self.a, self.slots, self.names = Assembly(), Slots(), list[str]()
        self._made: dict[Any, Any] = {}
        self.count: Value | int = 1  # of the call's tokens

    def once(self, key: Any, make: Any) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def input(self, name: str, dtype: str, *shape: Extent) -> Value:
        if name not in self.names:
            self.names.append(name)
            self.a.input(dtype, *shape)
        return self.a.inputs[self.names.index(name)]

    def integer(self, operator: str, *arguments: Any) -> Value:
        found: Value = self.once(
            (operator, *arguments), lambda: self.a.scalar_of(operator, *arguments)
        )
        return found

    @property
    def start(self) -> Value:
        return self.integer("aten::_local_scalar_dense", self.input("input_pos", "LONG", 1))


class Arithmetic:
    """The operations without state. Values are [*lead, *node.shape], with `lead` (1, tokens)."""

    def __init__(self, shared: Shared, tokens: Axis) -> None:
        self.shared, self.settings, self.tokens = shared, shared.settings, tokens
        self.a = Assembly()  # of steps alone, primitives among them
        self.lead: tuple[Extent, ...] = (1, tokens)

    def emit(self, op: str, *inputs: Value, shape: Sequence[Extent] = (), **settings: Any) -> Value:
        result = Value(settings.pop("dtype", inputs[0].dtype), tuple(shape or inputs[0].shape))
        self.a.steps.append(Primitive(op, inputs, result, settings))
        return result

    def given(self, name: str, dtype: str, *shape: Extent) -> Value:
        """An input of the part, as this way sees it."""
        whole = [Axis(e.name, self.settings.chunk) if e is self.tokens else e for e in shape]
        return Value(dtype, shape, same=self.shared.input(name, dtype, *whole))

    def times(self, axis: Axis, factor: int) -> Axis:
        size = axis.size * factor if isinstance(axis.size, int) else axis.size
        if factor > 1 and isinstance(size, Value) and not self.settings.xnnpack:  # which infers it
            size = self.shared.integer("executorch_prim::mul.Scalar", size, factor)
        return Axis(f"{axis.name} * {factor}", axis.bound * factor, size)

    def number(self, op: str, x: Value, value: float) -> Value:
        return self.emit(op, x, literal(np.array([value], np.float32), x.dtype))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.emit("cast", x, dtype=dtype)

    def weight(self, node: Node, index: int = 0) -> Value:
        weight = node.weights[index]
        return self.shared.slots.floats(weight.name, weight.shape, self.settings.dtype)

    def _product(self, x: Value, matrix: Matrix, width: int) -> Value:
        axes = [extent for extent in x.shape if isinstance(extent, Axis)]
        fixed = math.prod(extent for extent in x.shape[:-1] if isinstance(extent, int))
        rows = self.times(axes[0], fixed) if axes else fixed
        return self.emit("linear", x, shape=(*x.shape[:-1], width), matrix=matrix, rows=rows)

    def _by_literal(self, x: Value, matrix: Any, bias: float | None = None) -> Value:
        values = literal(matrix if self.settings.xnnpack else matrix.T, x.dtype)
        added = None if bias is None else literal(np.array([bias], np.float32), x.dtype)
        return self._product(x, Matrix(values, added), len(matrix))

    def _mean(self, x: Value, plus: float | None = None) -> Value:
        """XNNPACK has no mean over one axis, so it is a product with one output."""
        width = x.bounds[-1]
        return self._by_literal(x, np.full((1, width), 1 / width, np.float32), plus)

    def lookup(self, node: Node, ids: Value) -> Value:
        table, shared = node.weights[0], self.shared
        rows = shared.slots.lookup(
            self.a, table, shared.forms.get(table.name), self.settings.dtype, ids
        )
        return self.a.cast(rows, shared.dtype)

    def linear(self, node: Node, x: Value) -> Value:
        (name, shape), slots = (node.weights[0].name, node.weights[0].shape), self.shared.slots
        form, dtype, scale = (
            self.shared.forms.get(name.partition("+")[0]),
            self.settings.dtype,
            None,
        )
        if form:
            packed = (shape[0], shape[1] * form.bits // 8)
            values = Value("CHAR", shape, slots.blob(f"{name}:q", packed, "bytes"))
            scale = slots.floats(
                f"{name}:scale", (shape[0], form.groups(shape[1])), form.scale_dtype
            )
        elif self.settings.xnnpack:
            values = self.weight(node)
        else:
            values = Value(x.dtype, shape[::-1], slots.blob(name, shape, f"{dtype} transposed"))
        bias = [slots.floats(w.name, w.shape, "fp32" if form else dtype) for w in node.weights[1:]]
        return self._product(x, Matrix(values, next(iter(bias), None), scale, form), shape[0])

    def norm(self, node: Node, x: Value) -> Value:
        wide = self.cast(x, "FLOAT")  # squares overflow fp16
        root = self.emit("rsqrt", self._mean(self.emit("square", wide), node.value))
        normed = self.cast(self.emit("mul", wide, root), x.dtype)
        return self.emit("mul", normed, self.weight(node)) if node.weights else normed

    def layer_norm(self, node: Node, x: Value) -> Value:
        normed = self.norm(node, self.emit("sub", x, self._mean(x)))
        return self.emit("add", normed, self.weight(node, 1)) if node.weights[1:] else normed

    def add_positions(self, node: Node, x: Value) -> Value:
        name = positions.name_of("slots", rows=self.settings.context, batched=True)
        return self.emit("add", x, self.lookup(node, self.given(name, "LONG", *self.lead)))

    def rope(self, node: Node, x: Value) -> Value:
        assert node.rope
        width, half = node.shape[1], node.rope.dim // 2
        names = positions.rope_names(node, x.dtype)
        cos, sin = (self.given(name, x.dtype, *self.lead, 1, width) for name in names)
        swap = np.zeros((width, width), np.float32)  # (a, b) -> (-b, a), in one node
        swap[:half, half : 2 * half], swap[half : 2 * half, :half] = -np.eye(half), np.eye(half)
        kept = self.emit("mul", x, cos)
        return self.emit("add", kept, self.emit("mul", self._by_literal(x, swap), sin))

    def reshape(self, node: Node, x: Value) -> Value:
        return self.emit("reshape", x, shape=(*self.lead, *node.shape))

    def slice(self, node: Node, x: Value) -> Value:
        axis = len(self.lead) + node.axis
        return self.emit("slice", x, shape=(*self.lead, *node.shape), axis=axis, start=node.start)

    def add(self, node: Node, x: Value, y: Value) -> Value:
        return self.emit("add", x, y)

    def multiply(self, node: Node, x: Value, y: Value) -> Value:
        return self.emit("mul", x, y)

    def scale(self, node: Node, x: Value) -> Value:
        return self.number("mul", x, node.value)

    def gain(self, node: Node, x: Value) -> Value:
        return self.emit("mul", x, self.weight(node))

    def bias(self, node: Node, x: Value) -> Value:
        return self.emit("add", x, self.weight(node))

    def sigmoid(self, node: Node, x: Value) -> Value:
        return self.emit("sigmoid", x)

    def tanh(self, node: Node, x: Value) -> Value:
        return self.emit("tanh", x)

    def silu(self, node: Node, x: Value) -> Value:
        return self.emit("mul", x, self.emit("sigmoid", x))

    def gelu(self, node: Node, x: Value) -> Value:
        """Only the newest runtime has a node for this form of it."""
        factor = self.number(
            "add", self.number("mul", self.emit("square", x), _GELU * 0.044715), _GELU
        )
        return self.emit("mul", x, self.emit("sigmoid", self.emit("mul", x, factor)))

    def softplus(self, node: Node, x: Value) -> Value:
        """max(x, 0) - log(sigmoid(|x|)), which cannot overflow."""
        size = self.emit("abs", x)
        positive = self.number("mul", self.emit("add", x, size), 0.5)
        return self.emit("sub", positive, self.emit("log", self.emit("sigmoid", size)))
