"""The linker: it chains compiled parts into methods, and puts real weights in them."""

import json
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgemake.formats.pte.program import Blob, Program, Tree, tensor_bytes
from edgemake.formats.pte.xnn_graph import BACKEND
from edgemake.linker.data import Data
from edgemake.linker.memory import Buffer, mark_lifetimes, place, references
from edgemake.linker.signature import constant_method, empty_method, set_signature

_DIGEST = 64  # hex digits that end a key of XNNPACK's named data


@dataclass(frozen=True)
class Instance:
    """One use of a part.

    Each input is the latest value of that name. `weights` maps the SHA-256 of a stand-in to the
    bytes that replace it. The part may jump only forwards, must have its outputs planned, and be
    emitted with `emit_mutable_buffer_names=True` if it has state. Each instance gets its own
    state, and shares it by giving it, or a view of it, as an output.
    """

    part: Program
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, Blob] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    instances: Sequence[Instance]
    inputs: tuple[str, ...] = ("tokens", "input_pos")
    outputs: tuple[str, ...] = ("logits",)


class _Linker:
    def __init__(self, name: str, inputs: Sequence[str], data: Data) -> None:
        self.plan, self.data = empty_method(name), data
        self.names: dict[str, int] = {}
        self.buffers: dict[int, Buffer] = {}  # by value index
        self.scratch: list[Buffer] = []
        self.parts: list[Tree] = []
        self._program_inputs = inputs
        self._operators: dict[tuple[str, str], int] = {}
        self._stateless: dict[str, int] = {}  # delegates, by digest

    def append(self, instance: Instance) -> None:
        part = json.loads(json.dumps(instance.part.method()))  # a deep copy, quickly
        unused = set(instance.weights)
        index = self._append_values(instance, part, unused)
        delegates = self._append_delegates(instance, part, unused)
        if unused:
            raise ValueError(f"{instance.part.path} has no stand-in {sorted(unused)[0]}")
        (chain,) = part["chains"]
        instructions = self.plan["chains"][0]["instructions"]
        first_step = len(instructions)
        for instruction in chain["instructions"]:
            kind, call = instruction["instr_args_type"], instruction["instr_args"]
            if kind == "KernelCall":
                call["op_index"] = self._operator(part["operators"][call["op_index"]])
            elif kind == "DelegateCall":
                call["delegate_index"] = delegates[call["delegate_index"]]
            elif kind == "JumpFalseCall":
                call["cond_value_index"] = index[call["cond_value_index"]]
                call["destination_instruction"] += first_step
            else:
                raise ValueError(f"{instance.part.path} has a {kind}, which cannot be linked")
            if "args" in call:
                call["args"] = [index[argument] for argument in call["args"]]
            for scratch in call.get("scratch", ()):
                step = len(instructions)
                users = [(scratch["allocation"], 0)]
                self.scratch.append(Buffer(scratch["size"], False, users, step, step))
            instructions.append(instruction)
        # A part with state also returns that state, ahead of its own outputs.
        outputs = [index[i] for i in part["outputs"][-len(instance.outputs) :]]
        self.names.update(zip(instance.outputs, outputs, strict=True))
        inputs, steps = [index[i] for i in part["inputs"]], [first_step, len(instructions)]
        self.parts.append({"steps": steps, "inputs": inputs, "outputs": outputs})

    def _operator(self, operator: Tree) -> int:
        name = (operator["name"], operator.get("overload", ""))
        if name not in self._operators:
            self._operators[name] = len(self._operators)
            self.plan["operators"].append(operator)
        return self._operators[name]

    def _append_values(self, instance: Instance, part: Tree, unused: set[str]) -> dict[int, int]:
        """Returns the linked index of each of the part's values."""
        values = self.plan["values"]
        given = dict(zip(part["inputs"], instance.inputs, strict=True))
        index = {-1: -1}  # an absent optional tensor
        aliases: dict[tuple[int, ...], Buffer] = {}  # values planned at one address may be views
        first = len(values)
        for local, value in enumerate(part["values"]):
            name, tensor = given.get(local), value["val"]
            planned = tensor.get("allocation_info")
            if name in self.names:
                index[local] = self.names[name]
                self._check_binding(name, values[index[local]], value)
                if planned:
                    raise ValueError(f"{instance.part.path} needs alloc_graph_input=False")
                continue
            index[local] = len(values)
            values.append(value)
            if name is not None:
                if name not in self._program_inputs:
                    raise ValueError(f"no earlier part gives {name}")
                self.names[name] = index[local]
            if planned:
                buffer = aliases.setdefault(tuple(planned.values()), Buffer())
                start = tensor_bytes(tensor | {"sizes": [tensor.pop("storage_offset", 0)]})
                buffer.size = max(buffer.size, start + tensor_bytes(tensor))
                buffer.users.append((planned, start))
                state = tensor.pop("extra_tensor_info", {}).get("fully_qualified_name")
                buffer.persistent |= bool(state or tensor["data_buffer_idx"])
                self.buffers[index[local]] = buffer
            if blob := instance.part.tensor_data.get(local):
                kind = self.data.initial_states if planned else self.data.constants
                kind.append((tensor, _replaced(blob.digest, blob, instance, unused)))
        for value in values[first:]:
            items = references(value)
            items[:] = [index[item] for item in items]
        return index

    @staticmethod
    def _check_binding(name: str, given: Tree, wanted: Tree) -> None:
        for key in ("scalar_type", "sizes"):
            if (have := given["val"].get(key)) != (want := wanted["val"].get(key)):
                raise ValueError(f"{name} has {key} {have}, but the next part takes {want}")

    def _append_delegates(self, instance: Instance, part: Tree, unused: set[str]) -> list[int]:
        """Returns the linked index of each of the part's delegates."""
        renamed, indices = {}, []
        for key, blob in instance.part.named_data.items():
            real = _replaced(key[-_DIGEST:], blob, instance, unused)
            if real is not blob:
                renamed[key] = key[:-_DIGEST] + real.digest
            known = self.data.named.setdefault(renamed.get(key, key), real)
            if known is not real and known.digest != real.digest:
                raise ValueError(f"two parts hold different data under the key {key}")
        for delegate in part["delegates"]:
            blob = instance.part.delegate_data(delegate)
            if renamed:  # keys keep their length, so no offset in the delegate's blob moves
                code = blob.read()
                for old, new in renamed.items():
                    code = code.replace(old.encode(), new.encode())
                blob = Blob.of(code)
            index = len(self.plan["delegates"])
            if delegate["id"] == BACKEND:  # it keeps no state between calls, so one copy will do
                index = self._stateless.setdefault(blob.digest, index)
            if index == len(self.plan["delegates"]):
                self.data.delegates.append((delegate, blob))
                self.plan["delegates"].append(delegate)
            indices.append(index)
        return indices


