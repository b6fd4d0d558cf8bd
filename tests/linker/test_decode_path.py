"""One-token calls take their own way through a block, and compute the same."""

import numpy as np
import pytest

import tiny
from edgemake.formats.pte.program import read_program
from edgemake.formats.pte.xnn_graph import data_keys, read_graph, reads
from edgemake.runtime.open import open_runner
from logits import TOKENS, build, expected_of, logits_of

# Three query heads to each of two key heads: the least for which XNNPACK takes attention.
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96, "head_dim": 16}
PLAIN = "backend.decode_path=false"


def attends_in_xnnpack(built):
    return "aten::empty.out" in built.manifest["runtime"]["operators"]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", []),
        ("llama", ["export.external_weights=true"]),
        ("llama", ["export.dynamic_shape=false"]),
        ("llama", ["export.prefill_chunk=2"]),
        ("llama", ["export.context_length=200"]),  # the last token fills the cache
        ("qwen3", []),
    ],
    ids=["plain", "ptd", "static", "two-tokens", "full-cache", "qk-norm"],
)
def test_attention_in_xnnpack_matches_transformers(tmp_path, family, overrides):
    model = tiny.save_model(tmp_path / "model", family, **GROUPED)
    built = build(tmp_path / "model", tmp_path / "out", "quant=none", *overrides)
    assert attends_in_xnnpack(built)
    assert np.abs(logits_of(built) - expected_of(model)).max() < 1e-3


def test_calls_of_any_length_can_follow_each_other_and_go_back(tmp_path):
    model = tiny.save_model(tmp_path / "model", **GROUPED)
    runner = open_runner(build(tmp_path / "model", tmp_path / "out", "quant=none").model)
    expected, random, fed = expected_of(model), np.random.default_rng(0), 20
    runner.feed(TOKENS[:fed], 0)
    for _ in range(60):
        start = min(int(random.integers(max(20, fed - 5), fed + 1)), 190)
        fed = start + int(random.choice([1, 1, 1, 2, 9]))
        assert np.abs(runner.feed(TOKENS[start:fed], start)[0] - expected[fed - 19]).max() < 1e-3


def test_linked_whole_and_piecewise_agree_with_attention_in_xnnpack(tmp_path):
    tiny.save_model(tmp_path / "model", num_hidden_layers=2, **GROUPED)
    linked = build(tmp_path / "model", tmp_path / "linked", "launcher.memory_gb=0.5")
    whole = build(tmp_path / "model", tmp_path / "whole", "export.link=false")
    assert linked.manifest["verified"]["checks"][0].startswith("ran part by part")
    assert attends_in_xnnpack(linked) and attends_in_xnnpack(whole)
    np.testing.assert_array_equal(logits_of(linked), logits_of(whole))


@pytest.mark.parametrize("more", [[], ["quant.rules=[{match: layers.*.k, bits: 8}]"]])
def test_sharing_and_views_change_no_bit(tiny_llama, tmp_path, more):
    tuned = build(tiny_llama, tmp_path / "tuned", *more)
    plain = build(tiny_llama, tmp_path / "plain", PLAIN, *more)
    assert not attends_in_xnnpack(tuned)  # two query heads to a key head
    np.testing.assert_array_equal(logits_of(tuned), logits_of(plain))
    (chain,) = read_program(plain.model).method()["chains"]
    assert not [step for step in chain["instructions"] if "Jump" in step["instr_args_type"]]


def test_a_layer_adds_only_the_delegates_that_hold_its_weights(tmp_path):
    counts = []
    for layers in (2, 4):
        tiny.save_model(tmp_path / str(layers), num_hidden_layers=layers, **GROUPED)
        built = build(tmp_path / str(layers), tmp_path / "out")
        counts.append(len(read_program(built.model).method()["delegates"]))
    assert counts[1] - counts[0] == 2 * len(("q+k+v", "o", "feed-forward"))


def test_every_constant_in_a_delegate_is_packed_by_a_product(tmp_path):
    """A runtime with XNNPACK's weights cache frees any other constant once it has loaded."""
    tiny.save_model(tmp_path / "model", "qwen3", **GROUPED)
    program = read_program(build(tmp_path / "model", tmp_path / "out", "quant=none").model)
    readers = set()
    for delegate in program.method()["delegates"]:
        graph = read_graph(program.delegate_data(delegate).read())
        for node in graph["xnodes"]:
            if any(data_keys(graph, value) for value in reads(node)):
                readers.add(node["xnode_union_type"])
    assert readers == {"XNNFullyConnected"}
