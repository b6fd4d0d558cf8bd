"""Gemma 4 without experts: an embedding for each layer, shared caches, and heads of two sizes."""

import re
from dataclasses import dataclass, replace
from typing import Any

from edgemake.errors import refuse
from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.families.gemma2 import NORMS, Gemma2
from edgemake.formats.fields import FLAG, INDEX
from edgemake.graph.builder import Value
from edgemake.graph.spec import Floats

_OWN = ("per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm", "layer_scalar")
_OUTER = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
_SMALL: dict[str, Any] = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "tie_word_embeddings": True,
}
_EDGE = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 384,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
_LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma2):
    NAME, CLASSES, WRAPPERS = "gemma4_text", "Gemma4(Text)?", ("gemma4",)
    DEFAULTS = {
        "max_position_embeddings": 131072,
        "layer_types": None,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    NEUTRAL = {
        **Gemma2.NEUTRAL,
        "enable_moe_block": (False,),
        "use_bidirectional_attention": (False, "vision"),  # among an image's tokens only
    }
    HARMLESS = (
        r"global_head_dim|num_global_key_value_heads|per_layer_config|vocab_size_per_layer_input"
        r"|top_k_experts|(moe|expert)_intermediate_size"
    )
    SCHEMES = hugging_face(
        NORMS | {name: name for name in _OWN},
        {name: name for name in _OUTER},
        bare=("layer_scalar",),
    )
    PATTERN, LOCAL_ROPE = 6, True
    TINY = {"edge": _SMALL | _EDGE, "keys-as-values": _SMALL | _LARGE}

    query_pre_attn_scalar: float = 1.0
    attn_logit_softcapping: float | None = None
    hidden_size_per_layer_input: int = setting(INDEX, 256)
    num_kv_shared_layers: int = setting(INDEX, 0)
    use_double_wide_mlp: bool = setting(FLAG, False)
    attention_k_eq_v: bool = setting(FLAG, False)
    global_heads: tuple[int, int]  # the key heads of a layer without a window, and their width

    def embed(self, tokens: Value) -> Value:
        x, width = super().embed(tokens), self.hidden_size_per_layer_input
        if width:
            total = self.n_layers * width
            own = tokens.lookup("embed_tokens_per_layer", self.vocab_size, total) * float(
                width**0.5
            )
            mapped = x.linear("per_layer_model_projection", total) * float(self.dim**-0.5)
            both = self.norm(mapped.heads(width), "per_layer_projection_norm").flat() + own
            for layer, value in enumerate((both * 0.5**0.5).split(*[width] * self.n_layers)):
                x.builder.output(f"embedding{layer}", value)
        return x

    def block(self, x: Value, layer: int) -> Value:
        x = super().block(x, layer)
        if width := self.hidden_size_per_layer_input:
            gate = x.linear("per_layer_input_gate", width).apply("gelu")
            gated = gate * x.builder.input(f"embedding{layer}", width)
            added = gated.linear("per_layer_projection", self.dim)
            x = x + self.norm(added, "post_per_layer_input_norm")
        return x.gain("layer_scalar", 1)

    def mix(self, h: Value, layer: int) -> Value:
        b, kind, window, rope = (
            h.builder,
            self.layer_type(layer),
            self.window(layer),
            self.rope_of(layer),
        )
        heads, width = self.global_heads if kind == FULL else (self.n_kv_heads, self.head_dim)
        names, first = (f"{kind} keys", f"{kind} values"), self.n_layers - self.num_kv_shared_layers
        q = h.linear("q", self.n_heads * width)
        if self.shares(layer):
            k, v = (b.shared_cache(name, heads, width, window) for name in names)
        else:
            k = h.linear("k", heads * width)
            v = k if self.attention_k_eq_v and kind == FULL else h.linear("v", heads * width)
        q = self.norm(q.heads(width), "q_norm").rope(rope)
        if not self.shares(layer):
            k = self.norm(k.heads(width), "k_norm").rope(rope)
            v = v.heads(width).norm(None, self.norm_eps)
            k, v = k.cache(window), v.cache(window)
            if kind in self.layer_types[first:] and kind not in self.layer_types[layer + 1 : first]:
                b.output(names[0], k)
                b.output(names[1], v)
        return q.attend(k, v, 1.0).flat().linear("o", self.dim)

    def shares(self, layer: int) -> bool:
        """Whether it reads the cache of the last earlier layer of its kind that has one."""
        return layer >= self.n_layers - self.num_kv_shared_layers

    def hidden_width(self, layer: int) -> int:
        return self.hidden_dim * (2 if self.use_double_wide_mlp and self.shares(layer) else 1)

    def converted(self, name: str, values: Floats) -> Floats:
        return values

    def ignores(self, name: str) -> bool:
        match = re.fullmatch(r"layers\.(\d+)\.(k|v|k_norm)", name)
        return bool(match and self.shares(int(match[1])))

    @classmethod
    def usual_shapes(cls, found: Found) -> Found:
        """The first layer's, which has a window and a feed-forward layer of the stated width."""
        first = {
            n.removeprefix("layers.0."): s
            for n, s in found.shapes.items()
            if n.startswith("layers.0.")
        }
        return replace(found, stored=replace(found.stored, usual={**found.usual, **first}))

    @classmethod
    def read_layer_types(cls, found: Found) -> tuple[str, ...]:
        return (*super().read_layer_types(found)[:-1], FULL)

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        types, first = cls.read_layer_types(found), found.n_layers - sizes["num_kv_shared_layers"]
        if first < 1 or set(types[first:]) - set(types[:first]):
            message = "num_kv_shared_layers leaves a kind of layer with no cache to share"
            raise refuse(message, "use this model's own config")
        at = f"layers.{types.index(FULL)}."
        width = found.shapes.get(f"{at}q_norm", (sizes["head_dim"],))[0]
        heads = max(1, found.shapes.get(f"{at}k", (0,))[0] // width)
        own = {"layer_types": types, "global_heads": (heads, width)}
        return super().read(found, sizes) | own | {"rope": cls.read_rope(found, width, local=False)}
