"""LFM2 and LFM2.5: most layers mix tokens by a short, gated convolution."""

from dataclasses import dataclass
from typing import Any, ClassVar

from edgemake.errors import Problem
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, Tensors, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT, FLAG
from edgemake.formats.views import with_torch_filters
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
    DEFAULTS = {
        "max_position_embeddings": 128000,
        "layer_types": None,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    SPELLINGS = {"tie_embedding": "tie_word_embeddings", "norm_eps": "norm_eps"}
    # intermediate_size is not the width, but where a rule for it starts.
    HARMLESS = (
        r"intermediate_size|block_.*|conv_(dim.*|use_.*)|full_attn_idxs|num_heads"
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
    conv_bias: bool = setting(FLAG, False)

    def mix(self, h: Value, layer: int) -> Value:
        if self.layer_type(layer) != CONV:
            return super().mix(h, layer)
        before, after, x = h.linear("in_proj", 3 * self.dim).split(*[self.dim] * 3)
        return (after * (before * x).conv("conv", self.conv_L_cache)).linear("out_proj", self.dim)

    @classmethod
    def restored(cls, tensors: Tensors) -> Tensors:
        return with_torch_filters(tensors)

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        if "conv" in found.usual and sizes["conv_bias"] != ("conv.bias" in found.usual):
            message = (
                f"conv_bias is {str(sizes['conv_bias']).lower()}, but the tensors say otherwise"
            )
            found.problems.append(Problem(message, "correct it, with params.conv_bias"))
        return super().read(found, sizes)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return CONV if f"layers.{layer}.conv" in found.shapes else FULL
