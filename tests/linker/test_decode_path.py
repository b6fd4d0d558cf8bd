"""One-token calls take their own way through a block, and compute the same."""

import numpy as np
import pytest

import tiny
from edgemake.backends.cpu.attention import FEW_KEYS
from edgemake.errors import VerificationError
from edgemake.formats.pte.program import read_program
from edgemake.formats.pte.xnn_graph import read_graph
from edgemake.runtime.open import open_runner
from edgemake.verify.steps import DECODED, reference_step
from logits import TOKENS, build, checked, expected_of, logits_of

GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96, "head_dim": 16}
PLAIN = "backend.decode_path=false"


def graphs(built):
    program = read_program(built.model)
    return [
        read_graph(program.delegate_data(each).read()) for each in program.method()["delegates"]
    ]


def attends_in_xnnpack(built):
    return any(
        node["xnode_union_type"] == "XNNSoftmax" for g in graphs(built) for node in g["xnodes"]
    )


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", []),
        ("llama", ["export.external_weights=true"]),
        ("llama", ["export.dynamic_shape=false"]),
        ("llama", ["export.prefill_chunk=2"]),
        ("llama", ["export.context_length=200"]),  # the last token fills the cache
        ("llama", ["export.context_length=2048"]),  # too many scores, so the kernel prefills
        ("qwen3", []),
    ],
    ids=["plain", "ptd", "static", "two-tokens", "full-cache", "long", "qk-norm"],
)
def test_attention_in_xnnpack_matches_transformers(tmp_path, family, overrides):
    model = tiny.save_model(tmp_path / "model", family, **GROUPED)
    built = build(tmp_path / "model", tmp_path / "out", "quant=none", *overrides)
    assert attends_in_xnnpack(built)
    assert np.abs(logits_of(built) - expected_of(model)).max() < 1e-3


def test_verify_decodes_with_few_keys_and_with_many(tiny_llama):
    positions = reference_step(checked(tiny_llama).target, {}, None).params.positions
    assert positions - DECODED + 8 < FEW_KEYS < positions - 8


@pytest.mark.parametrize(
    ("family", "config", "context"),
    [
        ("llama", GROUPED, 256),
        ("llama", GROUPED, 2048),
        ("mistral", {"sliding_window": 48}, 256),
    ],
    ids=["products", "kernel", "window"],
)
def test_an_fp16_cache_is_half_the_size_and_close(tmp_path, family, config, context):
    model = tiny.save_model(tmp_path / "model", family, num_hidden_layers=8, **config)
    sizes, same = [], ("quant=none", f"export.context_length={context}")
    for more in ("verify.enabled=false", "backend.kv_cache_bits=16"):
        built = build(tmp_path / "model", tmp_path / "out", *same, more)
        sizes.append(built.manifest["runtime"]["planned_memory_bytes"])
    assert 1e-4 < np.abs(logits_of(built) - expected_of(model)).max() < 0.03
    assert sizes[0] - sizes[1] > 0.3 * (2 * 8 * context * 32 * 4)  # less one layer's in float


def test_a_quantized_build_has_an_fp16_cache_unless_its_values_could_overflow(tmp_path):
    def bits(*overrides):
        return checked(tmp_path / "model", *overrides).resolved_recipe()["backend"]["kv_cache_bits"]

    model = tiny.save_model(tmp_path / "model")
    assert [bits(), bits("backend.kv_cache_bits=32"), bits("quant=none")] == [16, 32, None]
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data *= 1e6
    attention.o_proj.weight.data /= 1e6
    model.save_pretrained(tmp_path / "model")
    assert bits() == 32
    built = build(tmp_path / "model", tmp_path / "out")
    assert np.abs(logits_of(built) - expected_of(model)).mean() < 0.1
    with pytest.raises(VerificationError):
        build(tmp_path / "model", tmp_path / "out", "backend.kv_cache_bits=16")


@pytest.mark.parametrize(
    ("window", "overrides"),
    [
        (48, ["export.context_length=256", "export.prefill_chunk=40"]),
        (100, ["export.context_length=256", "export.prefill_chunk=40"]),  # the kernel has few keys
        (100, ["export.context_length=2048"]),  # too many scores, so a query head at a time
    ],
    ids=["ring", "long-window", "long-prompt"],
)
def test_a_window_attends_in_xnnpack_and_matches_transformers(tmp_path, window, overrides):
    model = tiny.save_model(tmp_path / "model", "mistral", sliding_window=window, **GROUPED)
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


def test_a_file_with_attention_in_xnnpack_is_verified_part_by_part(tmp_path):
    tiny.save_model(tmp_path / "model", num_hidden_layers=2, **GROUPED)
    linked = build(tmp_path / "model", tmp_path / "linked", "launcher.memory_gb=0.5")
    assert linked.manifest["verified"]["checks"][0].startswith("ran part by part")
    assert attends_in_xnnpack(linked)


@pytest.mark.parametrize("more", [[], ["quant.rules=[{match: layers.*.k, bits: 8}]"]])
def test_sharing_and_views_change_no_bit(tiny_llama, tmp_path, more):
    more = [*more, "backend.kv_cache_bits=8"]  # which leaves attention to the kernel
    tuned = build(tiny_llama, tmp_path / "tuned", *more)
    plain = build(tiny_llama, tmp_path / "plain", PLAIN, *more)
    assert not attends_in_xnnpack(tuned)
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
    readers = set()
    for graph in graphs(build(tmp_path / "model", tmp_path / "out", "quant=none")):
        constant = [
            bool(value["xvalue_union"]["constant_buffer_idx"]) for value in graph["xvalues"]
        ]
        for node in graph["xnodes"]:
            ids = (value for key, value in node["xnode_union"].items() if key.endswith("_id"))
            if any(constant[index] for index in ids if index < len(constant)):
                readers.add(node["xnode_union_type"])
    assert readers == {"XNNFullyConnected"}
