"""The compile stage: ExecuTorch lowers one part, with stand-in weights."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgemake.backends.traced.lower import lower
from edgemake.backends.traced.modules import DTYPES, Supply, make_module
from edgemake.backends.traced.params import Lowering, PartCompile, with_few_tokens
from edgemake.backends.traced.parts import Block, Head, Part
from edgemake.engine.task import Job
from edgemake.formats.pte.program import Program, read_program
from edgemake.formats.quantized import Quantized, pack4
from edgemake.graph.layout import Format
from edgemake.linker.decode_path import branch_attention, branch_block
from edgemake.linker.dynamic_tokens import TRACED, stretch
from edgemake.linker.editor import Editor
from edgemake.linker.encodings import encode, encodings
from edgemake.linker.sharing import cut_shared


class StandIns:
    """Distinct tensors that can be found again by their hashes.

    Only the first rows are random. The rest is untouched zeros, which cost no memory.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}
        self._packed: set[str] = set()

    def make(self, name: str, shape: tuple[int, ...], form: Format | None) -> Any:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        values = np.zeros(shape, np.int8 if form else np.float32)
        top = values[:32]
        if form is None:
            top[...] = random.integers(128, 256, top.shape) / 128  # exact in every float type
            self._arrays[name] = values
            return values
        top[...] = random.integers(*form.limits, top.shape, endpoint=True)
        scale = np.ones((shape[0], form.groups(shape[1])), np.float32)
        scale[:32] = random.integers(128, 256, scale[:32].shape) / 128
        self._arrays |= {f"{name}:q": values, f"{name}:scale": scale}
        if form.bits == 4:
            self._packed.add(f"{name}:q")
        return Quantized(values, scale)

    def raw(self, key: str, rows: slice = slice(None)) -> NDArray[Any]:
        values = self._arrays[key][rows]
        return pack4(values, 8) if key in self._packed else values

    def find_in(self, program: Program, dtype: str) -> dict[str, Any]:
        """For each stand-in's hash in the program: its tensor, shape and encoding."""
        blobs = [*program.tensor_data.values(), *program.named_data.values()]
        held, sizes = {blob.digest for blob in blobs}, {blob.size for blob in blobs}
        slots = {}
        for key, array in self._arrays.items():
            shape = (len(array), *self.raw(key, slice(1)).shape[1:])
            for encoding in encodings(key, dtype):
                blob = encode(self, key, shape, encoding)
                if blob.size in sizes and blob.digest in held:
                    slots[blob.digest] = {"tensor": key, "shape": shape, "encoding": encoding}
                    break
            else:
                raise RuntimeError(f"the compiler stored {key} in a form that cannot be linked")
        return slots


def example_inputs(part: Part, lowering: Lowering) -> list[tuple[Tensor, int | None]]:
    """Inputs, each with the axis that counts tokens."""
    count, dtype = min(lowering.most_tokens, TRACED), DTYPES[lowering.dtype]
    position = (torch.zeros(1, dtype=torch.int64), None)
    if isinstance(part, Head):
        return [(torch.zeros(1, count, dtype=torch.int64), 1), position]
    if not isinstance(part, Block):
        return [(torch.zeros(1, count, part.classifier.columns, dtype=dtype), 1)]
    x = torch.zeros(1, count, part.linears[0].columns, dtype=dtype)
    rope = [(torch.zeros(1, count, 1, part.head_dim, dtype=dtype), 1) for _ in range(2)]
    mask = torch.zeros(count, part.context, dtype=torch.float32 if lowering.xnnpack else dtype)
    return [(x, 1), position, *rope, *([(mask, 0)] if part.masked else [])]


def lower_to(
    job: Job[Any],
    module: nn.Module,
    example: Sequence[tuple[Tensor, int | None]],
    constants: Mapping[str, Any] | None = None,
) -> Program:
    lowering: Lowering = job.params.lowering
    path = job.out / ("part.pte" if constants is None else "model.pte")
    lower(module, example, lowering, constants, path)
    program = read_program(path)
    operators = {operator["name"] for operator in program.method()["operators"]}
    if lowering.xnnpack and (missed := operators & {"aten::mm", "aten::addmm", "aten::linear"}):
        raise RuntimeError(f"XNNPACK did not take every linear layer: {sorted(missed)} remain")
    return program


def compile_part(job: Job[PartCompile]) -> dict[str, Any]:
    lowering, stand_ins = job.params.lowering, StandIns()
    part, vocab_size = with_few_tokens(job.params.part, lowering.most_tokens)
    # Only the head's code reads the token count, so the others need no symbolic shapes.
    stretched = lowering.xnnpack and lowering.most_tokens >= TRACED and not isinstance(part, Head)
    static = stretched or (lowering.xnnpack and lowering.most_tokens == 1)
    supply = Supply(stand_ins.make, DTYPES[lowering.dtype], lowering.xnnpack, joined=static)
    example = [(x, None if stretched else axis) for x, axis in example_inputs(part, lowering)]
    program = lower_to(job, make_module(supply, part), example)
    slots = stand_ins.find_in(program, lowering.dtype)
    tuned = lowering.decode_path and isinstance(part, Block)
    if stretched or tuned:
        editor = Editor(program)
        if tuned and static:
            cut_shared(editor, slots)
        if stretched:
            stretch(editor, lowering.most_tokens)
        if tuned and static:
            branch_block(editor, slots)
        elif tuned:
            branch_attention(editor)
        editor.save()
    return {"slots": slots, "vocab_size": vocab_size}
