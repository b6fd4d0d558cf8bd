"""LFM3: LFM2 with windows, a gate on each head, and a norm after each sublayer too."""

from dataclasses import dataclass

from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.families.lfm2 import CONV, NAMES, Lfm2
from edgemake.formats.fields import COUNT, FLAG
from edgemake.graph.builder import Value

_OWN = {"post_operator_norm": "attn_post_norm", "post_ffn_norm": "ffn_post_norm"}
_SMALL = {"layer_types": [CONV, SLIDING, FULL], "head_dim": 32, "sliding_window": 24}


@dataclass(frozen=True, kw_only=True)
class Lfm3(Lfm2):
    NAME, CLASSES, WRAPPERS = "lfm3", "Lfm3", ("lfm3_vl",)
    DEFAULTS = {
        "max_position_embeddings": 128000,
        "layer_types": None,
        "norm_eps": 1e-5,
        "sliding_window": 256,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        },
    }
    SPELLINGS = {"rms_norm_eps": "norm_eps", "norm_eps": "norm_eps"}
    HARMLESS = "(?!)"
    LAYER_TYPES, SLIDES, LOCAL_ROPE = (FULL, SLIDING, CONV), True, True
    SCHEMES = hugging_face(
        NAMES | _OWN | {f"self_attn.{name}": "g_proj" for name in ("gate_proj", "g_proj")},
        {"embedding_norm": "norm"},
    )
    TINY = {
        "plain": _SMALL | {"tie_word_embeddings": True},
        "bare": _SMALL
        | {"use_sandwich_norm": False, "use_attention_gate": False, "conv_bias": True},
    }

    conv_L_cache: int = setting(COUNT, 7)
    use_sandwich_norm: bool = setting(FLAG, True)
    use_attention_gate: bool = setting(FLAG, True)

    def block(self, x: Value, layer: int) -> Value:
        if not self.use_sandwich_norm:
            return super().block(x, layer)
        x = x + self.norm(self.mix(self.norm(x, "attn_norm"), layer), "attn_post_norm")
        return x + self.norm(self.feed_forward(self.norm(x, "ffn_norm"), layer), "ffn_post_norm")

    def mix(self, h: Value, layer: int) -> Value:
        if self.layer_type(layer) == CONV or not self.use_attention_gate:
            return super().mix(h, layer)
        gate = h.linear("g_proj", self.n_heads, sensitive=True)
        q, k, v = self.project(h)
        heads = self.attend(q, k, v, layer) * gate.heads(1).apply("sigmoid")
        return heads.flat().linear("o", self.dim)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else CONV
