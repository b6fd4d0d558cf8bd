"""Outlier columns: any order of free channels keeps the function, and the default finds them."""

import json

import numpy as np
import pytest
import torch

import tiny
from edgemake import api
from edgemake.build.stages import check
from edgemake.checkpoint.weights import open_tensors
from edgemake.families import FAMILIES
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.channels import free_channels, stream_readers
from edgemake.graph.layout import Format
from edgemake.interpreter import reference
from edgemake.quant import orders
from edgemake.quant.methods import METHODS
from logits import build, expected_of, logits_of

WIDE = {"hidden_size": 256, "num_hidden_layers": 2, "tie_word_embeddings": True}
LOUD = [7, 100, 201]


def weights_of(found):
    return open_tensors({n: f.path for n, f in found.model.weights.items()}, found.target.spec)


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in FAMILIES for case in FAMILIES[name].TINY]
)
def test_any_order_of_the_free_channels_keeps_the_function(name, case, tmp_path, checked):
    tiny.save_model(tmp_path, name, **FAMILIES[name].TINY[case])
    found, random = checked(tmp_path), np.random.default_rng(0)
    spec, weights = found.target.spec, weights_of(found)
    sets = free_channels(spec)
    assert len(sets) > spec.n_layers
    assert "classifier" in stream_readers(spec)
    widths = {each.name: spec.weights[each.name].shape[1] for each in sets}
    orders.save_orders(tmp_path, {name: random.random(width) for name, width in widths.items()})
    moved = orders.reordered(weights, spec, {orders.FILE_NAME: tmp_path / orders.FILE_NAME})
    tokens = torch.from_numpy(random.integers(0, tiny.VOCAB, (1, 12)))
    before, after = (
        reference.logits(spec, each, reference.hidden_states(spec, each, tokens, 64))
        for each in (weights, moved)
    )
    assert not np.array_equal(weights.read("embedding"), moved.read("embedding"))
    assert torch.allclose(before, after, atol=1e-3)
    first = sets[-1].axes[0][0]
    assert np.array_equal(moved.read(first, slice(3, 9)), moved.read(first)[3:9])


@pytest.mark.parametrize("seed", range(8))
def test_a_matrix_with_outliers_is_read_as_it_was_written(tiny_llama, checked, tmp_path, seed):
    found, random = checked(tiny_llama), np.random.default_rng(seed)
    spec, weights = found.target.spec, weights_of(found)
    forms = [Format(4, 32, "bf16", outliers=32), Format(4, outliers=32), Format(8, outliers=32)]
    layout = {name: forms[random.integers(3)] for name in spec.shapes("matrix", "table")}
    wanted = {}
    with QuantizedWriter(tmp_path, spec, layout) as writer:
        for name, (count, *_) in spec.shapes().items():
            cut, pieces = int(random.integers(1, count)), []
            for rows in (slice(0, cut), slice(cut, count)):
                values = weights.read(name, rows)
                values = METHODS["mse"].rounded(values, layout[name]) if name in layout else values
                writer.write(name, values, rows.start)
                pieces.append(values.dequantize() if name in layout else values)
            wanted[name] = np.concatenate(pieces)
    stored = QuantizedFile(tmp_path / FILE_NAME)
    assert all(np.array_equal(stored.read(name), values) for name, values in wanted.items())
    errors = np.abs(stored.read("layers.0.up") - weights.read("layers.0.up"))
    assert errors[:, :32].max() < 0.01 * np.abs(weights.read("layers.0.up")).max()


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """As in trained models, a few channels of the stream are large and have small weights."""
    model = tiny.save_model(folder := tmp_path_factory.mktemp("loud"), **WIDE)
    with torch.no_grad():
        for block in model.model.layers:
            for norm in (block.input_layernorm, block.post_attention_layernorm):
                norm.weight[LOUD] *= 40
            for name in ("q_proj", "k_proj", "v_proj"):
                getattr(block.self_attn, name).weight[:, LOUD] /= 40
            for matrix in (block.mlp.gate_proj, block.mlp.up_proj):
                matrix.weight[:, LOUD] /= 40
    model.save_pretrained(folder)
    return folder, model


