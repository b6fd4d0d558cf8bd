"""Qwen3: a norm on each head of q and k."""

from edgemake.families.common.stated import Found
from edgemake.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    NAME, CLASSES = "qwen3", "Qwen3"
    FIXED_BIASES = False
    EXPORTED_AS = {
        f"qwen3_{size.replace('.', '_')}b": {"source.uri": f"hf://Qwen/Qwen3-{size}B"}
        for size in ("0.6", "1.7", "4")
    }
    TINY = {"wide-heads": {"head_dim": 32}}

    @classmethod
    def resembles(cls, found: Found) -> int:
        return 5 if "q_norm" in found.usual else 0
