"""A family: StableLM 2 and 3B, which are Llama with LayerNorm, and RoPE on a part of each head."""

from dataclasses import dataclass

from edgemake.extend import FLAG, Decoder, Value, setting

_TINY = {"rms_norm_eps": ..., "partial_rotary_factor": 0.25}


@dataclass(frozen=True, kw_only=True)
class StableLm(Decoder):
    NAME, CLASSES = "stablelm", "StableLm"
    DEFAULTS = {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25, "use_qkv_bias": False}
    SPELLINGS = {"layer_norm_eps": "norm_eps", "use_qkv_bias": "attention_qkv_bias"}
    NEUTRAL = {"qk_layernorm": (False,)}
    PARTIAL_ROPE, SLIDES = True, False
    TINY = {
        "biases": _TINY | {"use_qkv_bias": True},
        "parallel": _TINY | {"use_parallel_residual": True},
    }

    use_parallel_residual: bool = setting(FLAG, False)

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps)

    def block(self, x: Value, layer: int) -> Value:
        if not self.use_parallel_residual:
            return super().block(x, layer)
        h = self.norm(x, "attn_norm")
        return x + self.mix(h, layer) + self.feed_forward(h, layer)
