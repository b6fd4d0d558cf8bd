"""A backend builds a graph, or refuses it at `check` and names the operation that it lacks."""

import pytest

from edgemake.errors import InputError
from edgemake.families import FAMILIES
from logits import checked

BACKENDS = ["xnnpack", "portable", "vulkan", "openvino", "coreml", "qnn", "llama2c", "llama2rs"]


class Strange(FAMILIES["llama"]):
    def feed_forward(self, h, layer):
        return super().feed_forward(h.apply("teleport"), layer)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_operation_that_no_backend_has_is_refused_by_each(tiny_llama, monkeypatch, backend):
    overrides = [f"backend={backend}", *["backend.soc=SM8550"] * (backend == "qnn")]
    checked(tiny_llama, *overrides)
    monkeypatch.setitem(FAMILIES, "llama", Strange)
    with pytest.raises(InputError, match="the operation teleport"):
        checked(tiny_llama, *overrides)
