"""What a model keeps between calls.

The apps' `reset()` only sets the position to 0, so that must clear every state. A cache is cleared
by reading only the rows that this text has written. The other kinds are filled with zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from edgemake.graph.ops import Node, Part


@dataclass(frozen=True)
class State:
    kind: Literal["cache", "ring", "tail", "matrix"]
    shape: tuple[int, ...]

    @property
    def rewinds(self) -> bool:
        """Whether a call may start at any earlier position, and not only at 0."""
        return self.kind == "cache"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def cache_rows(window: int | None, context: int, chunk: int) -> int:
    """A window needs a ring of its own length, and room for the `chunk` tokens of a call."""
    return min(context, window + chunk) if window else context


def states(parts: Sequence[Part], context: int, chunk: int) -> list[State]:
    own = {  # equal layers share one graph
        key: [state for node in nodes if (state := state_of(node, nodes, context, chunk))]
        for key, nodes in {id(part.graph): part.graph.nodes for part in parts}.items()
    }
    return [state for part in parts for state in own[id(part.graph)]]


def state_of(node: Node, nodes: Sequence[Node], context: int, chunk: int) -> State | None:
    match node.op:
        case "cache":
            rows = cache_rows(node.window, context, chunk)
            return State("ring" if rows < context else "cache", (rows, *node.shape))
        case "keep":
            return State("cache", (*node.sizes, *node.shape))
        case "conv":
            return State("tail", (node.weights[0].shape[2] - 1, *node.shape))
        case "delta_rule":
            heads, width = node.shape
            return State("matrix", (heads, nodes[node.inputs[1]].shape[1], width))
    return None
