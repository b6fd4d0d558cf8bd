"""A llama2.c or llama2.rs file as a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgemake.errors import InputError, refuse
from edgemake.formats.flat.reader import FlatFile
from edgemake.formats.flat.tokenizer import BOS, EOS
from edgemake.formats.quantized import Quantized
from edgemake.formats.stored import Contents, Tensor
from edgemake.graph.spec import Floats

# FlatFile gives q and k in Hugging Face's order, so its tensors take Hugging Face's names.
_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "classifier": "lm_head",
    "attn_norm": "model.{}.input_layernorm",
    "ffn_norm": "model.{}.post_attention_layernorm",
    **{kind: f"model.{{}}.self_attn.{kind}_proj" for kind in ("q", "k", "v", "o")},
    **{kind: f"model.{{}}.mlp.{kind}_proj" for kind in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class _FloatTensor:
    file: FlatFile
    name: str
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Floats:
        values = self.file.read(self.name, slice(start, stop))
        self._check_finite(values)
        return values

    def _check_finite(self, values: Floats) -> None:
        if not np.isfinite(values).all():
            message = f"{self.name} in {self.file.path.name} holds NaN or an infinite value"
            raise refuse(message, "export the file again from its checkpoint")


class _QuantizedTensor(_FloatTensor):
    def quantized(self, start: int, stop: int) -> Quantized:
        matrix = self.file.quantized(self.name, slice(start, stop))
        self._check_finite(matrix.scale)
        return matrix


def read_flat_file(name: str, path: Path) -> Contents:
    """A theta or an epsilon that the file lacks is left unstated, so its default is announced."""
    try:
        file = FlatFile(path)
    except InputError as error:
        # `path` may be a blob in a cache, which the user knows as `name`.
        named = (replace(p, message=p.message.replace(path.name, name, 1)) for p in error.problems)
        raise InputError(*named) from None
    header = file.header
    tensors: dict[str, Tensor] = {}
    for record in header.records():
        if record.kind in _NAMES:
            stored_name = _NAMES[record.kind].format(record.name.rpartition(".")[0]) + ".weight"
            kind = _FloatTensor if record.encoding == "f32" else _QuantizedTensor
            tensors[stored_name] = kind(file, record.name, record.shape)
    params = {
        "n_heads": header.n_heads,
        "n_kv_heads": header.n_kv_heads,
        "norm_eps": header.norm_eps if header.variant.runner == "llama2.rs" else None,
        "rope_theta": file.table_theta(),
        "max_seq_len": header.seq_len,
        "bos_id": BOS,
        "eos_ids": [EOS],
    }
    return Contents(tensors, {key: value for key, value in params.items() if value is not None})
