"""A part's run that can stop at any node, and go on from there."""

from collections.abc import Sequence

from torch import Tensor

from edgemake.graph.ops import INPUTS, Graph
from edgemake.interpreter.operations import Interpreter


class Frame:
    """Computes a value when it is asked for, and lets it go once all its users have theirs."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor] = ()) -> None:
        self.values = dict(zip(graph.of(*INPUTS), inputs, strict=False))
        self._graph, self._waiting = graph, [set(users) for users in graph.users]

    def get(self, index: int, interpreter: Interpreter) -> Tensor:
        if index not in self.values:
            node = self._graph.nodes[index]
            arguments = [self.get(argument, interpreter) for argument in node.inputs]
            self.put(index, interpreter(node, *arguments))
        return self.values[index]

    def put(self, index: int, value: Tensor) -> None:
        self.values[index] = value
        for argument in self._graph.nodes[index].inputs:
            self._waiting[argument].discard(index)
            if not self._waiting[argument]:
                self.values.pop(argument, None)
