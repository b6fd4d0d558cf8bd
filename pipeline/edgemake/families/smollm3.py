"""SmolLM3: Llama, with every fourth layer left without RoPE."""

from dataclasses import dataclass, replace
from typing import Any

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import FULL, SLIDING, setting
from edgemake.families.common.stated import Found
from edgemake.formats.fields import COUNT, FLAGS
from edgemake.graph.rope import Rope

_WINDOW = {"use_sliding_window": True, "sliding_window": 24}


@dataclass(frozen=True, kw_only=True)
class SmolLm3(Decoder):
    NAME, CLASSES = "smollm3", "SmolLM3"
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "layer_types": None,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2e6,
        "use_sliding_window": False,
    }
    HARMLESS = "max_window_layers"
    TINY = {
        "interval": {"no_rope_layer_interval": 2},
        "listed": _WINDOW | {"no_rope_layers": [0, 1, 1]},
    }

    no_rope_layers: tuple[bool, ...] = setting(FLAGS, ())  # true for the layers that do have it
    no_rope_layer_interval: int = setting(COUNT, 4)

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope if self.no_rope_layers[layer] else None

    @classmethod
    def turns(cls, found: Found, layer: int) -> bool:
        listed = found.value("no_rope_layers", ())
        usual = (layer + 1) % found.value("no_rope_layer_interval", 4)
        return bool(listed[layer] if layer < len(listed) else usual)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        return (
            SLIDING if found.value("use_sliding_window") and not cls.turns(found, layer) else FULL
        )

    @classmethod
    def read_windows(cls, found: Found, types: tuple[str, ...]) -> tuple[int | None, ...]:
        """A config's use_sliding_window only chooses the layer types, where it lists none."""
        stated = {n: s for n, s in found.stated.items() if n != "use_sliding_window" or not s.file}
        return super().read_windows(replace(found, stated=stated), types)

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        if 0 < len(sizes["no_rope_layers"]) < found.n_layers:
            found.object_to("no_rope_layers", f", but the model has {found.n_layers} layers")
        turned = tuple(cls.turns(found, layer) for layer in range(found.n_layers))
        return super().read(found, sizes) | {"no_rope_layers": turned}
