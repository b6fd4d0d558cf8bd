"""ModernBERT: a pre-norm encoder with RoPE, a gated feed-forward layer, and windows."""

from dataclasses import dataclass
from typing import Any

from edgemake.families.common import fields as shared
from edgemake.families.common.encoder import ACTIVATION, Encoder
from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.naming import Scheme
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT, FLAG, one_of
from edgemake.graph.builder import Value
from edgemake.graph.rope import Rope

_OUTER = {
    **{"embeddings.tok_embeddings": "embedding", "embeddings.norm": "embedding_norm"},
    **{"final_norm": "norm", "head.dense": "pooler", "head.norm": "pooler_norm"},
    "classifier": "score",
}
_BLOCK = {
    **{"attn_norm": "attn_norm", "attn.Wqkv": "qkv", "attn.Wo": "o"},
    **{"mlp_norm": "ffn_norm", "mlp.Wi": "gate_up", "mlp.Wo": "down"},
}
_IN_ROPE = [name for key, name in shared.SPELLINGS.items() if key.startswith("rope.")]
_SMALL = {"local_attention": 24, "pad_token_id": 0} | dict.fromkeys(
    f"{name}_token_id" for name in ("bos", "eos", "cls", "sep")
)
_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


@dataclass(frozen=True, kw_only=True)
class ModernBert(Encoder):
    NAME, CLASSES, LOCAL_ROPE = "modernbert", "ModernBert", True
    FIELDS = (*Encoder.FIELDS, *_IN_ROPE, "layer_types")
    DEFAULTS = {
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "layer_types": None,
        "rope_scaling": None,
    }
    SPELLINGS = {"norm_eps": "norm_eps", "global_rope_theta": "rope_theta"}
    NEUTRAL = {"sliding_window": ()}
    HARMLESS = (
        f"{Encoder.HARMLESS}|rope_theta|layer_norm_eps|position_embedding_type|decoder_bias"
        r"|sparse_pred.*|deterministic_flash_attn|initializer_.*|reference_compile|repad_.*"
    )
    SCHEMES, DROPPED = (Scheme("layers", _OUTER, _BLOCK, prefix="model."),), r"decoder\..*"
    SIZING = {"embedding": 2, "up": 2, "norm": 1}
    TINY = {"plain": _SMALL, "biases": _SMALL | _BIASES | {"global_attn_every_n_layers": 2}}

    activation: str = setting(ACTIVATION, "exact_gelu", "hidden_activation")
    classifier_activation: str = setting(ACTIVATION, "exact_gelu")
    classifier_pooling: str = setting(one_of({"cls": "cls", "mean": "mean"}), "cls")
    norm_bias: bool = setting(FLAG, False)
    attention_bias: bool = setting(FLAG, False)
    mlp_bias: bool = setting(FLAG, False)
    classifier_bias: bool = setting(FLAG, False)
    local_attention: int = setting(COUNT, 128)  # half of it lies on each side of a token
    global_attn_every_n_layers: int = setting(COUNT, 3)
    layer_types: tuple[str, ...]
    rope: Rope | None
    local_rope: Rope | None

    def block(self, x: Value, padding: Value, layer: int) -> Value:
        local, bias = self.layer_types[layer] == SLIDING, self.attention_bias
        rope, window = (
            (self.local_rope, self.local_attention // 2 + 1) if local else (self.rope, None)
        )
        h = self.norm(x, "attn_norm") if layer else x  # the embedding's norm serves the first
        products = [h.linear(name, self.dim, bias=bias) for name in "qkv"]
        q, k, v = (each.heads(self.dim // self.n_heads) for each in products)
        mixed = self.attend(q.rope(rope), k.rope(rope), v, padding, window=window)
        h = self.norm(x := x + mixed.flat().linear("o", self.dim, bias=bias), "ffn_norm")
        gate, up = (h.linear(name, self.hidden_dim, bias=self.mlp_bias) for name in ("gate", "up"))
        return x + (gate.apply(self.activation) * up).linear("down", self.dim, bias=self.mlp_bias)

    def norm(self, x: Value, name: str) -> Value:
        return x.layer_norm(name, self.norm_eps, bias=self.norm_bias)

    def last_states(self, x: Value) -> Value:
        return self.norm(x, "norm")

    def before_score(self, x: Value) -> Value:
        x = x.linear("pooler", self.dim, role="constant", bias=self.classifier_bias)
        return self.norm(x.apply(self.classifier_activation), "pooler_norm")

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return SLIDING if layer % found.value("global_attn_every_n_layers", 3) else FULL

    @classmethod
    def read(cls, found: Found, fields: dict[str, Any]) -> dict[str, Any]:
        for name, said in found.stated.items():
            if said.spelling.startswith("rope_scaling.") and said.value != "default":
                fix = "state it for each kind of layer, in rope_parameters"
                found.object_to(name, ", which edgemake does not read of this family", fix)
        width = fields["dim"] // fields["n_heads"]
        return fields | {
            "pooling": fields["classifier_pooling"],
            "norm_eps": found.value("norm_eps", 1e-5),
            "layer_types": cls.read_layer_types(found),
            "rope": cls.read_rope(found, width, local=False),
            "local_rope": cls.read_rope(found, width, local=True),
        }
