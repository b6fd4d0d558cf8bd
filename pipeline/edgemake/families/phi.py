"""Phi-1.5 and Phi-2: attention and a plain feed-forward layer side by side, after one LayerNorm."""

from dataclasses import dataclass
from typing import Any

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import FLAG
from edgemake.graph.builder import Value

_ATTENTION = {"dense": "o", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}
_SMALL = {"rms_norm_eps": ...}


@dataclass(frozen=True, kw_only=True)
class Phi(Decoder):
    NAME, CLASSES, AUTO_MAP = "phi", "Phi", None
    DEFAULTS = {
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    }
    SPELLINGS = {"layer_norm_eps": "norm_eps"}
    NEUTRAL = {"hidden_act": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")}
    SLIDES, PARTIAL_ROPE, FIXED_BIASES = False, True, True
    SCHEMES = hugging_face(
        {f"self_attn.{module}": name for module, name in _ATTENTION.items()}
        | {"mlp.fc1": "up", "mlp.fc2": "down"},
        {"final_layernorm": "norm"},
    )
    TINY = {
        "plain": _SMALL | {"partial_rotary_factor": 0.4},
        "normed-heads": _SMALL | {"qk_layernorm": True, "tie_word_embeddings": True},
    }

    qk_layernorm: bool = setting(FLAG, False)

    def block(self, x: Value, layer: int) -> Value:
        h = self.norm(x, "attn_norm")
        return self.mix(h, layer) + self.feed_forward(h, layer) + x

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps)

    def feed_forward(self, h: Value, layer: int) -> Value:
        return h.linear("up", self.hidden_dim).apply("gelu").linear("down", self.dim)

    def classify(self, h: Value) -> Value:
        return h.linear("classifier", self.vocab_size, bias=True)

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        return super().read(found, sizes) | {"qk_norm": sizes["qk_layernorm"]}
