"""Gemma 2: a norm on both sides of each sublayer, soft caps, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import NUMBER
from edgemake.graph.builder import Value
from edgemake.graph.spec import Floats

NORMS = {
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
SMALL = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 24}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


@dataclass(frozen=True, kw_only=True)
class Gemma2(Decoder):
    NAME, CLASSES = "gemma2", "Gemma2"
    DEFAULTS = {
        "max_position_embeddings": 8192,
        "layer_types": None,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_activation": ("gelu_pytorch_tanh",)}
    HARMLESS = r"hidden_act|sliding_window_size"
    SCHEMES = hugging_face(NORMS)
    PATTERN: ClassVar[int] = 2  # every so many layers, one has no window
    TINY = {
        "caps": SMALL | _CAPS | {"tie_word_embeddings": True},
        "no-caps": SMALL | dict.fromkeys(_CAPS) | {"attention_bias": True},
    }

    query_pre_attn_scalar: float = setting(NUMBER, 256)
    attn_logit_softcapping: float | None = setting(NUMBER, None)
    final_logit_softcapping: float | None = setting(NUMBER, None)

    def embed(self, tokens: Value) -> Value:
        return super().embed(tokens) * float(self.dim**0.5)

    def block(self, x: Value, layer: int) -> Value:
        x = x + self.norm(self.mix(self.norm(x, "attn_norm"), layer), "attn_post_norm")
        return x + self.norm(self.feed_forward(self.norm(x, "ffn_norm"), layer), "ffn_post_norm")

    def scoring(self, layer: int) -> tuple[float, float | None]:
        return self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping

    def feed_forward(self, h: Value, layer: int) -> Value:
        gate, up = (h.linear(name, self.hidden_width(layer)) for name in ("gate", "up"))
        return (gate.apply("gelu") * up).linear("down", self.dim)

    def hidden_width(self, layer: int) -> int:
        return self.hidden_dim

    def classify(self, h: Value) -> Value:
        return super().classify(h).soft_cap(self.final_logit_softcapping)

    def converted(self, name: str, values: Floats) -> Floats:
        """A norm's gain is stored less one."""
        return values + 1 if self.weights[name].role == "norm" else values

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return SLIDING if (layer + 1) % found.value("sliding_window_pattern", cls.PATTERN) else FULL
