"""Granite 3, and the Granite 4 models without Mamba layers or experts: Llama with four scales."""

from dataclasses import dataclass

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import NUMBER, TEXT
from edgemake.graph.builder import Value
from edgemake.graph.rope import Rope

_SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 2.0,
}
_DENSE = {"num_local_experts": 0, "shared_intermediate_size": 96, "layer_types": [FULL] * 3}


@dataclass(frozen=True, kw_only=True)
class Granite(Decoder):
    NAME, CLASSES = "granite", "Granite"
    DEFAULTS = {"max_position_embeddings": 2048}
    SLIDES = False
    TINY = {"scales": _SCALES | {"attention_bias": True, "mlp_bias": True}}

    embedding_multiplier: float = setting(NUMBER, 1.0)
    residual_multiplier: float = setting(NUMBER, 1.0)
    attention_multiplier: float = setting(NUMBER, 1.0)
    logits_scaling: float = setting(NUMBER, 1.0)

    def embed(self, tokens: Value) -> Value:
        return super().embed(tokens) * self.embedding_multiplier

    def block(self, x: Value, layer: int) -> Value:
        x = x + self.mix(self.norm(x, "attn_norm"), layer) * self.residual_multiplier
        return x + self.feed_forward(self.norm(x, "ffn_norm"), layer) * self.residual_multiplier

    def scoring(self, layer: int) -> tuple[float, float | None]:
        return self.attention_multiplier, None

    def classify(self, h: Value) -> Value:
        return super().classify(h) * (1 / self.logits_scaling)


@dataclass(frozen=True, kw_only=True)
class GraniteMoeHybrid(Granite):
    NAME, CLASSES = "granitemoehybrid", "GraniteMoeHybrid"
    DEFAULTS = {**Granite.DEFAULTS, "layer_types": None}
    SPELLINGS = {"shared_intermediate_size": "hidden_dim", "layers_block_type": "layer_types"}
    NEUTRAL = {"normalization_function": ("rmsnorm",)}
    # intermediate_size is an expert's.
    HARMLESS = (
        r"intermediate_size|mamba_.*|time_step_.*|num_experts_per_tok|.*router_.*|init_method"
    )
    LAYER_TYPES = (FULL, "attention")
    SCHEMES = hugging_face(
        {"shared_mlp.input_linear": "gate_up", "shared_mlp.output_linear": "down"}
    )
    TINY = {
        "rope": _SCALES | _DENSE | {"position_embedding_type": "rope"},
        "no-rope": _DENSE | {"position_embedding_type": "nope"},
    }

    position_embedding_type: str | None = setting(TEXT, None)

    @classmethod
    def read_layer_types(cls, found: Found) -> tuple[str, ...]:
        return (FULL,) * len(super().read_layer_types(found))

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        turns = found.value("position_embedding_type") == "rope"
        return super().read_rope(found, head_dim, local=local) if turns else None
