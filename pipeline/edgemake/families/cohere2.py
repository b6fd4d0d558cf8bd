"""Cohere 2 (Command R7B): two sublayers side by side, and RoPE only in the layers with a window."""

from dataclasses import dataclass

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, SLIDING, Tensors, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT, NUMBER
from edgemake.graph.builder import Value
from edgemake.graph.rope import Rope

_SMALL = {"rms_norm_eps": ..., "sliding_window": 24, "logit_scale": 0.5}


@dataclass(frozen=True, kw_only=True)
class Cohere2(Decoder):
    NAME, CLASSES = "cohere2", "Cohere2"
    DEFAULTS = {
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "layer_types": None,
    }
    SPELLINGS = {"layer_norm_eps": "norm_eps"}
    HARMLESS = (  # of its training, and never read
        r"order_of_interleaved_layers|position_embedding_type|rotary_pct|layer_switch"
        r"|use_(embedding_sharing|gated_activation|parallel_block|parallel_embedding)"
    )
    SCHEMES = hugging_face({})
    TINY = {
        "plain": _SMALL | {"num_hidden_layers": 4, "tie_word_embeddings": True},
        "biases": _SMALL | {"attention_bias": True, "layer_types": [FULL, SLIDING, FULL]},
    }

    logit_scale: float = setting(NUMBER, 0.0625)
    sliding_window_pattern: int = setting(COUNT, 4)

    def block(self, x: Value, layer: int) -> Value:
        h = self.norm(x, "attn_norm")
        return x + self.mix(h, layer) + self.feed_forward(h, layer)

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps, bias=False)

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope if self.layer_type(layer) == SLIDING else None

    def classify(self, h: Value) -> Value:
        return super().classify(h) * self.logit_scale

    def arranged(self, tensors: Tensors) -> Tensors:
        """Its RoPE turns neighbouring channels together, in transformers and so in an adapter."""
        return self.in_halves(tensors)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return SLIDING if (layer + 1) % found.value("sliding_window_pattern", 4) else FULL
