"""Writes a method instruction by instruction, as a part for the linker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.pte.program import Blob, Program, Tree, tensor_bytes

_TYPES = {"float32": "FLOAT", "int64": "LONG"}


@dataclass(frozen=True)
class Value:
    index: int
    dtype: str = ""
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class _Assembled(Program):
    """A program whose data is still wherever it came from."""

    tensors: dict[int, Blob]
    delegates: list[Blob]

    @property
    def tensor_data(self) -> dict[int, Blob]:
        return self.tensors

    def delegate_data(self, delegate: Tree) -> Blob:
        return self.delegates[int(delegate["processed"]["index"])]


class Assembly:
    """Types are the schema's: FLOAT, HALF, LONG and so on."""

    def __init__(self) -> None:
        self._plan: Tree = {"name": "forward", "inputs": []}
        self._plan |= {"values": [], "operators": [], "delegates": []}
        self._instructions: list[Tree] = []
        self._tensors: dict[int, Blob] = {}
        self._delegates: list[Blob] = []

    def _value(self, kind: str, content: Tree) -> Value:
        self._plan["values"].append({"val_type": kind, "val": content})
        shape = tuple(content.get("sizes", ()))
        return Value(len(self._plan["values"]) - 1, content.get("scalar_type", ""), shape)

    def _tensor(self, dtype: str, shape: Sequence[int], dynamic: bool, planned: bool) -> Value:
        tensor = {
            "scalar_type": dtype,
            "sizes": list(shape),
            "dim_order": list(range(len(shape))),
            "data_buffer_idx": 0,
            "shape_dynamism": "DYNAMIC_BOUND" if dynamic else "STATIC",
        }
        if planned:  # at an address of its own, which the linker replaces
            tensor["allocation_info"] = {"memory_offset_low": len(self._plan["values"])}
        return self._value("Tensor", tensor)

    def _content(self, value: Value) -> Tree:
        content: Tree = self._plan["values"][value.index]["val"]
        return content

    def input(self, dtype: str, *shape: int, dynamic: bool = False) -> Value:
        value = self._tensor(dtype, shape, dynamic, planned=False)
        self._plan["inputs"].append(value.index)
        return value

    def scratch(self, dtype: str, *shape: int, dynamic: bool = False) -> Value:
        return self._tensor(dtype, shape, dynamic, planned=True)

    def state(self, dtype: str, *shape: int) -> Value:
        """Kept between calls. It starts as zeros, since a NaN would get through a mask."""
        value = self.scratch(dtype, *shape)
        size, block = tensor_bytes(self._content(value)), 1 << 20
        self._content(value)["data_buffer_idx"] = 1
        self._tensors[value.index] = Blob(
            size, lambda: (bytes(min(block, size - at)) for at in range(0, size, block))
        )
        return value

    def stored(self, dtype: str, shape: Sequence[int], data: Blob) -> Value:
        value = self._tensor(dtype, shape, dynamic=False, planned=False)
        self._tensors[value.index] = data
        return value

    def constant(self, array: NDArray[Any]) -> Value:
        return self.stored(_TYPES[array.dtype.name], array.shape, Blob.of(array.tobytes()))

    def _argument(self, given: Any) -> int:
        if isinstance(given, Value):
            return given.index
        if isinstance(given, np.ndarray):
            return self.constant(given).index
        if isinstance(given, bool):
            return self._value("Bool", {"bool_val": given}).index
        if isinstance(given, int):
            return self._value("Int", {"int_val": given}).index
        if given is None:
            return self._value("Null", {}).index
        # A tuple is a list of integers, and a list one of tensors.
        items = [self._argument(item) for item in given]
        tensors = "OptionalTensorList" if None in given else "TensorList"
        return self._value(
            "IntList" if isinstance(given, tuple) else tensors, {"items": items}
        ).index

    def kernel(self, operator: str, *arguments: Any) -> None:
        """The last argument receives what the operator returns."""
        name, _, overload = operator.partition(".")
        self._plan["operators"].append({"name": name, "overload": overload})
        call = {
            "op_index": len(self._plan["operators"]) - 1,
            "args": [self._argument(argument) for argument in arguments],
        }
        self._instructions.append({"instr_args_type": "KernelCall", "instr_args": call})

    def tensor_of(self, operator: str, arguments: Sequence[Any], dtype: str, *shape: int) -> Value:
        """The result of an operator's out variant."""
        result = self.scratch(dtype, *shape)
        self.kernel(operator, *arguments, result, result)
        return result

    def integer_of(self, operator: str, *arguments: Any) -> Value:
        result = self._value("Int", {"int_val": 0})
        self.kernel(operator, *arguments, result)
        return result

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.tensor_of("aten::view_copy.out", (x, shape), x.dtype, *shape)

    def delegate(
        self, backend: str, blob: Blob, settings: Mapping[str, bytes], arguments: Sequence[Value]
    ) -> None:
        """`arguments` are the delegate's inputs, then its outputs."""
        index = len(self._delegates)
        self._delegates.append(blob)
        specs = [{"key": key, "value": list(value)} for key, value in settings.items()]
        entry = {"id": backend, "processed": {"index": index}, "compile_specs": specs}
        self._plan["delegates"].append(entry)
        call = {"delegate_index": index, "args": [value.index for value in arguments]}
        self._instructions.append({"instr_args_type": "DelegateCall", "instr_args": call})

    def program(self, outputs: Sequence[Value]) -> Program:
        plan = self._plan | {
            "outputs": [value.index for value in outputs],
            "chains": [{"instructions": self._instructions}],
        }
        return _Assembled(Path(), {"execution_plan": [plan]}, 0, self._tensors, self._delegates)
