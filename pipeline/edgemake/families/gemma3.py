"""Gemma 3: norms on q and k in place of attention's soft cap, and a RoPE for the windows alone."""

from dataclasses import dataclass

from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.gemma2 import SMALL, Gemma2
from edgemake.formats.fields import COUNT

_SMALL = SMALL | {"layer_types": [SLIDING, FULL, SLIDING], "tie_word_embeddings": True}
_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Gemma2):
    NAME, CLASSES, WRAPPERS = "gemma3_text", "Gemma3(Text)?", ("gemma3",)
    DEFAULTS = {
        "layer_types": None,
        "rope_scaling": None,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "max_position_embeddings": 131072,
    }
    SPELLINGS = {"rope_local_base_freq": "local_rope_theta"}
    PATTERN, LOCAL_ROPE = 6, True
    TINY = {
        "one-key-head": _SMALL | {"num_key_value_heads": 1},
        "scaled": _SMALL | {"rope_parameters": _ROPES, "final_logit_softcapping": 3.0},
    }

    attn_logit_softcapping: float | None = None  # transformers does not apply it, so it is refused
    sliding_window_pattern: int = setting(COUNT, 6)
