"""What each operation of a graph means, in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.backends.baked.graph import Node
from edgemake.graph.spec import Floats


def compute(node: Node, arguments: Sequence[NDArray[Any]], weight: Floats | None) -> Floats:
    """The value of a node that is not an input. Its `past` is empty."""
    x, y = arguments[0], arguments[-1] if weight is None else weight
    result: NDArray[Any]
    match node.op:
        case "past":
            result = np.zeros(node.shape, np.float32)
        case "linear":
            result = x @ y.T
        case "norm":
            result = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + node.value) * y
        case "scale":
            result = x * node.value
        case "add" | "bias":
            result = x + y
        case "multiply":
            result = x * y
        case "sigmoid":
            result = 0.5 + 0.5 * np.tanh(0.5 * x)
        case "matmul":
            result = x @ y
        case "softmax":
            scores = np.where(y, x, -np.inf)
            result = np.exp(scores - scores.max(-1, keepdims=True))
            result /= result.sum(-1, keepdims=True)
        case "reshape":
            result = x.reshape(node.shape)
        case "transpose":
            result = x.transpose(node.order)
        case "slice":
            result = x[..., node.start : node.start + node.shape[3]]
        case "concat":
            result = np.concatenate(arguments, node.axis)
        case _:
            raise ValueError(f"{node.name} has no value here")
    return result
