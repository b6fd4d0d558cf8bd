"""A backend builds a graph, or refuses it at `check` and names the operation that it lacks."""

import pytest

from edgemake.errors import InputError
from edgemake.families import FAMILIES
from logits import checked

DEVICES = ["vulkan", "openvino", "coreml", "qnn"]
BACKENDS = ["xnnpack", "portable", *DEVICES, "llama2c", "llama2rs"]


def choose(backend):
    return [f"backend={backend}", *["backend.soc=SM8550"] * (backend == "qnn")]


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_operation_that_a_backend_lacks_is_named(recurrent, backend):
    with pytest.raises(InputError, match="the operations? .*delta_rule"):
        checked(recurrent, *choose(backend))


@pytest.fixture(scope="module")
def recurrent(make_checkpoint):
    return make_checkpoint("qwen3_5_text", **FAMILIES["qwen3_5_text"].TINY["equal-heads"])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "family", "case"),
    [
        *(
            (backend, *each)
            for backend in DEVICES
            for each in [
                ("granitemoehybrid", "rope"),
                ("olmo2", "plain"),
                ("ministral3", "growing"),
            ]
        ),
        ("qnn", "smollm3", "listed"),
    ],
)
def test_a_family_with_a_devices_operations_builds_there(
    build, make_checkpoint, backend, family, case
):
    folder, _ = make_checkpoint(family, **FAMILIES[family].TINY[case])
    verified = build(folder, *choose(backend)).manifest["verified"]
    assert verified["checks"]
    assert bool(verified["ran_on"]) == (backend in ("openvino", "qnn"))


def test_a_budget_that_would_widen_past_a_backend_is_refused(tiny_llama):
    with pytest.raises(InputError, match="quant.budget_mb widens matrices to 8 bits"):
        checked(tiny_llama, "backend=vulkan", "quant.budget_mb=5")
