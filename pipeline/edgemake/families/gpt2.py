"""GPT-2: learned positions, LayerNorm, and a feed-forward layer without a gate."""

from dataclasses import dataclass
from typing import Any

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import Tensors, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import FLAG
from edgemake.formats.views import Transposed
from edgemake.graph.builder import Value
from edgemake.graph.ops import Weight
from edgemake.graph.rope import Rope

_TINY = {"intermediate_size": ..., "num_key_value_heads": ..., "rms_norm_eps": ...}


@dataclass(frozen=True, kw_only=True)
class Gpt2(Decoder):
    NAME, CLASSES = "gpt2", "GPT2"
    DEFAULTS = {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    SPELLINGS = {
        "n_embd": "dim",
        "n_inner": "hidden_dim",
        "n_layer": "n_layers",
        "n_head": "n_heads",
        "n_positions": "max_seq_len",
        "layer_norm_epsilon": "norm_eps",
    }
    NEUTRAL = {"activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")}
    HARMLESS = r"n_ctx|n_special|summary_.*|task_specific_params|reorder_and_upcast_attn"
    SLIDES, FIXED_BIASES = False, True
    SCHEMES = hugging_face(
        {
            "ln_1": "attn_norm",
            "attn.c_attn": "qkv",
            "attn.c_proj": "o",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "up",
            "mlp.c_proj": "down",
        },
        {"wte": "embedding", "wpe": "positions", "ln_f": "norm"},
        layers="h",
        prefix="transformer.",
    )
    SIZING = {**Decoder.SIZING, "positions": 2}
    TINY = {
        "plain": _TINY | {"tie_word_embeddings": True},
        "scaled-by-layer": _TINY | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96},
        "unscaled": _TINY | {"scale_attn_weights": False},
    }

    n_positions: int
    scale_attn_weights: bool = setting(FLAG, True)
    scale_attn_by_inverse_layer_idx: bool = setting(FLAG, False)

    @property
    def longest(self) -> int:
        return self.n_positions

    def embed(self, tokens: Value) -> Value:
        table = Weight("positions", (self.n_positions, self.dim), "constant")
        return super().embed(tokens).apply("add_positions", weights=(table,))

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps)

    def scoring(self, layer: int) -> tuple[float, float | None]:
        scale = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1 if self.scale_attn_by_inverse_layer_idx else 1), None

    def feed_forward(self, h: Value, layer: int) -> Value:
        return h.linear("up", self.hidden_dim).apply("gelu").linear("down", self.dim)

    @classmethod
    def restored(cls, tensors: Tensors) -> Tensors:
        """transformers stores a block's matrices as [in, out], and MLX as [out, in]."""
        fused = next((each.shape for name, each in tensors.items() if name.endswith(".qkv")), ())
        if fused[:1] > fused[1:]:
            return tensors
        turned = (name for name in tensors if name.endswith((".qkv", ".o", ".up", ".down")))
        return {**tensors, **{name: Transposed(tensors[name]) for name in turned}}

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        found.agree("max_seq_len", rows := found.usual["positions"][0])
        return super().read(found, sizes) | {"n_positions": rows}

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        return None
