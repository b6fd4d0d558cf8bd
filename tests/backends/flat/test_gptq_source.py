"""GPTQ and AWQ checkpoints as a source."""

import json
import struct

import numpy as np
import pytest

import flat_models
from edgemake.build import checking, stages
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import InputError
from edgemake.formats.flat.reader import FlatFile
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile
from edgemake.recipe.compose import compose
from plans import publish_plan

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def decode_as_llama2_rs(path, group):
    """The runner's struct, field by field, with none of edgemake's layout tables."""
    data, at, weights = path.read_bytes(), 32, {}
    dim, hidden, layers, heads, kv_heads, vocab, positions = struct.unpack_from("<7i", data)
    kv = dim // heads * kv_heads

    def take(dtype, *shape):
        nonlocal at
        array = np.frombuffer(data, dtype, int(np.prod(shape)), at).reshape(shape)
        at += array.nbytes
        return array

    def linears(**shapes):
        for kind, (rows, columns) in shapes.items():
            out, j = np.arange(rows)[:, None], np.arange(columns)
            for layer in range(layers):
                words = take("<i4", rows, columns // 8)
                zeros = take("<i4", rows // 8, columns // group)
                scales, order = take("<f4", rows, columns // group), take("<i4", columns)
                q = (words[out, j // 8] >> 4 * (j % 8)) & 15
                zero = ((zeros[out // 8, j // group] >> 4 * (out % 8)) & 15) + 1
                weight = weights[f"layers.{layer}.{kind}"] = np.empty((rows, columns), np.float32)
                weight[:, order] = scales[out, j // group] * (q - zero).astype(np.float32)

    take("<f4", -vocab + layers, dim)
    linears(q=(dim, dim), k=(kv, dim), v=(kv, dim), o=(dim, dim))
    take("<f4", layers, dim)
    linears(gate=(hidden, dim), down=(dim, hidden), up=(hidden, dim))
    take("<f4", dim + positions * dim // heads + -vocab * dim)
    assert at == len(data)
    return weights


def assert_exact(actual, expected):
    assert len(expected) >= 14
    for name, weight in expected.items():
        np.testing.assert_array_equal(actual(name), weight)


@pytest.mark.parametrize(
    ("form", "options", "group"),
    [
        ("gptq", {"group": 32, "desc_act": True}, 32),
        ("gptqmodel", {"group": 64, "desc_act": True}, 64),
        ("gptq_v2", {"group": 128, "desc_act": True}, 128),
        ("gptq", {"group": 64, "sym": True}, 64),
        ("gptq_v2", {"group": -1}, 64),
        ("gptq", {"bits": 2, "desc_act": True}, 32),
        ("awq", {"group": 32}, 32),
        ("gptq", {"sym": True, "factors": (1, -1)}, 32),
    ],
)
def test_every_weight_keeps_its_exact_value_in_llama2_rs(build, tmp_path, form, options, group):
    """Unless `sym`, the zero points are all of 0 to 15."""
    expected = flat_models.save_packed(tmp_path / "model", form, **options, **WIDE)
    built = build(tmp_path / "model", "backend=llama2rs")
    assert_exact(decode_as_llama2_rs(built.model, group).__getitem__, expected)
    assert f"group_{group}" in built.manifest["runtime"]["cargo_features"]


def test_eight_bits_expand_to_float_exactly(build, tmp_path):
    expected = flat_models.save_packed(tmp_path / "model", bits=8, desc_act=True)
    assert_exact(FlatFile(build(tmp_path / "model", "backend=llama2c").model).read, expected)


def test_a_4_bit_file_is_a_source_that_builds_the_same_bytes(build, tmp_path):
    flat_models.save_packed(tmp_path / "model", desc_act=True)
    first = build(tmp_path / "model", "backend=llama2rs")
    assert build(first.model, "backend=llama2rs").model.read_bytes() == first.model.read_bytes()


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("8da4w", {}),
        ("8da4w", {"bits": 2, "factors": (1, -1, 1)}),
        ("qc4w", {"group": -1, "factors": (1, 1, 1, 1, 0)}),
    ],
    ids=["plain", "negative scales with room to change their sign", "rows with a scale of 0"],
)
def test_symmetric_groups_pass_through_to_a_pte(tmp_path, scheme, options):
    expected = flat_models.save_packed(tmp_path / "model", sym=True, **options)
    overrides = [f"source.uri={tmp_path / 'model'}", f"quant={scheme}"]
    composed = compose(None, overrides, root=tmp_path)
    checked = checking.check_recipe(composed, checking.load_model(composed, Store()))
    with Engine(checked.model.store, workers=1) as engine:
        plan = stages.plan(checked, engine)
        outputs = engine.run(plan.wanted)
    assert publish_plan(plan, outputs, tmp_path / "out").manifest["verified"]["ran_on"]
    tensors = QuantizedFile(outputs[plan.program.upstream.tensors].files[FILE_NAME].path)
    for name, weight in expected.items():  # only the scales are rounded, to bf16
        np.testing.assert_allclose(tensors.read(name), weight, rtol=2**-8, atol=1e-7)


def test_a_negative_scale_past_the_sampled_ones_is_named(build, tmp_path):
    flat_models.save_packed(tmp_path / "model", sym=True, factors=[1] * 300 + [-1] * 20, **WIDE)
    with pytest.raises(InputError, match="has negative scales in some of its groups"):
        build(tmp_path / "model", "quant=8da4w")


@pytest.mark.parametrize(
    ("form", "options", "obstacle"),
    [
        ("gptq", {"sym": True, "desc_act": True}, "activation order"),
        ("awq", {}, "zero points"),
        ("gptq", {"sym": True, "factors": (1, -1)}, "negative scales"),
        ("gptq", {"sym": True, "bits": 8}, "the target has 4 bits"),
    ],
)
def test_requantizing_takes_a_setting(check, tmp_path, form, options, obstacle):
    flat_models.save_packed(tmp_path / "model", form, **options)
    with pytest.raises(InputError, match=f"(?s){obstacle}.*quant.requantize=true"):
        check(tmp_path / "model", "quant=8da4w")
    problems = check(tmp_path / "model", "quant=8da4w", "quant.requantize=true").problems
    assert any("quantized again" in str(problem) for problem in problems)


def test_the_cost_of_requantizing_is_reported(build, tmp_path):
    before = flat_models.save_packed(tmp_path / "model", desc_act=True)
    built = build(tmp_path / "model", "backend=llama2c", "quant=q8_0", "quant.requantize=true")
    after = FlatFile(built.model)
    change = sum(np.square(after.read(name) - weight).sum() for name, weight in before.items())
    size = sum(np.square(weight).sum() for weight in before.values())
    assert built.metrics["requantize_error"] == pytest.approx((change / size) ** 0.5, rel=1e-3)


def rewrite(folder, **changes):
    path = folder / "quantize_config.json"
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")


def test_settings_as_people_save_them_give_the_same_file(build, tmp_path):
    expected = flat_models.save_packed(tmp_path / "model", desc_act=True)
    rewrite(tmp_path / "model", bits="4", group_size=32.0, desc_act="True", sym=0)
    assert_exact(FlatFile(build(tmp_path / "model", "backend=llama2rs").model).read, expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"group_size": 64}, "The settings say 4-bit GPTQ in groups of 64"),
        ({"bits": 3}, "reads 2 or 4 or 8"),
        ({"checkpoint_format": "marlin"}, "reads gptq or gptq_v2"),
        ({"sym": True, "desc_act": False}, "which the checkpoint's quantization settings do not"),
        (None, "is quantized, but no file says how"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_named(build, tmp_path, changes, cause):
    flat_models.save_packed(folder := tmp_path / "model", desc_act=True)
    if changes:
        rewrite(folder, **changes)
    else:
        (folder / "quantize_config.json").unlink()
    with pytest.raises(InputError, match=cause):
        build(folder, "backend=llama2c", "quant=q8_0", "quant.requantize=true")
