"""Runs a llama2.c or llama2.rs file in numpy, from nothing but its bytes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgemake.errors import refuse
from edgemake.families.common import decoder
from edgemake.formats.flat.layout import STOCK_THETA, Header
from edgemake.formats.flat.reader import FlatFile
from edgemake.graph.rope import Rope
from edgemake.graph.spec import Floats, ModelSpec
from edgemake.runtime.bin_decoder import Blas, Decoder, Runq

# Decoding reads every weight for every token, so it keeps this many bytes of them.
_KEPT_BYTES = 2**30


def pattern(header: Header, theta: float = STOCK_THETA, eps: float | None = None) -> ModelSpec:
    """The one model that the runners compute, at a header's sizes."""
    names = (
        "dim",
        "hidden_dim",
        "n_layers",
        "n_heads",
        "n_kv_heads",
        "head_dim",
        "vocab_size",
        "tied",
    )
    sizes = {name: getattr(header, name) for name in names}
    return decoder.Decoder(
        **sizes, norm_eps=eps or header.norm_eps, rope=Rope(theta, header.head_dim)
    )


class BinRunner:
    """A Runner that computes as the file's own runner does, runq.c's int8 activations included.

    `constants` is the manifest's `runtime.constants`: what the file cannot say. Without it they are
    the stock runner's. `exact_activations` leaves activations in float.
    """

    rewinds = True

    def __init__(
        self,
        path: Path,
        constants: Mapping[str, Any] | None = None,
        *,
        exact_activations: bool = False,
        threads: int | None = None,
    ) -> None:
        self.file = FlatFile(path)
        header, constants = self.file.header, constants or {}
        eps = constants.get("norm_eps") if header.variant.runner == "llama2.c" else None
        self.spec = spec = pattern(header, constants.get("rope_theta", STOCK_THETA), eps)
        self.context_length = header.seq_len
        rounds = header.variant.encoding == "q8" and not exact_activations
        self._decoder = Decoder(
            spec,
            self._read,
            turns_pairs=header.variant.turns_pairs,
            threads=threads or os.cpu_count() or 1,
        )
        self._scoring = Blas(self._read, header.group_size if rounds else 0)
        self._generating = Runq(self.file.stored_integers, header.group_size) if rounds else None
        self._kept: dict[tuple[str, int], Floats] = {}
        self._room = _KEPT_BYTES
        self._decoding = False
        self._fed = 0

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        if not len(tokens) or not 0 <= position <= self._fed:
            raise ValueError(f"cannot feed {len(tokens)} tokens at {position}, after {self._fed}")
        where = str(self.file.path)
        if position + len(tokens) > self.context_length:
            message = f"{position + len(tokens)} tokens exceed the file's {self.context_length}"
            fix = "use a shorter text, or build with a larger export.context_length"
            raise refuse(f"{message} positions", fix, where=where)
        if not 0 <= min(tokens) <= max(tokens) < self.spec.vocab_size:
            message = f"the text has ids outside this model's {self.spec.vocab_size} tokens"
            raise refuse(message, "use the model's own tokenizer", where=where)
        self._decoding = len(tokens) == 1
        self._decoder.arithmetic = (None if every else self._generating) or self._scoring
        logits = self._decoder.logits(tokens, position, every=every)
        self._fed = position + len(tokens)
        return logits

    def _read(self, name: str, rows: slice) -> Floats:
        values = self._kept.get((name, rows.start))
        if values is None:
            values = self.file.stored(name, rows)
            if self._decoding and name != "embedding" and values.nbytes <= self._room:
                self._kept[name, rows.start] = values
                self._room -= values.nbytes
        return values
