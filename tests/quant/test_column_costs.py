import numpy as np
import pytest

from edgemake.graph.layout import Format
from edgemake.quant import rounding
from edgemake.quant.rounding import column_costs, round_rows

FORM = Format(4, 32, "bf16")


def matrix(seed, rows=256, columns=96):
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def test_small_and_spiky_columns_cost_most_and_dead_ones_least():
    weights = matrix(0)
    weights[:, 3] *= 0.2
    weights[7, 40] = 9
    weights[:, 70] = 0
    costs = column_costs([weights[:100], weights[100:]])
    assert set(np.argsort(costs)[-2:]) == {3, 40} and costs.argmin() == 70
    assert np.isfinite(column_costs([np.zeros_like(weights)])).all()


@pytest.mark.parametrize("seed", range(8))
def test_costs_never_raise_a_groups_weighted_error_however_rows_are_split(seed, monkeypatch):
    random = np.random.default_rng(seed)
    weights = matrix(seed, int(random.integers(5, 90)))
    costs = np.exp(2 * random.standard_normal(96, np.float32))
    weighed = round_rows(weights, FORM, "mse", costs).dequantize()
    plain = round_rows(weights, FORM, "mse").dequantize()
    ours, theirs = ((costs * (w - weights) ** 2).reshape(-1, 32).sum(1) for w in (weighed, plain))
    assert (ours <= theirs * 1.0001).all() and ours.sum() < 0.9 * theirs.sum()
    monkeypatch.setattr(rounding, "_CHUNK", 4 * 96)
    np.testing.assert_array_equal(round_rows(weights, FORM, "mse", costs).dequantize(), weighed)
