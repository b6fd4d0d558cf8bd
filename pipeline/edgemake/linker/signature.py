"""What a linked program's methods take and give."""

import json
import struct
from collections.abc import Sequence
from typing import Any

from edgemake.formats.pte.program import Tree


def _pytree(count: int) -> Tree:
    leaf: Tree = {"type": None, "context": None, "children_spec": []}
    return {"type": "builtins.tuple", "context": "null", "children_spec": [leaf] * count}


def empty_method(name: str) -> Tree:
    return {
        "name": name,
        "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
        "values": [],
        "inputs": [],
        "outputs": [],
        "chains": [{"inputs": [], "outputs": [], "instructions": []}],
        "operators": [],
        "delegates": [],
        "non_const_buffer_sizes": [0],
    }


def _scalar(value: bool | int | float | str) -> Tree:
    if isinstance(value, float):
        (bits,) = struct.unpack("<Q", struct.pack("<d", value))
        return {"val_type": "Double", "val": {"double_val": bits}}
    kind = {bool: "Bool", int: "Int", str: "String"}[type(value)]
    return {"val_type": kind, "val": {f"{kind.lower()}_val": value}}


def constant_method(name: str, value: Any) -> Tree:
    """A list is returned as several outputs, which is how the runner reads get_eos_ids."""
    values = [_scalar(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return empty_method(name) | {"values": values, "outputs": list(range(len(values)))}


def set_signature(plan: Tree, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    """`inputs` and `outputs` are value indices."""
    for side, indices in (("inputs", inputs), ("outputs", outputs)):
        plan[side] = plan["chains"][0][side] = list(indices)
    keywords = {"type": "builtins.dict", "context": "[]", "children_spec": []}
    arguments = _pytree(0) | {"children_spec": [_pytree(len(inputs)), keywords]}
    results = _pytree(len(outputs)) if len(outputs) > 1 else _pytree(1)["children_spec"][0]
    plan["container_meta_type"] = {
        "encoded_inp_str": json.dumps([1, arguments]),
        "encoded_out_str": json.dumps([1, results]),
    }
