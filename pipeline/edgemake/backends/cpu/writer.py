"""Writes one way through a part, as primitives and kernel calls. No torch.

XNNPACK's weights cache frees any constant that no product packs, so every other constant is an
input of its delegate.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemake.backends.cpu.params import Settings
from edgemake.backends.cpu.primitives import Matrix, Primitive
from edgemake.graph.layout import Format
from edgemake.graph.ops import Node, Weight
from edgemake.linker.assembly import TYPES, Assembly, Axis, Extent, Skip, Value
from edgemake.linker.weights import Slots, literal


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

    def is_first(self) -> Value:
        return self.a.scalar_of("executorch_prim::eq.Scalar", self.start, 0, dtype="Bool")


class Writer:
    """The steps of one way. Values are [*lead, *node.shape], with `lead` (1, tokens)."""

    def __init__(self, shared: Shared, tokens: Axis) -> None:
        self._states = 0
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

    def lookup(self, table: Weight, ids: Value) -> Value:
        form, dtype = self.shared.forms.get(table.name), self.settings.table or self.settings.dtype
        return self.a.cast(
            self.shared.slots.lookup(self.a, table, form, dtype, ids), self.shared.dtype
        )

    def product(self, x: Value, matrix: Matrix, width: int) -> Value:
        axes = [extent for extent in x.shape if isinstance(extent, Axis)]
        fixed = math.prod(extent for extent in x.shape[:-1] if isinstance(extent, int))
        rows = self.times(axes[0], fixed) if axes else fixed
        return self.emit("linear", x, shape=(*x.shape[:-1], width), matrix=matrix, rows=rows)

    def by_literal(self, x: Value, matrix: Any, bias: float | None = None) -> Value:
        values = literal(matrix if self.settings.xnnpack else matrix.T, x.dtype)
        added = None if bias is None else literal(np.array([bias], np.float32), x.dtype)
        return self.product(x, Matrix(values, added), len(matrix))

    def state(self, dtype: str, *shape: int, clear: bool = False) -> Value:
        """The part's next state. With `clear`, position 0 fills it with zeros."""
        shared, self._states = self.shared, self._states + 1

        def make() -> Value:
            state = Value(dtype, shape, state=True)
            if clear:
                shared.a.steps.append(Skip(1, unless=shared.is_first()))
                shared.a.kernel("aten::full.out", shape, 0, state, state)
            return state

        state: Value = shared.once(("state", self._states), make)
        return state

    def view(self, base: Value, *shape: Extent, offset: int = 0) -> Value:
        """`empty` sets a tensor's shape and writes nothing."""
        view = Value(base.dtype, shape, base=base, offset=offset)
        if any(isinstance(extent, Axis) and extent.bound > 1 for extent in shape):
            self.a.kernel("aten::empty.out", view.extents, None, view, view)
        return view
