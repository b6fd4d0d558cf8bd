"""Faults that are planted while a step's file is linked."""

import numpy as np
import pytest

from edgemake import api
from edgemake.build import checking, stages
from edgemake.engine.step import Job, Stage, Step
from edgemake.engine.store import Store
from edgemake.linker import stage as link_stage
from edgemake.linker import weights as link_weights
from plans import publish_plan, with_model


def swap_layers(key, read):
    layers = {"layers.1.": "layers.2.", "layers.2.": "layers.1."}
    return read(layers.get(key[:9], key[:9]) + key[9:])


def shift_positions(key, read):
    return np.roll(read(key), 1, 0) if key == "positions" else read(key)


def scaled(name, factor):
    def fault(key, read):
        return read(key) * np.float32(factor if key == name else 1)

    fault.__name__ = name
    return fault


halve_a_scale = scaled("layers.1.o:scale", 0.5)


def assert_rejected(composed, fault, tmp_path, monkeypatch):
    checked = checking.check_recipe(composed, checking.load_model(composed, store := Store()))
    with stages.engine_for(composed, store) as engine:
        plan = stages.plan(checked, engine)
        good = engine.run(plan.wanted)
        honest, inputs = link_weights.ModelTensors.raw, plan.program.link.inputs

        def faulty(self, key, rows=slice(None)):
            return fault(key, lambda name: honest(self, name))[rows].astype(honest(self, key).dtype)

        monkeypatch.setattr(link_weights.ModelTensors, "raw", faulty)
        files = {n: {f: x.path for f, x in good[t].files.items()} for n, t in inputs.items()}
        results = {name: good[step].result for name, step in inputs.items()}
        linked = link_stage.link_model(
            Job(plan.program.link.params, files, results, tmp_path, print)
        )
        file = {"file": {path.name: store.file(path) for path in tmp_path.glob("*.pte")}}
        broken = Step(Stage("given", "given:pass_on", light=True), linked, file)
        verify = with_model(plan.verify, broken)
        outputs = {**good, plan.verify: engine.run([verify], keep_going=True)[verify]}
    with pytest.raises(api.VerificationError, match="not those of the same weights in PyTorch"):
        publish_plan(plan, outputs, tmp_path / "out")
    assert not (tmp_path / "out").exists()
