"""MPNet: RoBERTa's positions, and a learned bias on each score by the distance of its tokens."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.family import Tensors
from edgemake.families.common.stated import ONE_MODEL, Found
from edgemake.families.roberta import Roberta
from edgemake.formats.views import mapped
from edgemake.graph.builder import Value
from edgemake.graph.ops import Weight

(_ROBERTA,) = Roberta.SCHEMES
_OUTER = {**_ROBERTA.outer, "encoder.relative_attention_bias": "distances"}
_BLOCK = {
    **{f"attention.attn.{name}": name for name in "qkvo"},
    **{"attention.LayerNorm": "attn_norm", "output.LayerNorm": "ffn_norm"},
    **{"intermediate.dense": "up", "output.dense": "down"},
}
_REACH, _BUCKETS = 128, 32  # transformers' own, whatever the config says


def _bucket(after: int) -> int:
    """Half are for keys after the query. Up to 8 a distance has its own, then two a doubling."""
    far = min(8 + (after**2 // 64).bit_length() - 1, 15)
    return _BUCKETS // 2 * (after > 0) + (abs(after) if abs(after) < 8 else far)


@dataclass(frozen=True, kw_only=True)
class MpNet(Encoder):
    NAME, CLASSES = "mpnet", "MPNet"
    HARMLESS = f"{Encoder.HARMLESS}|relative_attention_num_buckets"
    SCHEMES = (replace(_ROBERTA, outer=_OUTER, block=_BLOCK, prefix="mpnet."),)
    DROPPED = r"(mpnet\.)?(embeddings\.position_ids|pooler\..*)|lm_head\..*"
    SIZING = {**Encoder.SIZING, "distances": 2}
    TINY = {"plain": {}}

    @property
    def first_position(self) -> int:
        return 2

    def attend(self, q: Value, k: Value, v: Value, padding: Value, **more: Any) -> Value:
        table = Weight("distances", (2 * _REACH + 1, self.n_heads), "constant")
        return super().attend(q, k, v, padding, weights=(table,))

    def arranged(self, tensors: Tensors) -> Tensors:
        """Every layer gets the one table, with a row for each distance."""
        found, rows = dict(super().arranged(tensors)), [*map(_bucket, range(-_REACH, _REACH + 1))]
        table = mapped(
            found.pop("distances"), (len(rows), self.n_heads), lambda x: np.take(x, rows, 0)
        )
        return found | {f"layers.{layer}.distances": table for layer in range(self.n_layers)}

    @classmethod
    def read(cls, found: Found, fields: dict[str, Any]) -> dict[str, Any]:
        buckets, heads = found.usual["distances"]
        if buckets < _BUCKETS or heads != fields["n_heads"]:
            message = f"relative_attention_bias lacks {_BUCKETS} rows of {fields['n_heads']} heads"
            raise refuse(message, ONE_MODEL)
        return fields
