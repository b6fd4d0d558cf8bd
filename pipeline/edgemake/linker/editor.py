"""A lowered program's `forward`, opened for rewriting."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgemake.formats.pte.program import (
    Blob,
    Program,
    Tree,
    align,
    read_program,
    tensor_bytes,
    write_program,
)
from edgemake.formats.pte.xnn_graph import (
    BACKEND,
    data_keys,
    extract,
    read_graph,
    reads,
    result,
    tensor_of,
    write_graph,
)

_SCALAR_TYPES = {"xnn_datatype_fp32": "FLOAT", "xnn_datatype_fp16": "HALF"}


@dataclass
class Kernel:
    name: str  # such as aten::add.out
    args: list[int]  # indices of the method's values


@dataclass
class Delegate:
    """A call of `nodes`. `bound` gives the method's value for each of the graph's that has one."""

    graph: Tree
    nodes: list[Tree]
    bound: Mapping[int, int]

    def dims(self, value: int) -> list[int]:
        return list(tensor_of(self.graph["xvalues"][value])["dims"])

    def scalar_type(self, value: int) -> str:
        return _SCALAR_TYPES[tensor_of(self.graph["xvalues"][value])["datatype"]]

    def inputs(self) -> list[int]:
        made = set(map(result, self.nodes))
        return [v for v in reads(*self.nodes) if v not in made and not data_keys(self.graph, v)]

    def outputs(self) -> list[int]:
        return [value for value in map(result, self.nodes) if value in self.bound]


@dataclass
class Skip:
    """Passes over the next `count` steps, unless the Bool `unless` is true."""

    count: int
    unless: int


Step = Kernel | Delegate | Skip


class Editor:
    """Change `steps` and `values`, then `save`. The program must be straight-line code."""

    def __init__(self, program: Program) -> None:
        self._program, self._plan = program, program.method()
        self.values: list[Tree] = self._plan["values"]
        self.inputs: list[int] = self._plan["inputs"]
        self.outputs: list[int] = self._plan["outputs"]
        (chain,) = self._plan["chains"]
        self.steps: list[Step] = [self._open(step["instr_args"]) for step in chain["instructions"]]

    def _open(self, call: Tree) -> Step:
        if call.get("scratch"):
            raise ValueError(f"{self._program.path} has a call with scratch memory")
        if "op_index" in call:
            operator = self._plan["operators"][call["op_index"]]
            return Kernel(f"{operator['name']}.{operator['overload']}", call["args"])
        delegate = self._plan["delegates"][call["delegate_index"]]
        graph = read_graph(self._program.delegate_data(delegate).read())
        ids = (*graph["input_ids"], *graph["output_ids"])
        bound = {i: call["args"][tensor_of(graph["xvalues"][i])["external_id"]] for i in ids}
        return Delegate(graph, graph["xnodes"], bound)

    def add(self, kind: str, **fields: Any) -> int:
        """A new value of the method, such as add("Int", int_val=1). Returns its index."""
        self.values.append({"val_type": kind, "val": fields})
        return len(self.values) - 1

    def tensor(self, index: int) -> Tree:
        tensor: Tree = self.values[index]["val"]
        return tensor

    def add_tensor(self, scalar_type: str, sizes: Sequence[int]) -> int:
        """A tensor in memory of its own, at the arena's end."""
        index = self.add(
            "Tensor",
            scalar_type=scalar_type,
            storage_offset=0,
            sizes=list(sizes),
            dim_order=list(range(len(sizes))),
            data_buffer_idx=0,
            shape_dynamism="STATIC",
        )
        arenas, tensor = self._plan["non_const_buffer_sizes"], self.tensor(index)
        start = align(arenas[1])
        high, low = divmod(start, 1 << 32)
        place = {"memory_id": 1, "memory_offset_low": low, "memory_offset_high": high}
        tensor["allocation_info"], arenas[1] = place, start + tensor_bytes(tensor)
        return index

    def view(self, base: int, sizes: Sequence[int], offset: int = 0, **fields: Any) -> Tree:
        """A tensor in the memory of another, `offset` elements in. Only a part's tensors may have
        an offset: the runtime takes none, and the linker adds it to the address."""
        tensor = copy.deepcopy(self.tensor(base))
        tensor.pop("extra_tensor_info", None)
        tensor["storage_offset"] += offset
        shape = {"sizes": list(sizes), "dim_order": list(range(len(sizes)))}
        return tensor | shape | {"data_buffer_idx": 0, "shape_dynamism": "STATIC"} | fields

    def _instructions(self, operators: dict[str, int], graphs: dict[str, int]) -> list[Tree]:
        """Fills the two tables. Equal graphs become one delegate."""
        instructions = []
        for at, step in enumerate(self.steps):
            call: Tree
            if isinstance(step, Skip):
                kind, end = "JumpFalseCall", at + 1 + step.count
                call = {"cond_value_index": step.unless, "destination_instruction": end}
            elif isinstance(step, Kernel):
                kind, index = "KernelCall", operators.setdefault(step.name, len(operators))
                call = {"op_index": index, "args": step.args}
            else:
                inputs, outputs = step.inputs(), step.outputs()
                graph = json.dumps(extract(step.graph, step.nodes, inputs, outputs))
                kind, index = "DelegateCall", graphs.setdefault(graph, len(graphs))
                call = {"delegate_index": index, "args": [step.bound[v] for v in inputs + outputs]}
            instructions.append({"instr_args_type": kind, "instr_args": call})
        return instructions

    def save(self) -> Program:
        """Replaces the program's file. Its data stays where it is, and the new graphs follow it."""
        path, tree, plan = self._program.path, self._program.tree, self._plan
        end = path.stat().st_size - self._program.data_start
        data = {0: Blob.in_file(path, self._program.data_start, end)}

        def segment(blob: Blob) -> int:
            nonlocal end
            offset = align(end)
            data[offset], end = blob, offset + blob.size
            tree["segments"].append({"offset": offset, "size": blob.size})
            return len(tree["segments"]) - 1

        operators: dict[str, int] = {}
        graphs: dict[str, int] = {}
        plan["chains"][0]["instructions"] = self._instructions(operators, graphs)
        names = (name.partition(".") for name in operators)
        plan["operators"] = [{"name": name, "overload": overload} for name, _, overload in names]
        blobs = (Blob.of(write_graph(json.loads(graph))) for graph in graphs)
        places = [{"location": "SEGMENT", "index": segment(blob)} for blob in blobs]
        plan["delegates"] = [{"id": BACKEND, "processed": at, "compile_specs": []} for at in places]
        write_program(path.with_suffix(".new"), tree, data)
        return read_program(path.with_suffix(".new").replace(path))
