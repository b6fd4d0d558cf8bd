from dataclasses import replace

import numpy as np
import pytest
import torch

from edgemake.graph.layout import Format
from edgemake.quant import device, gptq
from edgemake.quant.moments import damped, moments_of
from edgemake.quant.rounding import round_rows, round_scale

GROUPED = Format(4, 32, "bf16")
AFFINE = Format(4, 32, affine=True)
FORMS = [GROUPED, Format(4, 64, "fp16"), AFFINE, Format(8), Format(8, 16), Format(8, 24), Format(4)]
SPLIT = [replace(form, outliers=32) for form in (GROUPED, Format(4), Format(8))]


def correlated(width, seed):
    random = torch.Generator().manual_seed(seed)
    mixing = (
        torch.randn(width, width, generator=random) / torch.arange(1, width + 1)[:, None] ** 0.7
    )
    x = torch.randn(1500, width, generator=random) @ mixing
    return damped(moments_of(x * torch.rand(width, generator=random).add(0.5)), 0.01)


def matrix(rows=44, columns=192):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def loss(weights, quantized, inputs, outputs=None):
    error = torch.from_numpy(quantized.dequantize()) - weights
    return torch.trace((error if outputs is None else outputs @ error) @ inputs @ error.T)


def rounded(weights, form, inputs, outputs=None):
    return gptq.gptq(weights, form, gptq.Columns.of(inputs, form), outputs)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_gptq_fits_its_format_and_beats_rounding(form):
    weights, inputs = matrix(), correlated(192, 1)
    found = rounded(weights, form, inputs)
    low, high = form.limits
    assert low <= found.q.min() and found.q.max() <= high
    assert found.scale.shape == (44, form.groups(192))
    assert np.array_equal(found.scale, round_scale(found.scale, form.scale_dtype))
    plain = round_rows(weights.numpy(), form, "mse")
    assert loss(weights, found, inputs) < 0.5 * loss(weights, plain, inputs)


def test_integers_are_those_of_the_papers_column_by_column_update():
    weights, inputs, form = matrix(), correlated(192, 1), GROUPED
    found = rounded(weights, form, inputs)
    scale = torch.from_numpy(found.scale).repeat_interleave(32, 1)
    left, inverse, q = weights.double(), inputs.double().inverse(), torch.zeros_like(weights)
    for j in gptq.Columns.of(inputs, form).order:
        q[:, j] = (left[:, j] / scale[:, j]).round().clamp(-8, 7).float()
        left -= torch.outer(left[:, j] - q[:, j] * scale[:, j], inverse[j] / inverse[j, j])
        inverse -= torch.outer(inverse[j], inverse[j] / inverse[j, j])
    assert (q.numpy() == found.q).all(1).mean() > 0.9  # a near tie changes the rest of its row


@pytest.mark.parametrize("form", SPLIT[:2], ids=str)
def test_outlier_columns_take_up_the_others_errors(form):
    weights, inputs = matrix(), correlated(192, 1)
    found = rounded(weights, form, inputs)
    assert (found.outliers.q.shape, found.outliers.scale.shape) == ((44, 32), (44, 1))
    assert (found.q.shape, found.scale.shape) == ((44, 160), (44, form.groups(160)))
    # Given the rest, no values of those columns lose less, but for their own rounding.
    error = torch.from_numpy(found.dequantize()) - weights
    best = error.clone()
    best[:, :32] = -error[:, 32:] @ inputs[32:, :32] @ inputs[:32, :32].inverse()
    left, least = (torch.trace(e @ inputs @ e.T) for e in (error, best))
    assert left < 1.05 * least
    whole = rounded(weights, replace(form, outliers=0), inputs)
    assert left < 0.8 * loss(weights, whole, inputs)


def test_affine_groups_follow_the_activation_order():
    inputs = correlated(192, 1)
    found = rounded(matrix() + 1, AFFINE, inputs)
    by_activity = inputs.diagonal().argsort(descending=True).numpy()
    assert np.array_equal(found.group[by_activity], np.arange(192) // 32)
    assert found.zero.max() <= 15 and np.median(found.zero) < 7


def test_rows_make_up_for_each_other_by_as_much_as_predicted():
    weights, inputs, outputs = matrix(), correlated(192, 1), correlated(44, 2)
    one, two = (
        loss(weights, rounded(weights, GROUPED, inputs, g), inputs, outputs)
        for g in (None, outputs)
    )
    assert two < 0.7 * one
    predicted = gptq.row_costs(weights, outputs).sum() / outputs.trace()
    assert 0.7 < two / one / predicted < 1.3


@pytest.mark.parametrize("form", FORMS + SPLIT, ids=str)
def test_zero_rows_and_idle_channels_round_cleanly(form):
    weights, x = matrix(), torch.randn(3, 192)
    weights[0], weights[1, :64], x[:, :150] = 0, 0, 0
    for inputs in (x, 0 * x):
        found = rounded(weights, form, damped(moments_of(inputs), 0.02))
        assert (found.scale > 0).all() and not found.dequantize()[0].any()
        assert np.linalg.norm(found.dequantize() - weights.numpy()) < 0.2 * weights.norm()


def test_the_fast_products_are_plain_products():
    """This also fails if torch moves the oneDNN operator that `linear` calls."""
    x, weights = matrix(1100, 400), matrix(30, 400)
    assert torch.allclose(device.linear(x, weights), x @ weights.T, atol=1e-3)
    assert torch.allclose(device.linear(x, device.narrow(weights)), x @ weights.T, 0.01, 0.5)
    assert torch.allclose(moments_of(x), x.T @ x / 1100, atol=1e-5)
