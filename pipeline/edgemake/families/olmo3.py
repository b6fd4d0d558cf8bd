"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth's RoPE is scaled."""

from dataclasses import replace

from edgemake.families.common.family import FULL, SLIDING
from edgemake.families.common.stated import Found
from edgemake.families.olmo2 import Olmo2
from edgemake.graph.rope import Rope

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_ROPES = {FULL: _YARN | {"rope_theta": 5e5}, SLIDING: {"rope_type": "default", "rope_theta": 1e3}}


class Olmo3(Olmo2):
    NAME, CLASSES = "olmo3", "Olmo3"
    DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}
    SLIDES = LOCAL_ROPE = True
    TINY = {"yarn": {"num_hidden_layers": 4, "sliding_window": 24, "rope_parameters": _ROPES}}

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return SLIDING if (layer + 1) % 4 else FULL

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        """Older configs have one rope_theta for both kinds of layer."""
        stated = {"local_rope_theta": found.stated["rope_theta"]} | found.stated
        return super().read_rope(replace(found, stated=stated), head_dim, local=local)
