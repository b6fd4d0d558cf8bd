"""BERT, and the models that keep its form: MiniLM, E5, BGE, GTE."""

from dataclasses import dataclass

from edgemake.families.common.encoder import Encoder
from edgemake.families.common.naming import Scheme


@dataclass(frozen=True, kw_only=True)
class Bert(Encoder):
    NAME, CLASSES = "bert", "Bert"
    SCHEMES = (
        Scheme(
            "encoder.layer",
            {
                "embeddings.word_embeddings": "embedding",
                "embeddings.position_embeddings": "positions",
                "embeddings.token_type_embeddings": "types",
                "embeddings.LayerNorm": "embedding_norm",
                "pooler.dense": "pooler",
                "classifier": "score",
            },
            {
                "attention.self.query": "q",
                "attention.self.key": "k",
                "attention.self.value": "v",
                "attention.output.dense": "o",
                "attention.output.LayerNorm": "attn_norm",
                "intermediate.dense": "up",
                "output.dense": "down",
                "output.LayerNorm": "ffn_norm",
            },
            prefix="bert.",
        ),
    )
    SIZING = {**Encoder.SIZING, "types": 2}
    TINY = {"plain": {}, "tanh": {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}}
    DROPPED = r"(bert\.)?embeddings\.(position|token_type)_ids|cls\..*"
