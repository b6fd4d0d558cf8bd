import numpy as np
import pytest

from edgemake.evaluate.metrics import RECALL, WER
from edgemake.evaluate.statistics import mean_and_error, share
from edgemake.tasks.common.figures import figure


@pytest.mark.parametrize("run", [1, 8])
def test_the_standard_error_is_the_spread_of_the_mean_even_for_related_neighbours(run):
    texts = np.random.default_rng(0).exponential(size=(300, 2048 // run)).repeat(run, axis=1)
    means, errors = np.transpose([mean_and_error(text) for text in texts])
    assert errors.mean() == pytest.approx(means.std(), rel=0.1)


@pytest.mark.parametrize("truth", [0.5, 0.9, 0.97])
def test_a_shares_interval_holds_the_truth_even_where_every_example_is_right(truth):
    found = [figure(RECALL, row) for row in np.random.default_rng(0).random((400, 32)) < truth]
    covered = [abs(each["recall"] - truth) < 1.96 * each["recall_error"] for each in found]
    assert np.mean(covered) > 0.93
    assert share(WER, [0] * 4, [10] * 4)["wer_error"] > 0.04
