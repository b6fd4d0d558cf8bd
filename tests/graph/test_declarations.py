"""A graph that misuses an operation is refused, and a decomposition computes what it replaces."""

import pytest
import torch

from edgemake.backends.cpu.operations import LOWERINGS
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.graph.builder import Builder
from edgemake.graph.decompositions import DECOMPOSITIONS, decomposed
from edgemake.graph.ops import OPERATIONS, Weight
from edgemake.graph.rope import Rope
from edgemake.interpreter.operations import Interpreter
from logits import checked

GAIN = (Weight("gain", (5,), "norm"),)
MISUSES = {
    "teleport: there is none": lambda x: x.apply("teleport"),
    "add: its shapes must be": lambda x: x.apply("add"),
    "add: each extent": lambda x: x + x.slice(0, 5),
    "multiply: each extent": lambda x: x.heads(12) * x,
    "layer_norm: its weights must be": lambda x: x.apply("layer_norm", value=1e-5),
    "norm: its weights must be": lambda x: x.apply("norm", weights=GAIN),
    "linear: its shapes must be": lambda x: x.heads(4).linear("up", 8),
    "lookup: its shapes must be": lambda x: x.lookup("embedding", 9, 8),
    "reshape: the number of values": lambda x: x.heads(5),
    "slice: the slice must lie inside": lambda x: x.slice(8, 5),
    "gelu: it takes no window": lambda x: x.apply("gelu", window=3),
    "rope: its rope is not given": lambda x: x.heads(4).apply("rope", value=1.0),
    "rope: the RoPE must turn": lambda x: x.heads(4).rope(Rope(1e4, 6)),
    "attention: attention's keys": lambda x: x.heads(4).attend(x.heads(4), x.heads(4), 1.0),
    "silu: attention's keys": lambda x: x.heads(4).cache(None).apply("silu"),
    "attention: h must be": lambda x: x.heads(4).attend(
        *[x.slice(0, 8).heads(4).cache(None)] * 2, 1.0
    ),
    "add: an input belongs to another part": lambda x: x + Builder().input("x", 12),
}


@pytest.mark.parametrize("words", MISUSES)
def test_a_misuse_is_refused_at_its_line(words):
    with pytest.raises(InputError, match=f"misuses the operation {words}") as raised:
        MISUSES[words](Builder().input("x", 12))
    assert raised.value.problems[0].where.startswith(f"{__file__}:")


def test_a_familys_misuse_fails_in_check(tiny_llama, monkeypatch):
    monkeypatch.setattr(FAMILIES["llama"], "norm", lambda _, x, name: x.apply("layer_norm"))
    with pytest.raises(InputError, match="misuses the operation layer_norm"):
        checked(tiny_llama)


def test_only_declared_operations_are_lowered_or_decomposed():
    assert {*LOWERINGS, *DECOMPOSITIONS} <= OPERATIONS.keys()


@pytest.mark.parametrize("op", DECOMPOSITIONS)
def test_a_decomposition_computes_what_pytorch_does(op):
    x = (b := Builder()).input("x", 2, 32)
    special = {"layer_norm": lambda: x.layer_norm("n", 0.1), "soft_cap": lambda: x.soft_cap(3.0)}
    b.output("y", special.get(op, lambda: x.apply(op))())
    simpler = decomposed(graph := b.part().graph, ())
    assert not simpler.of(*DECOMPOSITIONS)
    assert decomposed(graph, [op]) == graph
    weights = {"n": torch.linspace(0.5, 2, 32), "n.bias": torch.linspace(-1, 1, 32)}
    interpreter = Interpreter(lambda name, rows: weights[name])
    given = [torch.linspace(-5.5, 5.5, 192).sinh().view(1, 3, 2, 32)]
    torch.testing.assert_close(simpler.walk(interpreter, given), graph.walk(interpreter, given))
