import numpy as np
import pytest

from edgemake.evaluate.statistics import mean_and_error


@pytest.mark.parametrize("run", [1, 8])
def test_the_standard_error_is_the_spread_of_the_mean_even_for_related_neighbours(run):
    texts = np.random.default_rng(0).exponential(size=(300, 2048 // run)).repeat(run, axis=1)
    means, errors = np.transpose([mean_and_error(text) for text in texts])
    assert errors.mean() == pytest.approx(means.std(), rel=0.1)
