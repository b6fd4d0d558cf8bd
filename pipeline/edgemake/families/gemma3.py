"""Gemma 3: norms on q and k in place of attention's soft cap, and a RoPE for the windows alone.

EmbeddingGemma is this with attention in both directions.
"""

from dataclasses import dataclass

from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.stated import Found
from edgemake.families.gemma2 import SMALL, Gemma2
from edgemake.formats.fields import COUNT, FLAG
from edgemake.graph.builder import Value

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
    use_bidirectional_attention: bool = setting(FLAG, False)

    def embed(self, tokens: Value) -> Value:
        x, b = super().embed(tokens), tokens.builder
        if self.use_bidirectional_attention:
            b.output("padding", b.input("attention_mask").apply("padding", shape=(1,)))
        return x

    def attend(self, q: Value, k: Value, v: Value, layer: int) -> Value:
        if not self.use_bidirectional_attention:
            return super().attend(q, k, v, layer)
        q, k = self.turn(self.head_norm(q, "q_norm"), self.head_norm(k, "k_norm"), layer)
        padding, (scale, _) = q.builder.input("padding", 1), self.scoring(layer)
        return q.apply("full_attention", k, v, padding, value=scale, window=self.window(layer))

    @classmethod
    def read_windows(cls, found: Found, types: tuple[str, ...]) -> tuple[int | None, ...]:
        """In both directions, half of the window lies on each side of a token."""
        windows, name = super().read_windows(found, types), "use_bidirectional_attention"
        if not found.value(name):
            return windows
        if not found.value("pooling"):
            fix = "set params.pooling, or name a folder with sentence-transformers' modules.json"
            found.object_to(name, ", so this model can only embed", fix)
        return tuple(window and window // 2 + 1 for window in windows)
