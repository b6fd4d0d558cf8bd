"""What a .pte holds, read without torch and without touching its weights.

The file may come from anywhere: every offset is checked, and work is bounded by its size.
Field numbers follow ExecuTorch's schema/program.fbs.
"""

import math
import os
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.formats.pte.flatbuffer import Buffer, Malformed, Table, window

IDENTIFIER = b"ET12"
SCHEMA_VERSION = 0
HEAD_BYTES = 64

# scalar_type.fbs: name, bytes, and struct's code where it has one.
_DTYPES = {
    0: ("uint8", 1, "B"),
    1: ("int8", 1, "b"),
    2: ("int16", 2, "h"),
    3: ("int32", 4, "i"),
    4: ("int64", 8, "q"),
    5: ("float16", 2, "e"),
    6: ("float32", 4, "f"),
    7: ("float64", 8, "d"),
    11: ("bool", 1, "?"),
    12: ("qint8", 1, ""),
    13: ("quint8", 1, ""),
    14: ("qint32", 4, ""),
    15: ("bfloat16", 2, ""),
    16: ("quint4x2", 1, ""),
    17: ("quint2x4", 1, ""),
    22: ("bits16", 2, ""),
    23: ("float8_e5m2", 1, ""),
    24: ("float8_e4m3fn", 1, ""),
    25: ("float8_e5m2fnuz", 1, ""),
    26: ("float8_e4m3fnuz", 1, ""),
    27: ("uint16", 2, "H"),
    28: ("uint32", 4, "I"),
    29: ("uint64", 8, "Q"),
}
_WIDTHS: dict[str | None, int] = {name: width for name, width, _ in _DTYPES.values()}
_KINDS = ("none", "none", "int", "bool", "float", "tensor", "string", *["list"] * 5)
_OTHER_VERSION = "export it with the ExecuTorch version that the app uses"
_TENSOR, _KERNEL_CALL, _DELEGATE_CALL, _OTHER_INSTRUCTIONS = 5, 1, 2, (3, 4, 5)
_MOST_DIMENSIONS, _LONGEST_LIST, _LONGEST_CONSTANT = 16, 1 << 16, 4096
_INVALID_ARGUMENT, _ALLOCATION_FAILED, _INVALID_PROGRAM = 0x12, 0x21, 0x23


class BadProgram(InputError):
    """A file that is no sound ExecuTorch program. `code` is the error that the runtime gives it."""

    code = _INVALID_PROGRAM


@dataclass(frozen=True)
class Value:
    """An input or output. The shape of a dynamic tensor is its upper bound."""

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    dynamic: bool = False

    @property
    def size(self) -> int:
        """A tensor's bytes."""
        return math.prod(self.shape) * _WIDTHS.get(self.dtype, 0)

    def __str__(self) -> str:
        if self.kind != "tensor":
            return self.kind
        return f"{self.dtype} {'up to ' * self.dynamic}{list(self.shape)}"


@dataclass(frozen=True)
class Delegate:
    """A part of a method that a backend compiled. `offset` is from the start of the file."""

    backend: str
    settings: dict[str, bytes]
    offset: int
    size: int


@dataclass(frozen=True)
class Method:
    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    operators: dict[str, int]  # calls by name, in the order of first use
    delegates: tuple[Delegate, ...]
    planned_bytes: int  # activations and state, such as a KV cache
    external_tensors: dict[str, Value]  # by name, to be found in a .ptd
    constant: tuple[Any, ...] | None  # what it returns, if it takes and computes nothing


@dataclass(frozen=True)
class Outline:
    file_bytes: int
    program_bytes: int  # the flatbuffer, with whatever is inline
    constants: tuple[tuple[int, int], ...]  # offsets and sizes
    initial_state: tuple[tuple[int, int], ...]  # likewise; it may overlap the constants
    methods: tuple[Method, ...]
    named_data: dict[str, tuple[int, int]]  # offset and size by key

    def method(self, name: str) -> Method | None:
        return next((method for method in self.methods if method.name == name), None)

    @property
    def backends(self) -> list[str]:
        return sorted({part.backend for method in self.methods for part in method.delegates})

    @property
    def metadata(self) -> dict[str, Any]:
        """Each constant method's value: a list if it returns several."""
        return {
            method.name: method.constant[0] if len(method.constant) == 1 else list(method.constant)
            for method in self.methods
            if method.constant
        }


def is_program(head: bytes) -> bool:
    """Whether a file that starts so claims to be a .pte, of any format version."""
    return head[4:6] == b"ET" and head[6:8].isdigit()


