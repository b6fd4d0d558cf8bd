"""Where edgemake rounds by itself, it rounds as torchao does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import quant_primitives as ao

from edgemake.graph.layout import Format
from edgemake.interpreter.reference import round_activations
from edgemake.quant import gptq
from edgemake.quant.rounding import round_rows

SEEDS = st.integers(0, 2**32 - 1)
FORMATS = [Format(4, 32), Format(4, 96), Format(8), Format(8, 32), Format(4, 64, affine=True)]


def matrix(seed):
    random = np.random.default_rng(seed)
    values = random.standard_t(4, (12, 192)) * 10.0 ** random.integers(-3, 2)
    return torch.from_numpy(values.astype(np.float32))


def torchaos(values, form, mapping="SYMMETRIC"):
    """Integers, scales and what they stand for."""
    block, kind = (1, form.group_size or values.shape[1]), "ASYMMETRIC" if form.affine else mapping
    grid = torch.int8, *form.limits
    scale, zero = ao.choose_qparams_affine(values, ao.MappingType[kind], block, *grid, eps=1e-30)
    q = ao.quantize_affine(values, block, scale, zero, *grid)
    return q, scale.reshape(len(values), -1), ao.dequantize_affine(q, block, scale, zero, *grid)


def assert_same_steps(ours, theirs, steps):
    """torchao multiplies by 1 / scale, so a value within 1e-4 of a tie may fall the other way."""
    apart = torch.as_tensor(ours) != theirs
    assert ((torch.as_tensor(ours) - theirs).abs() <= 1).all()
    assert ((steps[apart] % 1 - 0.5).abs() < 1e-4).all()


@pytest.mark.parametrize("form", FORMATS, ids=repr)
@given(SEEDS)
def test_plain_rounding_gives_torchaos_scales_and_integers(form, seed):
    values = matrix(seed)
    ours, (q, scale, stood_for) = round_rows(values.numpy(), form, "rtn"), torchaos(values, form)
    np.testing.assert_allclose(ours.scale, scale, rtol=1e-6)
    assert_same_steps(ours.q, q, values / scale.repeat_interleave(192 // scale.shape[1], 1))
    same = ours.q == q.numpy()
    np.testing.assert_allclose(ours.dequantize()[same], stood_for.numpy()[same], rtol=1e-6)


@pytest.mark.parametrize("form", FORMATS, ids=repr)
@given(SEEDS)
def test_the_scale_search_loses_no_more_than_torchaos_grid_that_clips_nothing(form, seed):
    values = matrix(seed)
    theirs = torchaos(values, form, "SYMMETRIC_NO_CLIPPING_ERR")[2]
    ours = torch.from_numpy(round_rows(values.numpy(), form, "mse").dequantize())
    assert (ours - values).square().sum() <= 1.0001 * (theirs - values).square().sum()


@pytest.mark.parametrize("form", [Format(8), Format(4), Format(4, affine=True)], ids=repr)
@given(SEEDS)
def test_gptq_starts_from_torchaos_grid_that_clips_nothing(form, seed):
    values = matrix(seed)
    scale = torchaos(values, form, "SYMMETRIC_NO_CLIPPING_ERR")[1]
    np.testing.assert_allclose(gptq._grid(values.T, form)[0], scale[:, 0], rtol=1e-6)


@given(SEEDS)
def test_activations_are_rounded_as_torchao_rounds_each_token(seed):
    x, grid = matrix(seed), (torch.int8, -128, 127)
    x[0].abs_()  # the range must still hold 0
    scale, zero = ao.choose_qparams_affine(x, ao.MappingType.ASYMMETRIC, (1, 192), *grid, eps=1e-30)
    q = ao.quantize_affine(x, (1, 192), scale, zero, *grid).float() - zero[:, None]
    steps = round_activations(x) / scale[:, None]
    np.testing.assert_allclose(steps, steps.round(), atol=1e-3)
    assert_same_steps(steps.round(), q, x / scale[:, None])
