"""Drives any language model's .pte in the real runtime, whatever its signature."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.formats.pte.outline import Outline, read_outline
from edgemake.graph.spec import Floats
from edgemake.runtime.native import load_program, native_output, runtime
from edgemake.runtime.signature import read_signature


def missing_backends(backends: Sequence[str]) -> list[str]:
    registered = runtime()._get_registered_backend_names()
    return [name for name in backends if name not in registered]


def can_rewind(outline: Outline) -> bool:
    # Other exporters' files do not say, but these operators give them away.
    called = " ".join(name for method in outline.methods for name in method.operators)
    recurrent = re.search("gated_delta_rule|update_cache_with_indices|convolution", called)
    return bool(outline.metadata.get("can_rewind", not recurrent))


def _floats(output: Any) -> Floats:
    """The runtime gives torch's tensors or its own. numpy reads either, unless it is bfloat16."""
    if str(output.dtype).endswith("bfloat16"):
        import torch

        output = torch.from_dlpack(output).float()
    return np.from_dlpack(output).astype(np.float32, copy=False)


class PteRunner:
    """A `Runner`. A model.ptd beside the program is loaded with it."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        outline = read_outline(path)
        self.path = path
        self.signature = read_signature(outline, path)
        self.metadata = outline.metadata
        self.backends = outline.backends
        self.rewinds = can_rewind(outline)
        if threads and threads != runtime()._threadpool_get_thread_count():
            with native_output():
                runtime()._unsafe_reset_threadpool(threads)
        self._module = load_program(path)
        self._history: list[int] = []

    @property
    def context_length(self) -> int:
        return self.signature.context_length

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        end = position + len(tokens)
        if not len(tokens) or position > len(self._history) or end > self.context_length:
            raise ValueError(
                f"positions {position} to {end} do not follow the {len(self._history)} "
                f"tokens fed, in a context of {self.context_length}"
            )
        if not 0 <= min(tokens) <= max(tokens) < self.signature.vocab_size:
            raise refuse(
                f"the text has token {max(tokens)}, outside the model's "
                f"{self.signature.vocab_size} tokens",
                "use the tokenizer that the model was trained with",
                where=self.path,
            )
        behind = not self.rewinds and 0 < position < len(self._history)
        self._history[position:] = map(int, tokens)
        if behind:
            for start in range(0, position, self.signature.chunk):
                self._logits(start, min(start + self.signature.chunk, position))
        form = self.signature
        step = 1 if every and not form.all_logits else form.chunk
        if not form.kv_cache and not every:
            position = end - 1  # one call reads the whole history anyway
        rows = []
        for start in range(position, end, step):
            logits = self._logits(start, min(start + step, end))
            if every or start + step >= end:
                rows.append(logits if every or len(logits) == 1 else logits[-1:].copy())
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def _logits(self, start: int, end: int) -> Floats:
        """Rows for positions `start` to `end`, or for the last alone if the program gives one."""
        form = self.signature
        first = start if form.kv_cache else 0
        if not form.dynamic:
            # A static call is filled up: with later positions, which attention hides and the
            # next call overwrites, or else by feeding earlier tokens again.
            room = self.context_length if form.all_logits else end
            first = min(first, room - form.chunk)
            if first < 0:
                raise refuse(
                    f"{self.path.name} takes exactly {form.chunk} tokens and returns only "
                    f"the last logits, so it cannot predict after {end}",
                    "export it with dynamic shapes, one token a call, or all logits",
                    where=self.path,
                )
        tokens = self._history[first:end]
        if not form.dynamic:
            tokens += [0] * (form.chunk - len(tokens))
        logits = self._call(tokens, first)
        return logits[start - first : end - first] if form.all_logits else logits

    def _call(self, tokens: list[int], position: int) -> Floats:
        form = self.signature
        inputs = form.inputs(tokens, position)
        return _floats(self._module.forward(inputs)[0]).reshape(-1, form.vocab_size)
