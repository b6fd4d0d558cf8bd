"""Writes a method step by step, as a part for the linker."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.formats.pte.program import Blob, Program, Tree, tensor_bytes

TYPES = {"fp32": "FLOAT", "fp16": "HALF", "bf16": "BFLOAT16"}
_OF_ARRAYS = {"float32": "FLOAT", "int64": "LONG"}
_SCALARS: dict[str, Tree] = {"Int": {"int_val": 0}, "Bool": {"bool_val": False}}


@dataclass(frozen=True, eq=False)
class Axis:
    """An extent that differs between calls, such as the tokens'. `size` holds it during one."""

    name: str
    bound: int
    size: "Value | int" = 0


Extent = int | Axis


@dataclass(eq=False)
class Value:
    """A tensor of one of the schema's types, such as FLOAT or LONG, or else an Int or a Bool."""

    dtype: str
    shape: tuple[Extent, ...] = ()
    data: Blob | None = None  # a constant's bytes, or a state's first ones
    state: bool = False  # kept between calls
    base: "Value | None" = None  # it lies in that tensor's memory, `offset` elements in
    offset: int = 0
    same: "Value | None" = None  # it is that value, as one branch sees it

    @property
    def bounds(self) -> list[int]:
        return [extent.bound if isinstance(extent, Axis) else extent for extent in self.shape]

    @property
    def extents(self) -> "tuple[Value | int, ...]":
        """The shape as a kernel's argument."""
        return tuple(extent.size if isinstance(extent, Axis) else extent for extent in self.shape)


@dataclass(frozen=True)
class Kernel:
    """A tuple is a list of integers, a list one of tensors. The last argument gets the result."""

    operator: str
    arguments: Sequence[Any]


@dataclass(frozen=True)
class Delegate:
    backend: str
    blob: Blob
    settings: Mapping[str, bytes]
    arguments: Sequence[Value]  # its inputs, then its outputs


@dataclass(frozen=True)
class Skip:
    """Passes over the next `count` steps, unless the Bool `unless` is true."""

    count: int
    unless: Value


def either(condition: Value, then: Sequence[Any], otherwise: Sequence[Any]) -> list[Any]:
    return [Skip(len(then) + 1, condition), *then, Skip(len(otherwise), Value("Bool")), *otherwise]


@dataclass(frozen=True, eq=False)
class Assembled(Program):
    """A program whose data is still wherever it came from."""

    tensors: dict[int, Blob]
    delegates: list[Blob]
    named: dict[str, Blob]

    @property
    def tensor_data(self) -> dict[int, Blob]:
        return self.tensors

    @property
    def named_data(self) -> dict[str, Blob]:
        return self.named

    def delegate_data(self, delegate: Tree) -> Blob:
        return self.delegates[int(delegate["processed"]["index"])]

    def save(self, path: Path) -> None:
        def plain(blob: Blob) -> Any:
            return [blob.digest, blob.size] if blob.is_stand_in else blob.read().hex()

        fields = [self.tree, list(self.tensors.items()), self.delegates, self.named]
        path.write_text(json.dumps(fields, default=plain))

    @staticmethod
    def load(path: Path) -> "Assembled":
        def blob(saved: Any) -> Blob:
            return (
                Blob.of(bytes.fromhex(saved)) if isinstance(saved, str) else Blob.stand_in(*saved)
            )

        tree, tensors, delegates, named = json.loads(path.read_text())
        tensors, named = ({key: blob(b) for key, b in dict(x).items()} for x in (tensors, named))
        return Assembled(path, tree, 0, tensors, [*map(blob, delegates)], named)


@dataclass
class Assembly:
    inputs: list[Value] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)  # each a Kernel, a Delegate or a Skip at the end
    named: dict[str, Blob] = field(default_factory=dict)  # the delegates' data

    def input(self, dtype: str, *shape: Extent) -> Value:
        self.inputs.append(Value(dtype, shape))
        return self.inputs[-1]

    def kernel(self, operator: str, *arguments: Any) -> None:
        self.steps.append(Kernel(operator, arguments))

    def tensor_of(
        self, operator: str, arguments: Sequence[Any], dtype: str, *shape: Extent
    ) -> Value:
        """The result of an operator's out variant."""
        result = Value(dtype, shape)
        self.kernel(operator, *arguments, result, result)
        return result

    def scalar_of(self, operator: str, *arguments: Any, dtype: str = "Int") -> Value:
        self.kernel(operator, *arguments, result := Value(dtype))
        return result

    def reshape(self, x: Value, *shape: Extent) -> Value:
        sizes = Value(x.dtype, shape).extents
        return self.tensor_of("aten::view_copy.out", (x, sizes), x.dtype, *shape)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        return self.tensor_of("aten::_to_copy.out", (x, False, None), dtype, *x.shape)

    def program(self, outputs: Sequence[Value]) -> Assembled:
        writer = _Writer(self.inputs)
        instructions = [writer.instruction(at, step) for at, step in enumerate(self.steps)]
        plan = {
            "name": "forward",
            "inputs": list(range(len(self.inputs))),
            "outputs": [writer.index(value) for value in outputs],
            "values": writer.values,
            "operators": writer.operators,
            "delegates": writer.entries,
            "chains": [{"instructions": instructions}],
        }
        tree = {"execution_plan": [plan]}
        return Assembled(Path(), tree, 0, writer.tensors, writer.blobs, self.named)


