"""Reads a flatbuffer that nobody vouches for.

The generated readers follow any offset and any length. This one checks each against the buffer,
and stops once it has read more than an honest buffer of that size could hold, so a file whose
entries all point at one large table costs no more than its size.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_STRING = 1 << 20
_MOST_TABLES = 1 << 19  # in one list
_MOST_WORK = 64 << 20  # bytes read, however large the buffer


class Malformed(Exception):
    """The bytes are not a well-formed flatbuffer. The message says what is wrong.

    `code` is the runtime's error for it, where that is not the reader's usual one.
    """

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Buffer:
    def __init__(self, data: bytes | mmap.mmap, size: int, start: int = 0) -> None:
        self._data, self._start = data, start
        self._size = min(size, len(data) - start)
        # Writers may share strings and vectors a little.
        self._budget = min(4 * self._size + 4096, _MOST_WORK)

    def check(self, position: int, length: int) -> None:
        if position < 0 or position + length > self._size:
            raise Malformed(f"an offset points outside its {self._size:,} bytes")

    def spend(self, length: int) -> None:
        self._budget -= length
        if self._budget < 0:
            raise Malformed("its entries refer to more data than it holds")

    def unpack(self, code: str, position: int, count: int = 1) -> tuple[Any, ...]:
        length = struct.calcsize(f"<{code}") * count
        self.check(position, length)
        return struct.unpack_from(f"<{count}{code}", self._data, self._start + position)

    def follow(self, position: int) -> int:
        offset: int = self.unpack("I", position)[0]
        return position + offset

    def root(self) -> "Table":
        return Table(self, self.follow(0))


@contextmanager
def window(descriptor: int, offset: int, size: int) -> Iterator[Buffer]:
    """The flatbuffer in a part of a file. Only the pages that are read take memory."""
    if size < 8:
        raise Malformed(f"a flatbuffer has only {size} bytes")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_READ, offset=offset - lead) as data:
        yield Buffer(data, size, lead)


class Table:
    """Fields are addressed by their place in the schema. A union takes two: its type, then it."""

    def __init__(self, buffer: Buffer, position: int) -> None:
        buffer.spend(8)
        self._buffer = buffer
        self._position = position
        self._vtable = position - buffer.unpack("i", position)[0]
        self._vtable_size = buffer.unpack("H", self._vtable)[0]

    def _field(self, index: int) -> int | None:
        slot = 4 + 2 * index
        if slot + 2 > self._vtable_size:
            return None
        offset: int = self._buffer.unpack("H", self._vtable + slot)[0]
        return self._position + offset if offset else None

    def scalar(self, index: int, code: str) -> Any:
        """The field as `struct`'s `code`. An absent one is zero."""
        position = self._field(index)
        if position is None:
            return struct.unpack(f"<{code}", bytes(struct.calcsize(f"<{code}")))[0]
        return self._buffer.unpack(code, position)[0]

    def table(self, index: int) -> "Table | None":
        position = self._field(index)
        return None if position is None else Table(self._buffer, self._buffer.follow(position))

    def extent(self, index: int, width: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are, without reading them."""
        position = self._field(index)
        if position is None:
            return 0, 0
        start = self._buffer.follow(position)
        count: int = self._buffer.unpack("I", start)[0]
        self._buffer.check(start + 4, count * width)
        return start + 4, count

    def scalars(self, index: int, code: str, limit: int) -> tuple[Any, ...]:
        width = struct.calcsize(f"<{code}")
        start, count = self.extent(index, width)
        if count > limit:
            raise Malformed(f"a list has {count:,} entries, where {limit:,} is the most expected")
        self._buffer.spend(count * width)
        return self._buffer.unpack(code, start, count)

    def tables(self, index: int) -> Iterator["Table"]:
        start, count = self.extent(index, 4)
        if count > _MOST_TABLES:
            raise Malformed(f"a list has {count:,} entries, more than any model needs")
        for item in range(count):
            yield Table(self._buffer, self._buffer.follow(start + 4 * item))

    def data(self, index: int, limit: int = _LONGEST_STRING) -> bytes:
        """The first `limit` bytes of a byte vector."""
        start, count = self.extent(index)
        self._buffer.spend(min(count, limit))
        value: bytes = self._buffer.unpack("s", start, min(count, limit))[0]
        return value

    def string(self, index: int) -> str:
        return self.data(index).decode(errors="replace")
