"""Mistral: Llama with a sliding window."""

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Found


class Mistral(Decoder):
    NAME, CLASSES = "mistral", "Mistral"
    DEFAULTS = {"max_position_embeddings": 131072, "layer_types": None}
    WINDOW, PAIRS = 4096, True
    TINY = {"window": {"sliding_window": 48}}

    @classmethod
    def resembles(cls, found: Found) -> int:
        return 2 if found.value("sliding_window") else 0
