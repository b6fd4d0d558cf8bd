"""Runs the Core ML models inside a .pte in NumPy, rounding each result to its declared type.

This follows the definitions of MIL's operations. It says nothing of Core ML's own compiler.
"""

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from edgemake.backends.coreml.packages import matrix_of, packages, read_function
from edgemake.formats.pte.program import read_program


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _gelu(x, mode):
    form = {"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode]
    return torch.nn.functional.gelu(torch.from_numpy(x), approximate=form).numpy()


def _reduction(function):
    return lambda x, axes, keep_dims: function(x, tuple(axes), keepdims=bool(keep_dims))


def _matmul(x, y, transpose_x, transpose_y):
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _concat(values, axis, interleave):
    assert not interleave
    return np.concatenate(values, axis)


OPERATIONS = {
    "abs": lambda x: np.abs(x),
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x,
    "concat": _concat,
    "gelu": _gelu,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "matmul": _matmul,
    "maximum": lambda x, y: np.maximum(x, y),
    "mul": lambda x, y: x * y,
    "real_div": lambda x, y: x / y,
    "reduce_max": _reduction(np.max),
    "reduce_mean": _reduction(np.mean),
    "reduce_sum": _reduction(np.sum),
    "reshape": lambda x, shape: x.reshape(shape),
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x)),
    "slice_by_size": lambda x, begin, size: x[tuple(map(slice, begin, begin + size))],
    "softmax": _softmax,
    "sqrt": lambda x: np.sqrt(x),
    "sub": lambda x, y: x - y,
    "tanh": lambda x: np.tanh(x),
    "transpose": lambda x, perm: x.transpose(perm),
}


class Model:
    def __init__(self, function):
        self.function = function
        given = function.inputs.values()
        self.state = {v: np.zeros(v.shape, np.float32) for v in given if types.is_state(v.sym_type)}

    def __call__(self, inputs):
        values = {
            v: inputs[name] for name, v in self.function.inputs.items() if v not in self.state
        }

        def read(variable):
            if isinstance(variable, list | tuple):
                return [read(item) for item in variable]
            return values.get(variable, variable.val)

        for op in self.function.operations:
            if op.op_type.startswith("const"):
                continue
            if op.op_type == "read_state":
                result = self.state[op.input]
            elif op.op_type == "coreml_update_state":
                result = self.state[op.state] = values[op.value]
            else:
                arguments = {name: read(variable) for name, variable in op.inputs.items()}
                if op.op_type == "linear":
                    arguments["weight"] = matrix_of(op).astype(np.float32)
                result = OPERATIONS[op.op_type](**arguments)
            (output,) = op.outputs
            assert result.shape == output.shape
            rounded = result.astype(types.nptype_from_builtin(output.dtype))
            values[output] = rounded.astype(np.float32)
        return [values[output] for output in self.function.outputs]


def read_models(path):
    return [Model(read_function(package)) for package in packages(read_program(path))]