def constant(array: NDArray[Any]) -> Value:
    return Value(_OF_ARRAYS[array.dtype.name], array.shape, Blob.of(array.tobytes()))


def zeroed_state(dtype: str, *shape: int) -> Value:
    """For a state that is read whole: a NaN in its memory would get through a mask."""
    size, block = tensor_bytes({"scalar_type": dtype, "sizes": shape}), 1 << 20
    zeros = Blob(size, lambda: (bytes(min(block, size - at)) for at in range(0, size, block)))
    return Value(dtype, shape, zeros, state=True)


class _Writer:
    """Gives each value its place in the method's tables, when it is first used."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.values: list[Tree] = []
        self.operators: list[Tree] = []
        self.entries: list[Tree] = []
        self.blobs: list[Blob] = []
        self.tensors: dict[int, Blob] = {}
        self._indices: dict[Value, int] = {}
        self._inputs = inputs
        for value in inputs:
            self.index(value)

    def _add(self, kind: str, content: Tree) -> int:
        self.values.append({"val_type": kind, "val": content})
        return len(self.values) - 1

    def index(self, value: Value) -> int:
        value = value.same or value
        if value not in self._indices:
            scalar = _SCALARS.get(value.dtype)
            index = self._add(value.dtype, scalar) if scalar else self._tensor(value)
            self._indices[value] = index
        return self._indices[value]

    def _tensor(self, value: Value) -> int:
        dynamic = any(isinstance(extent, Axis) and extent.bound > 1 for extent in value.shape)
        tensor: Tree = {
            "scalar_type": value.dtype,
            "sizes": value.bounds,
            "dim_order": list(range(len(value.shape))),
            "data_buffer_idx": 0,
            "shape_dynamism": "DYNAMIC_BOUND" if dynamic else "STATIC",
        }
        if value.base:
            base = self.values[self.index(value.base)]["val"]
            tensor["allocation_info"] = dict(base["allocation_info"])
            tensor["storage_offset"] = base.get("storage_offset", 0) + value.offset
        elif value.state or not (value.data or value in self._inputs):
            # An address of its own, which the linker replaces.
            tensor["allocation_info"] = {"memory_offset_low": len(self.values)}
        if value.state:
            tensor["extra_tensor_info"] = {"fully_qualified_name": "state"}
        if value.data:
            self.tensors[len(self.values)] = value.data
        return self._add("Tensor", tensor)

    def _argument(self, given: Any) -> int:
        if isinstance(given, Value | np.ndarray):
            return self.index(given if isinstance(given, Value) else constant(given))
        if isinstance(given, bool):
            return self._add("Bool", {"bool_val": given})
        if isinstance(given, int):
            return self._add("Int", {"int_val": given})
        if isinstance(given, float):
            return self._add(
                "Double", {"double_val": struct.unpack("<Q", struct.pack("<d", given))[0]}
            )
        if isinstance(given, str):
            return self._add("String", {"string_val": given})
        if given is None:
            return self._add("Null", {})
        items = [self._argument(item) for item in given]
        tensors = "OptionalTensorList" if None in given else "TensorList"
        return self._add("IntList" if isinstance(given, tuple) else tensors, {"items": items})

    def instruction(self, at: int, step: Kernel | Delegate | Skip) -> Tree:
        if isinstance(step, Skip):
            end = at + 1 + step.count
            jump = {"cond_value_index": self.index(step.unless), "destination_instruction": end}
            return {"instr_args_type": "JumpFalseCall", "instr_args": jump}
        call: Tree = {"args": [self._argument(argument) for argument in step.arguments]}
        if isinstance(step, Kernel):
            name, _, overload = step.operator.partition(".")
            self.operators.append({"name": name, "overload": overload})
            call["op_index"] = len(self.operators) - 1
            return {"instr_args_type": "KernelCall", "instr_args": call}
        call["delegate_index"] = index = len(self.blobs)
        specs = [{"key": key, "value": list(value)} for key, value in step.settings.items()]
        self.entries.append(
            {"id": step.backend, "processed": {"index": index}, "compile_specs": specs}
        )
        self.blobs.append(step.blob)
        return {"instr_args_type": "DelegateCall", "instr_args": call}
