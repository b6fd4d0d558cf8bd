"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth's RoPE is scaled."""

from dataclasses import replace

from edgemake.families.common.family import FULL, SLIDING
from edgemake.families.common.stated import Found, Statement
from edgemake.families.olmo2 import Olmo2
from edgemake.graph.rope import Rope

_THETA = 5e5
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_ROPES = {FULL: _YARN | {"rope_theta": 5e5}, SLIDING: {"rope_type": "default", "rope_theta": 1e3}}


class Olmo3(Olmo2):
    NAME, CLASSES = "olmo3", "Olmo3"
    DEFAULTS = {
        "max_position_embeddings": 2048,
        "layer_types": None,
        "rope_scaling": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": _THETA,
        "sliding_window": 4096,
    }
    SLIDES = LOCAL_ROPE = True
    TINY = {"yarn": {"num_hidden_layers": 4, "sliding_window": 24, "rope_parameters": _ROPES}}

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return SLIDING if (layer + 1) % 4 else FULL

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        """transformers takes an older config's one rope_theta for the full layers alone."""
        theta = found.stated.get("rope_theta")
        usual = Statement(_THETA, "local_rope_theta", "olmo3's default config")
        if local and theta and theta.value != _THETA and "local_rope_theta" not in found.stated:
            if theta.file:
                rest = f", but transformers gives the layers with a window {_THETA:g}"
                fix = "set params.local_rope_theta if the model was trained with another"
                found.object_to("rope_theta", rest, fix, "note")
            else:
                usual = theta
        stated = {"local_rope_theta": usual} | found.stated
        return super().read_rope(replace(found, stated=stated), head_dim, local=local)
