"""Qwen3.5 without experts: gated delta-rule layers, and attention whose output is gated."""

from dataclasses import dataclass

import numpy as np

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, Tensors, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT
from edgemake.formats.views import mapped, with_torch_filters
from edgemake.graph.builder import Value
from edgemake.graph.spec import Floats

_LINEAR = "linear_attention"
_OWN = (
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_b",
    "in_proj_a",
    "out_proj",
    "conv1d",
    "A_log",
    "dt_bias",
)
_SMALL = {
    "head_dim": 32,
    "layer_types": [_LINEAR, FULL, _LINEAR],
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
}


def _is_less_one(name: str) -> bool:
    return name.endswith("norm") and not name.endswith("gated_norm")


@dataclass(frozen=True, kw_only=True)
class Qwen3_5(Decoder):
    NAME, CLASSES, WRAPPERS = "qwen3_5_text", "Qwen3_5(Text)?", ("qwen3_5",)
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "layer_types": None,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25,
    }
    NEUTRAL = {"attn_output_gate": (True,), "mlp_only_layers": ()}
    # A text's three positions are equal, so M-RoPE is plain RoPE.
    HARMLESS = r"rope\.mrope_.*|mtp_.*|mamba_ssm_dtype|full_attention_interval"
    LAYER_TYPES, SLIDES, PARTIAL_ROPE = (FULL, _LINEAR), False, True
    SCHEMES = hugging_face(
        {f"linear_attn.{name}": name for name in _OWN} | {"linear_attn.norm": "gated_norm"},
        bare=("A_log", "dt_bias"),
    )
    TINY = {
        "equal-heads": _SMALL | {"linear_num_value_heads": 2, "linear_value_head_dim": 16},
        "more-value-heads": _SMALL
        | {"linear_num_value_heads": 4, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 3},
    }

    linear_conv_kernel_dim: int = setting(COUNT, 4)
    linear_key_head_dim: int = setting(COUNT, 128)
    linear_value_head_dim: int = setting(COUNT, 128)
    linear_num_key_heads: int = setting(COUNT, 16)
    linear_num_value_heads: int = setting(COUNT, 32)

    def mix(self, h: Value, layer: int) -> Value:
        if self.layer_type(layer) == _LINEAR:
            return self.delta(h)
        width = self.head_dim
        both = h.linear("q", self.n_heads * 2 * width)
        k, v = (h.linear(name, self.n_kv_heads * width) for name in "kv")
        q, gate = both.heads(2 * width).split(width, width)
        heads = self.attend(q, k.heads(width), v.heads(width), layer)
        return (heads * gate.apply("sigmoid")).flat().linear("o", self.dim)

    def delta(self, h: Value) -> Value:
        key, value, heads = (
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_num_value_heads,
        )
        sizes = [self.linear_num_key_heads * key] * 2 + [heads * value]
        mixed, gate = h.linear("in_proj_qkv", sum(sizes)), h.linear("in_proj_z", sizes[2])
        rate, step = (h.linear(name, heads, sensitive=True) for name in ("in_proj_b", "in_proj_a"))
        q, k, v = mixed.conv("conv1d", self.linear_conv_kernel_dim).apply("silu").split(*sizes)
        # A vector of length 1 is an RMS-normed one over the root of its width; q gets that twice.
        q, k = (x.heads(key).norm(None, 1e-6 / key) for x in (q, k))
        q, k, v = q * (1 / key), k * float(key**-0.5), v.heads(value)
        log_decay = step.bias("dt_bias").apply("softplus").gain("A_log", heads)
        y = q.apply("delta_rule", k, v, log_decay, rate.apply("sigmoid"), shape=v.shape)
        gated = self.norm(y, "gated_norm") * gate.heads(value).apply("silu")
        return gated.flat().linear("out_proj", self.dim)

    def converted(self, name: str, values: Floats) -> Floats:
        if name.endswith("A_log"):
            return (-np.exp(values.astype(np.float64))).astype(np.float32)
        return values + 1 if _is_less_one(name) else values

    @classmethod
    def restored(cls, tensors: Tensors) -> Tensors:
        """Where MLX turns the filters, it also adds the one to each norm's gain."""
        if (found := with_torch_filters(tensors)) != tensors:
            for name in filter(_is_less_one, tensors):
                found[name] = mapped(tensors[name], tensors[name].shape, lambda gain: gain - 1)
        return found

    @classmethod
    def attention_rows(cls, found: Found) -> tuple[int, int, int | None]:
        with_gates, keys, width = super().attention_rows(found)
        return with_gates // 2, keys, width

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return _LINEAR if f"layers.{layer}.conv1d" in found.shapes else FULL
