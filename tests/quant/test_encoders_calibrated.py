"""The calibrated methods and a size budget, on a model that reads whole texts."""

import numpy as np
import pytest

import encoders
from edgemake.evaluate.steps import DEFAULT_TEXT
from logits import build


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    encoders.save_bert(folder := tmp_path_factory.mktemp("bert"))
    encoders.save_modules(folder, {"pooling_mode_mean_tokens": True})
    (text := tmp_path_factory.mktemp("text") / "end.txt").write_text(
        DEFAULT_TEXT.read_text()[3000:]
    )

    def run(*overrides, calibrated=True):
        more = [f"quant.calibration.text={text}", "quant.calibration.tokens=2048"] * calibrated
        scored = ("eval=quick", "eval.tokens=1000")
        return build(folder, tmp_path_factory.mktemp("out"), *overrides, *more, *scored)

    return run


def test_calibration_and_then_a_budget_each_lose_less(built):
    plain, best = built("quant=8da4w", calibrated=False), built("quant=best")
    budget = round(best.model.stat().st_size / 1e6 + 0.17, 3)
    wider = built("quant=best", f"quant.budget_mb={budget}")
    assert best.model.stat().st_size < wider.model.stat().st_size <= budget * 1e6
    assert (np.diff([each.metrics["cosine"] for each in (plain, best, wider)]) > 0).all()
