"""Which primitives share a delegate.

Decoding streams every weight through the CPU's caches, and so pushes out the state of each node
that runs only once a token. So the decode path cuts the norms, RoPE and attention out into
delegates without weights. Those are the same in every layer: the linker keeps one copy, which
stays in the cache. The delegates with weights are the same for one token as for many, so that
their weights are packed once.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from edgemake.backends.cpu.primitives import Primitive
from edgemake.backends.cpu.xnnpack_graph import xnnpack_graph
from edgemake.formats.pte.program import Blob
from edgemake.formats.pte.xnn_graph import BACKEND, write_graph
from edgemake.linker.assembly import Delegate, Kernel, Skip, Value

Call = Kernel | Delegate | Skip
Step = Call | Primitive

# A run between two products is cut out if it has one of these, or a kernel. The activation between
# the feed-forward products stays: its wide tensors would triple the arena, for no gain in speed.
_NORM_OR_HEADS = ("rsqrt", "reshape")


def _has_weights(step: Step) -> bool:
    is_product = isinstance(step, Primitive) and step.op == "linear"
    return is_product and step.settings["matrix"].values.data.is_stand_in  # type: ignore[union-attr]


def _parts_products(step: Step) -> bool:
    return not isinstance(step, Primitive) or step.op in _NORM_OR_HEADS


def _sections(steps: Sequence[Step], cut: bool) -> Iterator[list[Any]]:
    """Lists of kernels, and lists of primitives that become one delegate each."""
    section: list[Step] = []
    for own, group in groupby(steps, _has_weights):
        run = list(group)
        if cut and not own and any(_parts_products(step) for step in run):
            for each in (section, run):
                yield from (list(alike) for _, alike in groupby(each, type))
            section = []
        else:
            section += run
    yield from (list(alike) for _, alike in groupby(section, type))


def _reads(step: Step) -> Iterator[Value]:
    for argument in step.inputs if isinstance(step, Primitive) else getattr(step, "arguments", ()):
        items = argument if isinstance(argument, list) else [argument]
        yield from (item for item in items if isinstance(item, Value))


def _offset(primitive: Primitive) -> int | None:
    """Where a result begins in its input, if it is one stretch of that and of a fixed size."""
    (x, *_), result = primitive.inputs, primitive.result
    if primitive.op == "slice":
        axis = primitive.settings["axis"]
        if math.prod(x.bounds[:axis]) == 1:
            return int(primitive.settings["start"] * math.prod(x.bounds[axis + 1 :]))
    fixed = all(isinstance(extent, int) or extent.bound == 1 for extent in result.shape)
    return 0 if primitive.op == "reshape" and fixed else None


def _with_views(section: list[Primitive], fixed: Collection[Value]) -> list[Primitive]:
    """Without the slices and reshapes at its edges, whose results lie in their inputs' memory.

    Nothing can lie in a value that is `fixed`, nor that in another."""
    kept = list(section)
    for primitive in (*section, *section[::-1]):
        (x, *_), result = primitive.inputs, primitive.result
        if primitive not in kept or {x, result} & {*fixed} or x.same or x.data:
            continue
        at_start = all(other.result is not x for other in kept)
        at_end = all(result not in other.inputs for other in kept)
        if (at_start or at_end) and (offset := _offset(primitive)) is not None:
            result.base, result.offset = x, offset
            kept.remove(primitive)
    return kept


@lru_cache(maxsize=256)
def _blob(graph: str) -> Blob:
    return Blob.of(write_graph(json.loads(graph)))


def delegated(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    named: dict[str, Blob],
    *,
    cut: bool,
    views: bool,
) -> list[Call]:
    sections = list(_sections(steps, cut))
    for at, section in enumerate(sections):
        if views and isinstance(section[0], Primitive) and not any(map(_has_weights, section)):
            sections[at] = _with_views(section, outputs)
    # A value is needed outside its delegate if another section reads it, or any view lies in it.
    needed, calls = set(outputs), list[Call]()
    needed |= {s.result.base for s in steps if isinstance(s, Primitive) and s.result.base}
    for section in reversed([each for each in sections if each]):
        read = dict.fromkeys(value for step in section for value in _reads(step))
        if not isinstance(section[0], Primitive):
            calls[:0] = section
        else:
            made = [primitive.result for primitive in section]
            inputs, results = [v for v in read if v not in made], [v for v in made if v in needed]
            graph = xnnpack_graph(section, inputs, results, named)
            calls.insert(0, Delegate(BACKEND, _blob(json.dumps(graph)), {}, [*inputs, *results]))
        needed |= {*read, *(value.base for value in read if value.base)}
    return calls