def test_the_large_channels_are_found_without_data(loud, checked, run_here):
    found = checked(loud[0])
    files, _ = run_here(orders.guess_step(found.target.spec, found.model.weights))
    (order,) = json.loads(files[orders.FILE_NAME].read_text()).values()
    assert sorted(order[:3]) == LOUD


def test_the_default_loses_less_for_them_and_stores_its_table_once(loud, tmp_path):
    folder, model = loud
    default, plain = (
        build(folder, tmp_path / str(len(more)), *more)
        for more in ([], ["quant.outlier_columns=0"])
    )
    assert default.manifest["recipe"]["quant"]["outlier_columns"] == 32
    errors = [np.abs(logits_of(built) - expected_of(model)).mean() for built in (default, plain)]
    assert errors[0] < 0.6 * errors[1]
    assert 0 < default.model.stat().st_size - plain.model.stat().st_size < tiny.VOCAB * 256 / 2
    assert default.model.stat().st_size <= checked_size(folder)


def checked_size(folder, *overrides):
    return check(None, [f"source.uri={folder}", *overrides]).file_bytes


def test_the_default_does_not_take_a_file_past_its_size_gate(loud):
    plain = checked_size(loud[0], "quant.outlier_columns=0")
    assert checked_size(loud[0], f"gates.max_size_mb={(plain + 10) / 1e6}") == plain
    assert checked_size(loud[0], "quant=8da8w", f"gates.max_size_mb={plain / 1.01e6}") == plain
    assert checked_size(loud[0]) > plain


@pytest.mark.parametrize("option", ["8da8w", "best", "fast"])
def test_the_manifests_recipe_holds_what_a_size_gate_decided(loud, checked, tmp_path, option):
    """`reproduce` builds that recipe without its gates."""
    plain = checked_size(
        loud[0], f"quant={option}", "quant.outlier_columns=0", "quant.budget_share=0"
    )
    gated = checked(loud[0], f"quant={option}", f"gates.max_size_mb={(plain + 9) / 1e6}")
    recipe = {key: value for key, value in gated.resolved_recipe().items() if key != "gates"}
    again = api.check(recipe, [f"source.uri={loud[0]}"], root=tmp_path)
    assert (again.file_bytes, again.recipe["quant"]) == (gated.estimate.file_bytes, recipe["quant"])


def test_a_budget_buys_columns_unless_told_to_buy_whole_matrices(loud, checked, run_here):
    most = checked_size(loud[0], "quant=8da4w") + 30_000
    common = ["quant=8da4w", f"quant.budget_mb={most / 1e6}", "quant.calibration.tokens=512"]
    free, whole = (
        run_here(*checked(loud[0], *common, *more).before_planning())[1]
        for more in ([], ["quant.outlier_columns=0"])
    )
    assert {(f["bits"], f["outliers"]) for f in whole["layout"].values()} == {(4, 0), (8, 0)}
    assert any(f["outliers"] for f in free["layout"].values()) and free["loss"] < whole["loss"]


def test_fast_keeps_its_budget_and_beats_its_scheme_without_columns(loud, tmp_path):
    (folder, model), tokens = loud, "quant.calibration.tokens=1024"
    most = checked_size(folder, "quant=fast")
    fast, plain = (
        build(folder, tmp_path / str(len(more)), "quant=fast", tokens, *more)
        for more in ([], ["quant.budget_share=0"])
    )
    assert plain.model.stat().st_size < fast.model.stat().st_size <= most
    assert any(s.stage == "compile" and "4-bit+" in s.label for s in fast.stages)
    errors = [np.abs(logits_of(built) - expected_of(model)).mean() for built in (fast, plain)]
    assert errors[0] < 0.9 * errors[1]
