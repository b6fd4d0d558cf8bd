"""LFM2 and LFM2.5: most layers mix tokens by a short, gated convolution."""

from dataclasses import dataclass
from typing import ClassVar

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT
from edgemake.graph.builder import Value

CONV = "conv"
NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "conv.in_proj": "in_proj",
    "conv.conv": "conv",
    "conv.out_proj": "out_proj",
    "feed_forward.w1": "gate",
    "feed_forward.w3": "up",
    "feed_forward.w2": "down",
}
_ATTENTION = {"out_proj": "o", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}
_SMALL = {"layer_types": [CONV, FULL, CONV], "rms_norm_eps": ..., "block_multiple_of": 32}


@dataclass(frozen=True, kw_only=True)
class Lfm2(Decoder):
    NAME, CLASSES, WRAPPERS = "lfm2", "Lfm2", ("lfm2_vl",)
    DEFAULTS = {"norm_eps": 1e-5, "rope_theta": 1e6}
    SPELLINGS = {"tie_embedding": "tie_word_embeddings"}
    # intermediate_size is not the width, but where a rule for it starts.
    HARMLESS = (
        r"intermediate_size|block_.*|conv_(bias|dim.*|use_.*)|full_attn_idxs|num_heads"
        r"|use_pos_enc|theta"
    )
    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, CONV)
    SLIDES = False
    SCHEMES = hugging_face(
        NAMES | {f"self_attn.{module}": name for module, name in _ATTENTION.items()},
        {"embedding_norm": "norm"},
    )
    TINY = {
        "plain": _SMALL | {"tie_word_embeddings": True},
        "biased": _SMALL
        | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
    }

    conv_L_cache: int = setting(COUNT, 3)

    def mix(self, h: Value, layer: int) -> Value:
        if self.layer_type(layer) != CONV:
            return super().mix(h, layer)
        before, after, x = h.linear("in_proj", 3 * self.dim).split(*[self.dim] * 3)
        return (after * (before * x).conv("conv", self.conv_L_cache)).linear("out_proj", self.dim)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return CONV if f"layers.{layer}.conv" in found.shapes else FULL
