"""Llama 2 and 3, and the many models of their shape, such as SmolLM2 and TinyLlama."""

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Found

_SCALED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 0.5, "truncate": False}


class Llama(Decoder):
    NAME = "llama"
    DEFAULTS = {"max_position_embeddings": 2048}
    SLIDES, PAIRS, WRAPPERS = False, True, ("idefics3", "smolvlm")
    # Of SmolVLM's training, and never read.
    HARMLESS = "perceiver_config|use_resampler|pixel_shuffle_factor|qk_layer_norms|neftune_.*"
    SPECIAL_IDS = {"Llama 3": range(128000, 128256)}
    EXPORTED_AS = {
        **dict.fromkeys(("stories110m", "llama2", "llama3", "static_llama"), {}),
        "llama3_1": {"params.rope_scale_factor": 8},
        "llama3_2": {"params.rope_scale_factor": 32},
        "smollm2": {"source.uri": "hf://HuggingFaceTB/SmolLM2-135M"},
        "smollm2_360m": {"source.uri": "hf://HuggingFaceTB/SmolLM2-360M"},
    }
    TINY = {
        "plain": {},
        "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        "llama3": {"rope_parameters": _SCALED | _LLAMA3},
        "linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        "yarn": {"rope_parameters": _SCALED | {"rope_type": "yarn"}},
        "yarn-ramp": {"rope_parameters": _SCALED | _YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}},
    }

    @classmethod
    def resembles(cls, found: Found) -> int:
        return 1
