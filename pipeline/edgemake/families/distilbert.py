"""DistilBERT: BERT without token types, and with a ReLU in a text's head."""

from dataclasses import dataclass

from edgemake.families.common.encoder import ACTIVATION, Encoder
from edgemake.families.common.family import setting
from edgemake.families.common.naming import Scheme
from edgemake.graph.builder import Value

_OUTER = {
    "embeddings.word_embeddings": "embedding",
    "embeddings.position_embeddings": "positions",
    "embeddings.LayerNorm": "embedding_norm",
    "pre_classifier": "pooler",
    "classifier": "score",
}
_BLOCK = {
    **{f"attention.{name}_lin": name for name in "qkv"},
    **{"attention.out_lin": "o", "sa_layer_norm": "attn_norm"},
    **{"ffn.lin1": "up", "ffn.lin2": "down", "output_layer_norm": "ffn_norm"},
}


@dataclass(frozen=True, kw_only=True)
class DistilBert(Encoder):
    NAME, CLASSES = "distilbert", "DistilBert"
    DEFAULTS = {"n_heads": 12}
    SPELLINGS = {name: name for name in ("dim", "hidden_dim", "n_layers", "n_heads")}
    # Its norms' epsilon is fixed, and sinusoidal positions are stored like learned ones.
    HARMLESS = f"{Encoder.HARMLESS}|sinusoidal_pos_embds|intermediate_size|hidden_act|.*_norm_eps"
    SCHEMES = (Scheme("transformer.layer", _OUTER, _BLOCK, prefix="distilbert."),)
    DROPPED = r"(distilbert\.)?embeddings\.position_ids|vocab_.*"
    TINY = {"plain": {"hidden_dim": 128}, "relu": {"hidden_dim": 96, "activation": "relu"}}

    activation: str = setting(ACTIVATION, "exact_gelu")

    def before_score(self, x: Value) -> Value:
        pooled = self.head == "sequence"
        return (
            x.linear("pooler", self.dim, role="constant", bias=True).apply("relu") if pooled else x
        )
