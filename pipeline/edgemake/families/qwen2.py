"""Qwen2 and Qwen2.5: biases on q, k and v, and an optional window in the later layers."""

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Found


class Qwen2(Decoder):
    NAME, CLASSES = "qwen2", "Qwen2"
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "layer_types": None,
        "use_sliding_window": False,
        "max_window_layers": 28,
    }
    EPS, WINDOW, HALVES, FIXED_BIASES = (1e-6, 1e-6), 4096, True, True
    SPECIAL_IDS = {"Qwen": range(151643, 151669)}
    EXPORTED_AS = {
        f"qwen2_5_{size}": {"source.uri": f"hf://Qwen/Qwen2.5-{name}"}
        for size, name in {
            "0_5b": "0.5B",
            "1_5b": "1.5B",
            "coder_32b": "Coder-32B-Instruct",
        }.items()
    }
    TINY = {"window": {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}}

    @classmethod
    def resembles(cls, found: Found) -> int:
        return 4 if "q.bias" in found.usual and "o.bias" not in found.usual else 0
