"""OLMo 2: the norms come after each sublayer, and those of q and k span all heads."""

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.naming import hugging_face
from edgemake.families.common.stated import Found
from edgemake.graph.builder import Value


class Olmo2(Decoder):
    NAME, CLASSES = "olmo2", "Olmo2"
    DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    SLIDES = False
    SCHEMES = hugging_face(
        {
            "post_attention_layernorm": "attn_post_norm",
            "post_feedforward_layernorm": "ffn_post_norm",
        }
    )
    TINY = {"plain": {}, "biases": {"attention_bias": True}}

    def block(self, x: Value, layer: int) -> Value:
        x = x + self.norm(self.mix(x, layer), "attn_post_norm")
        return x + self.norm(self.feed_forward(x, layer), "ffn_post_norm")

    def project(self, h: Value) -> list[Value]:
        q = h.linear("q", self.n_heads * self.head_dim)
        k, v = (h.linear(name, self.n_kv_heads * self.head_dim) for name in "kv")
        return [x.heads(self.head_dim) for x in (self.norm(q, "q_norm"), self.norm(k, "k_norm"), v)]

    def head_norm(self, x: Value, name: str) -> Value:
        return x

    @classmethod
    def attention_rows(cls, found: Found) -> tuple[int, int, int | None]:
        return found.usual["q"][0], found.usual["k"][0], None