def read_outline(path: Path) -> Outline:
    """Raises BadProgram if the file is truncated, damaged or something else."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        size = file.seek(0, 2)
        program_size, segment_base = _read_header(path, head, size)
        try:
            with window(file.fileno(), 0, program_size) as buffer:
                if (version := buffer.root().scalar(0, "I")) > SCHEMA_VERSION:
                    what = f"has schema version {version}, newer than ExecuTorch 1.6 reads"
                    raise _bad(path, what, _OTHER_VERSION)
                return _Reader(buffer, file.fileno(), size, segment_base).outline(program_size)
        except Malformed as error:
            raise _bad(path, f"is damaged: {error}", code=error.code) from None


def _bad(
    path: Path, what: str, fix: str = "copy or export the file again", code: int | None = None
) -> BadProgram:
    error = BadProgram(Problem(f"{path.name} {what}", where=str(path), fix=fix))
    error.code = code or error.code
    return error


def _read_header(path: Path, head: bytes, size: int) -> tuple[int, int]:
    if size < HEAD_BYTES:
        what = f"has only {size} bytes, too few for an ExecuTorch program"
        raise _bad(path, what, code=_INVALID_ARGUMENT)
    if not is_program(head):
        raise _bad(path, "is not an ExecuTorch program", "give a .pte file")
    if head[4:8] != IDENTIFIER:
        what = f"is in program format {head[4:8].decode()}, and ExecuTorch reads ET12"
        raise _bad(path, what, _OTHER_VERSION)
    if head[8:12] != b"eh00":
        return size, 0
    length, program_size, base, segment_bytes = struct.unpack_from("<IQQQ", head, 12)
    if length < 24 or program_size < HEAD_BYTES:
        raise _bad(path, "is damaged: its header is not valid")
    expected = max(program_size, base + segment_bytes if length >= 32 and segment_bytes else 0)
    if expected > size:
        raise _bad(path, f"is truncated: it has {size:,} of its {expected:,} bytes")
    return program_size, base


def _item(items: Sequence[Any], index: int, what: str, code: int | None = None) -> Any:
    if not 0 <= index < len(items):
        raise Malformed(f"it refers to {what} {index:,} of {len(items):,}", code)
    return items[index]


def _required(table: Table | None, what: str) -> Table:
    if table is None:
        raise Malformed(f"{what} is missing")
    return table


def tensor_value(table: Table, sizes_field: int, dynamic: bool = False) -> Value:
    """From a program's Tensor or a .ptd's TensorLayout, which both start with the type."""
    code = table.scalar(0, "b")
    shape = table.scalars(sizes_field, "i", _MOST_DIMENSIONS)
    if code not in _DTYPES or any(size < 0 for size in shape):
        raise Malformed(f"a tensor has type {code} and shape {list(shape)}")
    return Value("tensor", _DTYPES[code][0], shape, dynamic)


def _tensor(table: Table) -> Value:
    return tensor_value(table, 2, table.scalar(8, "b") != 0)


class _Reader:
    def __init__(self, buffer: Buffer, descriptor: int, size: int, segment_base: int) -> None:
        self._buffer, self._descriptor, self._size = buffer, descriptor, size
        self._root = root = buffer.root()
        self._segments = [
            (segment_base + segment.scalar(0, "Q"), segment.scalar(1, "Q"))
            for segment in root.tables(4)
        ]
        end = max((offset + length for offset, length in self._segments if length), default=0)
        if end > size:
            message = f"its data should end at byte {end:,}, but it has {size:,}"
            raise Malformed(message, _INVALID_ARGUMENT)
        self._inline_delegates = [blob.extent(0) for blob in root.tables(3)]
        inline = [constant.extent(0) for constant in root.tables(2)]
        self._constants = inline  # each one's offset, and the room from there
        self._constant_extents = tuple(inline)
        table = root.table(5)
        offsets = table.scalars(1, "Q", 16 * _LONGEST_LIST) if table else ()
        if table and len(offsets) > 1:  # the first offset is a placeholder
            start, length = self._segment(table.scalar(0, "I"))
            self._constant_extents = ((start, length),)
            self._constants = [(start + offset, length - offset) for offset in offsets]

    def _segment(self, index: int, code: int | None = None) -> tuple[int, int]:
        segment: tuple[int, int] = _item(self._segments, index, "segment", code)
        return segment

    def outline(self, program_size: int) -> Outline:
        state = {table.scalar(0, "I") for table in self._root.tables(6)}
        return Outline(
            file_bytes=self._size,
            program_bytes=program_size,
            constants=self._constant_extents,
            initial_state=tuple(map(self._segment, sorted(state))),
            methods=tuple(self._method(plan) for plan in self._root.tables(1)),
            named_data={
                entry.string(0): self._segment(entry.scalar(1, "I"), _INVALID_ARGUMENT)
                for entry in self._root.tables(7)
            },
        )

    def _method(self, plan: Table) -> Method:
        values = [(value.scalar(0, "B"), value.table(1)) for value in plan.tables(2)]
        planned = plan.scalars(8, "q", _LONGEST_LIST)[1:]  # the first is a placeholder
        if any(length < 0 for length in planned):
            raise Malformed("it plans a negative amount of memory")
        external = {}
        for kind, table in values:
            _item(_KINDS, kind, "kind of value")
            if kind == _TENSOR:
                tensor = _required(table, "a tensor")
                described = _tensor(tensor)
                if (extra := tensor.table(9)) and extra.scalar(2, "b"):
                    external[extra.string(1)] = described
                else:
                    self._check_place(tensor, described.size, planned)
        inputs, outputs = (
            [_item(values, index, "value") for index in plan.scalars(field, "i", _LONGEST_LIST)]
            for field in (3, 4)
        )
        delegates = [self._delegate(table) for table in plan.tables(7)]
        operators, steps = self._calls(plan, delegates, len(values))
        constant = not inputs and not steps and len(outputs) <= _LONGEST_CONSTANT
        return Method(
            name=plan.string(0),
            inputs=tuple(self._describe(*value) for value in inputs),
            outputs=tuple(self._describe(*value) for value in outputs),
            operators=operators,
            delegates=tuple(delegates),
            planned_bytes=sum(planned),
            external_tensors=external,
            constant=tuple(self._constant(*value) for value in outputs) if constant else None,
        )

    def _check_place(self, tensor: Table, size: int, planned: tuple[int, ...]) -> None:
        """A tensor lies in the planned memory, among the constants, or with its caller."""
        if place := tensor.table(6):
            room = _item(planned, place.scalar(0, "I") - 1, "planned buffer", _INVALID_ARGUMENT)
            if place.scalar(1, "I") + (place.scalar(2, "I") << 32) + size > room:
                raise Malformed("a tensor lies outside the planned memory", _ALLOCATION_FAILED)
        elif index := tensor.scalar(5, "I"):
            _, room = _item(self._constants, index, "constant", _INVALID_ARGUMENT)
            if size > room:
                raise Malformed("a constant lies outside its data", _INVALID_ARGUMENT)

    def _calls(
        self, plan: Table, delegates: list[Delegate], n_values: int
    ) -> tuple[dict[str, int], int]:
        names = [".".join(filter(None, (op.string(0), op.string(1)))) for op in plan.tables(6)]
        calls: Counter[str] = Counter()
        steps = 0
        for chain in plan.tables(5):
            for instruction in chain.tables(2):
                steps += 1
                kind = instruction.scalar(0, "B")
                call = _required(instruction.table(1), "an instruction")
                index = call.scalar(0, "i")
                if kind in (_KERNEL_CALL, _DELEGATE_CALL):
                    arguments = call.scalars(1, "I", _LONGEST_LIST)
                    _item(range(n_values), max(arguments, default=0), "value")
                if kind == _KERNEL_CALL:
                    calls[_item(names, index, "operator")] += 1
                elif kind == _DELEGATE_CALL:
                    _item(delegates, index, "delegate")
                elif kind not in _OTHER_INSTRUCTIONS:
                    raise Malformed(f"an instruction is of the unknown kind {kind}")
        return dict(calls), steps

    def _delegate(self, table: Table) -> Delegate:
        reference = _required(table.table(1), "a delegate's data")
        places = self._segments if reference.scalar(0, "b") else self._inline_delegates
        offset, size = _item(places, reference.scalar(1, "I"), "delegate data")
        settings = {spec.string(0): spec.data(1) for spec in table.tables(2)}
        return Delegate(table.string(0), settings, offset, size)

    def _describe(self, kind: int, table: Table | None) -> Value:
        if kind == _TENSOR:
            return _tensor(_required(table, "a tensor"))
        return Value(_item(_KINDS, kind, "kind of value"))

    def _constant(self, kind: int, table: Table | None) -> Any:
        """A plain value, or the description of one that is too large or odd to show."""
        value = self._describe(kind, table)
        if table is None or value.kind == "none":
            return None
        if value.kind == "string":
            return table.string(0)
        if value.kind in ("int", "bool", "float"):
            return _finite(table.scalar(0, {"int": "q", "bool": "?", "float": "d"}[value.kind]))
        if value.kind == "list":
            return str(value)
        _, width, code = _DTYPES[table.scalar(0, "b")]
        count, index = math.prod(value.shape), table.scalar(5, "I")
        if not code or not index or count > _LONGEST_CONSTANT or table.table(6):
            return str(value)
        offset, _ = _item(self._constants, index, "constant")
        if offset + count * width > self._size:
            raise Malformed("a constant lies outside the file")
        self._buffer.spend(count)
        data = os.pread(self._descriptor, count * width, offset)
        items = [_finite(item) for item in struct.unpack(f"<{count}{code}", data)]
        return items if value.shape else items[0]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
