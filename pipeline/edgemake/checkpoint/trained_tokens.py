"""PEFT's `trainable_token_indices`: a few rows of a table, trained in full."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.formats.stored import Tensor
from edgemake.formats.views import same_values
from edgemake.graph.spec import Floats

ROWS = ".trainable_tokens_delta"  # the rows themselves, despite the name


@dataclass(frozen=True)
class Replaced:
    """`table` with `rows` at `tokens`. Tokens straight after its end make it longer."""

    table: Tensor
    tokens: tuple[int, ...]
    rows: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (max(self.table.shape[0], max(self.tokens) + 1), *self.table.shape[1:])

    def read(self, start: int, stop: int) -> Floats:
        out = np.empty((stop - start, *self.shape[1:]), np.float32)
        if (end := min(stop, self.table.shape[0])) > start:
            out[: end - start] = self.table.read(start, end)
        for row, token in enumerate(self.tokens):
            if start <= token < stop:
                out[token - start] = self.rows.read(row, row + 1)
        return out


def with_trained_tokens(
    tensors: Mapping[str, Tensor],
    trained: Mapping[str, tuple[str, Tensor]],
    config: Mapping[str, Any],
) -> dict[str, Tensor]:
    """The tables that change. `trained` has each one's rows, with their name in the adapter."""
    tables: dict[str, Tensor] = {
        table: _replaced(tensors[table], name, rows, config.get("trainable_token_indices"))
        for table, (name, rows) in trained.items()
    }
    if tables.keys() == {"embedding"} and same_values(tensors["embedding"], tensors["classifier"]):
        tables["classifier"] = tables["embedding"]  # PEFT keeps them tied, and saves the rows once
    return tables


def _replaced(table: Tensor, name: str, rows: Tensor, tokens: Any) -> Replaced:
    if isinstance(tokens, dict):
        tokens = next((ids for key, ids in tokens.items() if name.endswith(key + ROWS)), None)
    listed = isinstance(tokens, list) and all(type(id_) is int and id_ >= 0 for id_ in tokens)
    if not (listed and tokens) or rows.shape != (len(tokens), *table.shape[1:]):
        raise refuse(
            f"the adapter's {name} is {list(rows.shape)}, which is not a row of this model for "
            "each of its trainable_token_indices",
            "use the base model and the adapter_config.json that it was trained with",
        )
    size, last = table.shape[0], max(tokens)
    if last >= size + len({token for token in tokens if token >= size}):
        raise refuse(
            f"the adapter trains token {last}, but the model has {size}, and the rows between "
            "are not saved",
            "save it with save_pretrained(DIR, save_embedding_layers=True)",
        )
    return Replaced(table, tuple(tokens), rows)
