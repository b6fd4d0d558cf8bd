"""How a language model's .pte wants to be called, read from the file without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import InputError, refuse
from edgemake.formats.pte.outline import Outline, Value
from edgemake.graph.spec import DECODER
from edgemake.linker.one_call import SCHEMA, TASK

_INTEGERS = ("int64", "int32")
_FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Signature:
    chunk: int  # the most tokens in a call; without dynamic shapes, also the fewest
    dynamic: bool
    kv_cache: bool
    all_logits: bool  # a row for each token of a call, not only for the last
    context_length: int
    vocab_size: int
    tokens: Value
    position: Value | None

    @property
    def predicts_only_after(self) -> int | None:
        """The fixed number of tokens before which the program gives no logits, if it has one."""
        return None if self.dynamic or self.all_logits or self.chunk == 1 else self.chunk

    def inputs(self, tokens: Sequence[int], position: int) -> list[NDArray[Any]]:
        """The arguments of `forward`, for tokens that start at `position`."""
        found = [np.array([tokens], self.tokens.dtype)]
        if self.position is not None:
            shape = self.position.shape
            count = len(tokens) if shape and shape[-1] > 1 else 1
            places = np.arange(position, position + count, dtype=self.position.dtype)
            found.append(places.reshape((*shape[:-1], count) if shape else ()))
        return found

    def __str__(self) -> str:
        shape = f"dynamic, up to {self.chunk}" if self.dynamic else f"static, {self.chunk}"
        return (
            f"{shape} token{'s' * (self.chunk > 1)} a call, {'a' if self.kv_cache else 'no'} KV "
            f"cache, {'all' if self.all_logits else 'last'} logits, context {self.context_length}"
        )


def task_of(outline: Outline) -> str | None:
    """The task of a file that is no text model. One that is may have a get_task of its own."""
    task, is_other = outline.metadata.get(TASK), outline.method(SCHEMA) or outline.method(DECODER)
    return task if isinstance(task, str) and is_other else None


def read_signature(outline: Outline, path: Path) -> Signature:
    """Raises InputError unless `forward` takes tokens, perhaps a position, and returns logits."""
    if (task := task_of(outline)) is not None:
        message = f"{path.name} is a model for {task}, not a language model"
        fix = "name the artifact's folder, with the manifest.json that `edgemake build` wrote"
        raise refuse(message, fix, where=path)
    forward = outline.method("forward")
    if forward is None:
        names = ", ".join(m.name for m in outline.methods if m.constant is None) or "none"
        raise _unusable(path, f"It has no method named forward. Its methods are: {names}.")
    inputs, outputs = forward.inputs, forward.outputs
    if not (
        len(inputs) in (1, 2)
        and all(value.dtype in _INTEGERS and all(value.shape) for value in inputs)
        and len(inputs[0].shape) == 2
        and inputs[0].shape[0] == 1
        and (len(inputs) == 1 or inputs[1].shape[-1:] in ((), (1,), inputs[0].shape[1:]))
        and outputs
        and outputs[0].dtype in _FLOATS
        and outputs[0].shape[:-1] in ((1,), (1, 1), inputs[0].shape, inputs[0].shape[1:])
    ):
        takes, gives = (", ".join(map(str, values[:4])) for values in (inputs, outputs))
        more = f" and {len(inputs) - 4} more" if len(inputs) > 4 else ""
        raise _unusable(path, f"Its forward takes ({takes}{more}) and returns ({gives}).")
    tokens, logits = inputs[0], outputs[0]
    chunk, kv_cache = tokens.shape[1], len(inputs) == 2
    return Signature(
        chunk=chunk,
        dynamic=tokens.dynamic,
        kv_cache=kv_cache,
        all_logits=chunk > 1 and logits.shape[-2] == chunk,
        context_length=_context_length(outline, path) if kv_cache else chunk,
        vocab_size=logits.shape[-1],
        tokens=tokens,
        position=inputs[1] if kv_cache else None,
    )


def _context_length(outline: Outline, path: Path) -> int:
    metadata = outline.metadata
    for name in ("get_max_context_len", "get_max_seq_len"):
        value = metadata.get(name)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, int) and value > 0:
            return value
    raise refuse(
        f"{path.name} does not say how many positions its KV cache holds",
        "export it with a constant method get_max_context_len",
        where=path,
    )


def _unusable(path: Path, detail: str) -> InputError:
    return refuse(
        f"{path.name} is not a language model that edgemake can drive",
        "export forward(tokens [1, T]) or forward(tokens [1, T], input_pos [1]) -> logits",
        where=path,
        detail=detail,
    )
