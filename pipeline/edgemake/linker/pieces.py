"""Cutting a linked program into programs of a few parts each, for a machine that cannot hold it.

A piece has the file's own instructions, delegates and weights. Only its arena is smaller.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from edgemake.formats.pte.data_file import data_beside
from edgemake.formats.pte.program import Program, Tree, tensor_bytes
from edgemake.linker.data import Data
from edgemake.linker.memory import references
from edgemake.linker.signature import set_signature

_PAGE = 4096


def _squeeze(tensors: Sequence[Tree]) -> int:
    """Close the arena's unused pages. Tensors that overlapped still do. Returns its size."""

    def start(tensor: Tree) -> int:
        place = tensor["allocation_info"]
        return int(place["memory_offset_high"] << 32 | place["memory_offset_low"])

    end = closed = 0
    for offset, tensor in sorted(((start(t), t) for t in tensors), key=lambda pair: pair[0]):
        closed += max(0, offset - end) // _PAGE * _PAGE
        end = max(end, offset + tensor_bytes(tensor))
        high, low = divmod(offset - closed, 1 << 32)
        tensor["allocation_info"].update(memory_offset_high=high, memory_offset_low=low)
    return end - closed


def write_piece(
    program: Program, path: Path, steps: slice, inputs: Sequence[int], outputs: Sequence[int]
) -> None:
    """The instructions `steps` of `forward`. `inputs` and `outputs` are value indices."""
    plan, data = json.loads(json.dumps(program.method())), Data()
    values, chain = plan["values"], plan["chains"][0]
    chain["instructions"] = chain["instructions"][steps]
    calls = [instruction["instr_args"] for instruction in chain["instructions"]]
    used = {*inputs, *outputs, *(index for call in calls for index in call.get("args", ()))}
    for jump in (call for call in calls if "cond_value_index" in call):
        used.add(jump["cond_value_index"])
        jump["destination_instruction"] -= steps.start
    used |= {item for index in used for item in references(values[index])}
    for index in set(range(len(values))) - used:
        values[index] = {"val_type": "Null", "val": {}}
    for index in inputs:
        values[index]["val"].pop("allocation_info", None)
    for index in sorted(used & program.tensor_data.keys()):
        tensor = values[index]["val"]
        kind = data.initial_states if "allocation_info" in tensor else data.constants
        kind.append((tensor, program.tensor_data[index]))
    delegates, plan["delegates"] = plan["delegates"], []
    delegated = [call for call in calls if "delegate_index" in call]
    called = sorted({call["delegate_index"] for call in delegated})
    for call in delegated:
        call["delegate_index"] = called.index(call["delegate_index"])
    for delegate in (delegates[index] for index in called):
        blob = program.delegate_data(delegate)
        code = blob.read()
        data.named |= {k: v for k, v in program.named_data.items() if k.encode() in code}
        data.delegates.append((delegate, blob))
        plan["delegates"].append(delegate)
    planned = [value["val"] for value in values if "allocation_info" in value["val"]]
    plan["non_const_buffer_sizes"] = [0, _squeeze(planned)]
    set_signature(plan, inputs, outputs)
    data.write(path, [plan], external=False)
    if weights := data_beside(program.path):
        path.with_suffix(".ptd").symlink_to(weights.absolute())
