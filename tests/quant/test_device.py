"""Calibration keeps its tensors on the device that it is given."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from edgemake.build import checking, stages
from edgemake.engine.step import Job, Step
from edgemake.engine.store import Store
from edgemake.quant import device, ranking, sampling, sensitivity, sequential
from edgemake.recipe.compose import compose
from second_device import DEVICE, SecondDevice

STAGES = {
    sampling: sampling.write_text,
    ranking: ranking.rank,
    sensitivity: sensitivity.measure,
    sequential: sequential.quantize,
}


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice():
        there = torch.ones(3).to(DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()
        assert (there * 2).cpu().numpy().tolist() == [2, 2, 2]


def test_each_stage_gives_the_same_on_a_second_device(tiny_llama, tmp_path, monkeypatch):
    overrides = [f"source.uri={tiny_llama}", "quant.method=guided", "quant.calibration.tokens=256"]
    composed = compose(None, overrides)
    checked = checking.check_recipe(composed, checking.load_model(composed, Store()))
    with stages.engine_for(composed, checked.model.store) as engine:
        quantize = stages.plan(checked, engine).program.steps.link.inputs["tensors"]
        steps = [*(quantize.inputs[name] for name in ("tokens", "orders", "guides")), quantize]
        done = engine.run(steps)
    # The CPU's choice of kernels goes by the device, and would round differently.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    device._fast_type.cache_clear()
    for (module, function), step in zip(STAGES.items(), steps, strict=True):
        given = {n: done[x].files if isinstance(x, Step) else x for n, x in step.inputs.items()}
        files = {name: {n: file.path for n, file in named.items()} for name, named in given.items()}
        outcomes = []
        for where in (torch.device("cpu"), DEVICE):
            monkeypatch.setattr(module, "best_device", lambda where=where: where)
            (out := tmp_path / f"{function.__name__}-{where}").mkdir()
            with SecondDevice() as second, sdpa_kernel(SDPBackend.MATH):
                result = function(Job(step.params, files, {}, out, lambda *_: None))
            outcomes.append((result, {path.name: path.read_bytes() for path in out.iterdir()}))
        assert second.calls > 100
        assert outcomes[0] == outcomes[1]
    device._fast_type.cache_clear()