def _replaced(digest: str, stand_in: Blob, instance: Instance, unused: set[str]) -> Blob:
    real = instance.weights.get(digest, stand_in)
    if real.size != stand_in.size:
        raise ValueError(f"a weight of {real.size} bytes cannot replace one of {stand_in.size}")
    unused.discard(digest)
    return real


def _link_method(name: str, method: Method, data: Data) -> tuple[Tree, list[Tree]]:
    linker = _Linker(name, method.inputs, data)
    for instance in method.instances:
        linker.append(instance)
    plan, sides = linker.plan, (method.inputs, method.outputs)
    set_signature(plan, *([linker.names[name] for name in side] for side in sides))
    mark_lifetimes(plan, linker.buffers)
    buffers = [*dict.fromkeys(linker.buffers.values()), *linker.scratch]
    plan["non_const_buffer_sizes"].append(place(buffers))
    return plan, linker.parts


def link(
    path: Path,
    methods: Mapping[str, Method],
    constants: Mapping[str, Any],
    *,
    external: bool = False,
    shared: Container[str] | None = None,
    threads: int = 1,
) -> list[Tree]:
    """Write the program to `path` and return its `methods`. Weights stream from their blobs, and
    those that several methods use are stored once.

    `constants` become methods that return them. With `external`, weights go to a .ptd beside it.
    With `shared`, the keys of one that exists, the program reads those and holds the rest.
    Each result also has "parts": each instance's instructions, and the values it takes and gives.
    """
    blobs = (b for m in methods.values() for i in m.instances for b in i.weights.values())
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda blob: blob.digest, blobs))
    data = Data()
    linked = [_link_method(name, method, data) for name, method in methods.items()]
    fixed = [constant_method(name, constants[name]) for name in sorted(constants)]
    data.write(path, [*(plan for plan, _ in linked), *fixed], external, shared)
    return [plan | {"parts": parts} for plan, parts in linked]
