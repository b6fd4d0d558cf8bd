"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import dataclass, replace

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import setting
from edgemake.families.common.stated import Found
from edgemake.formats.fields import AMOUNT
from edgemake.graph.builder import Value
from edgemake.graph.rope import Rope

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_SHORT = _YARN | {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.5}


@dataclass(frozen=True, kw_only=True)
class Ministral3(Decoder):
    NAME, CLASSES, WRAPPERS = "ministral3", "Ministral3", ("mistral3",)
    DEFAULTS = {
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1},
    }
    PAIRS = True
    TINY = {"growing": {"head_dim": 32, "rope_parameters": _SHORT}}

    query_growth: float = setting(AMOUNT, 0.0, "rope.llama_4_scaling_beta")

    def turn(self, q: Value, k: Value, layer: int) -> tuple[Value, Value]:
        assert self.rope
        return q.rope(replace(self.rope, growth=self.query_growth)), k.rope(self.rope)

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        """The queries' growth counts original contexts, whatever the kind of RoPE."""
        rope = super().read_rope(found, head_dim, local=local)
        original = found.value("original_max_position_embeddings", 16384)
        return rope and replace(rope, original_context=rope.original_context or original)
