"""What a program that reads a whole text in one call promises the app."""

import json
from typing import Any

import numpy as np

from edgemake.graph.spec import ModelSpec
from edgemake.linker.assembly import Assembly, constant
from edgemake.linker.link import Instance

TASK, SCHEMA, LABELS = "get_task", "get_model_schema", "get_labels"


def from_the_start() -> Instance:
    """Stands in for the input_pos that a text model takes."""
    return Instance(Assembly().program([constant(np.zeros(1, np.int64))]), (), ("input_pos",))


def _schema(spec: ModelSpec, longest: int) -> str:
    """A .pte holds only its shapes' bounds. React Native ExecuTorch reads their ranges here."""

    def tensor(dtype: str, length: dict[str, Any]) -> dict[str, Any]:
        shape = [{"kind": "constant", "value": 1}, length]
        return {"kind": "Tensor", "dtype": dtype, "shape": shape}

    tokens = tensor("int64", {"kind": "range", "range": {"min": 1, "max": longest, "step": 1}})
    (width,) = spec.parts[-1].graph.nodes[-1].shape
    lengths = [{"paramSide": "input", "tensorIdx": i, "dimIdx": 1} for i in range(len(spec.inputs))]
    result = tensor("float32", {"kind": "constant", "value": width})
    if "attention_mask" not in spec.parts[-1].inputs:  # nothing pools, so each token has a row
        result["shape"].insert(1, tokens["shape"][1])
        lengths.append({"paramSide": "output", "tensorIdx": 0, "dimIdx": 1})
    forward = {
        "inputs": [tokens] * len(spec.inputs),
        "outputs": [result],
        "runtimeConstraints": [{"kind": "equality", "dims": lengths}],
    }
    return json.dumps({"forward": forward})


def one_call_methods(spec: ModelSpec, longest: int) -> dict[str, Any]:
    return {
        TASK: spec.task,
        SCHEMA: _schema(spec, longest),
        "get_max_seq_len": longest,
        "get_vocab_size": spec.vocab_size,
    }
