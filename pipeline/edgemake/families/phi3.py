"""Phi-3 and Phi-4-mini: fused matrices, RoPE on a part of each head, and LongRoPE."""

from dataclasses import replace

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Found
from edgemake.graph.rope import Rope

_PHI4 = {
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}


class Phi3(Decoder):
    NAME, CLASSES = "phi3", "Phi3"
    DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    EPS = (1e-5, 1e-5)
    AUTO_MAP = None
    PARTIAL_ROPE = HALVES = FIXED_BIASES = True
    EXPORTED_AS = {"phi_4_mini": {"source.uri": "hf://microsoft/Phi-4-mini-instruct"}}
    TINY = {
        "window": {"sliding_window": 48},
        "short-factors": _PHI4 | {"original_max_position_embeddings": 1024},
        "long-factors": _PHI4 | {"original_max_position_embeddings": 128},
    }

    @classmethod
    def resembles(cls, found: Found) -> int:
        return 3 if found.stored.fused else 0

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        if found.value("rope_type") in ("su", "yarn"):  # its first names for longrope
            renamed = replace(found.stated["rope_type"], value="longrope")
            found = replace(found, stated=found.stated | {"rope_type": renamed})
        return super().read_rope(found, head_dim, local=local)
