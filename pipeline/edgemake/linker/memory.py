"""Memory planning for a linked method: one arena, reused wherever lifetimes allow."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from edgemake.formats.pte.program import Tree, align

_ALIGNMENT = 64
_LISTS = ("IntList", "TensorList", "OptionalTensorList")


@dataclass(eq=False)
class Buffer:
    """Planned bytes. Each of `users` is a tensor's allocation record, and its start in them."""

    size: int = 0
    persistent: bool = False  # state, such as a KV cache
    users: list[tuple[Tree, int]] = field(default_factory=list)
    first: int | None = None  # instruction indices
    last: int = 0

    def touch(self, step: int) -> None:
        self.first = step if self.first is None else min(self.first, step)
        self.last = max(self.last, step)


def references(value: Tree) -> list[int]:
    """The value indices that a list holds; the list itself, so that they can be rewritten."""
    items: list[int] = value["val"].get("items", []) if value["val_type"] in _LISTS else []
    return items


def _used(plan: Tree, arguments: list[int]) -> Iterator[int]:
    for index in arguments:
        yield index
        yield from references(plan["values"][index])


def mark_lifetimes(plan: Tree, buffers: dict[int, Buffer]) -> None:
    """Set each buffer's first and last use. `buffers` is by value index, and gains the views."""
    instructions = plan["chains"][0]["instructions"]
    timeline = [(0, plan["inputs"])]
    for step, instruction in enumerate(instructions):
        call = instruction["instr_args"]
        timeline.append((step, call.get("args", [])))
        is_view = "op_index" in call and plan["operators"][call["op_index"]]["name"].endswith(
            "et_view"
        )
        if is_view and call["args"][0] in buffers:
            buffers[call["args"][-1]] = buffers[call["args"][0]]
    timeline.append((len(instructions), plan["outputs"]))
    for step, arguments in timeline:
        for index in _used(plan, arguments):
            if index in buffers:
                buffers[index].touch(step)


def place(buffers: list[Buffer]) -> int:
    """Give every user its offset, largest buffer first into the lowest gap. Returns the size."""
    offsets: dict[Buffer, int] = {}
    passing = [buffer for buffer in buffers if not buffer.persistent]
    for buffer in sorted(passing, key=lambda buffer: -buffer.size):
        taken = sorted(
            (offset, offset + other.size)
            for other, offset in offsets.items()
            if (other.first or 0) <= buffer.last and (buffer.first or 0) <= other.last
        )
        free = 0
        for start, end in taken:
            if free + buffer.size <= start:
                break
            free = max(free, align(end, _ALIGNMENT))
        offsets[buffer] = free
    total = max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
    for buffer in buffers:
        if buffer.persistent:
            offsets[buffer] = align(total, _ALIGNMENT)
            total = offsets[buffer] + buffer.size
    for buffer, offset in offsets.items():
        for user, start in buffer.users:
            high, low = divmod(offset + start, 1 << 32)
            user.update(memory_id=1, memory_offset_low=low, memory_offset_high=high)
    return total
