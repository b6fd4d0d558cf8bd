"""Verify holds the quantized weights to the checkpoint's: honest ones pass, and no others."""

import dataclasses
import pkgutil

import numpy as np
import pytest

from edgemake.build import checking, stages
from edgemake.engine.step import Job
from edgemake.engine.store import Store
from edgemake.errors import VerificationError
from edgemake.quant.schemes import SCHEMES
from edgemake.recipe.compose import compose

BEST = ("quant=best", "quant.calibration.tokens=256")
BACKENDS = {"8w": "openvino", "4w": "openvino", "q8_0": "llama2c", "gptq4": "llama2rs"}


@pytest.fixture
def check_weights(tiny_llama, tmp_path, monkeypatch):
    """Runs that stage here. A `fault` changes what it reads of the quantized weights."""

    def run(*overrides, fault=None, recipe=None):
        composed = compose(recipe, [*[f"source.uri={tiny_llama}"] * (not recipe), *overrides])
        checked = checking.check_recipe(composed, checking.load_model(composed, Store()))
        with stages.engine_for(composed, checked.model.store) as engine:
            step = stages.plan(checked, engine).verify.inputs["verify-weights"]
            done = engine.run(t for t in step.inputs.values() if not isinstance(t, dict))
        sets = {n: t if isinstance(t, dict) else done[t].files for n, t in step.inputs.items()}
        files = {n: {name: file.path for name, file in each.items()} for n, each in sets.items()}
        module = pkgutil.resolve_name(step.stage.run.partition(":")[0])
        original, quantized = module.open_both(files, step.params.spec)

        @dataclasses.dataclass
        class Damaged:
            def read(self, name, rows=slice(None)):
                return fault(name, quantized.read(name), original.weights.read(name))[rows]

        with monkeypatch.context() as patch:
            if fault:
                patch.setattr(module, "open_both", lambda *_: (original, Damaged()))
            return module.verify(Job(step.params, files, {}, tmp_path, lambda done, total: None))

    return run


def one_side_of_a_fold(name, values, original):
    """The hidden channels of one layer are reordered where they are written, but not read."""
    return original if name == "layers.1.down" else values


def scales_never_undone(name, values, original):
    return original if name.endswith("_norm") else values


def one_row_lost(name, values, original):
    return values * (np.arange(len(values)) != 7)[:, None] if name == "layers.2.up" else values


def a_norm_in_the_wrong_layer(name, values, original):
    return values[::-1] if name == "layers.0.attn_norm" else values


@pytest.mark.parametrize("method", ["rtn", "mse", pytest.param("guided", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ("none", "8a8w")])
def test_honest_weights_of_every_scheme_pass(check_weights, scheme, method):
    backend = [f"backend={BACKENDS[scheme]}"] if scheme in BACKENDS else []
    backend += ["backend=qnn", "backend.soc=SM8550"] * scheme.startswith("16a")
    text = ["quant.calibration.tokens=256"] * (method == "guided")
    assert check_weights(*backend, f"quant={scheme}", f"quant.method={method}", *text)["checks"]


@pytest.mark.parametrize("fault", [one_row_lost, a_norm_in_the_wrong_layer])
@pytest.mark.parametrize("outliers", [0, 32])
def test_a_damaged_quantize_stage_is_rejected(check_weights, fault, outliers):
    with pytest.raises(VerificationError, match=r"quantized layers\.\d\.\w+ is too far"):
        check_weights("quant=8da4w", f"quant.outlier_columns={outliers}", fault=fault)


def test_a_wrong_fold_is_rejected(check_weights):
    assert check_weights(*BEST)["figures"]["share_of_limit"] < 0.8
    with pytest.raises(VerificationError, match="output at layers.1.down is too far"):
        check_weights(*BEST, fault=one_side_of_a_fold)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("fault", [one_side_of_a_fold, scales_never_undone])
def test_a_wrong_fold_of_the_real_model_is_rejected(check_weights, fault):
    share = check_weights(*BEST, recipe="smollm2")["figures"]["share_of_limit"]
    assert share < 0.8
    with pytest.raises(VerificationError, match="is too far"):
        check_weights(*BEST, recipe="smollm2", fault=fault)
