import itertools
import re

import numpy as np
import pytest

import tiny
from edgemake import api
from edgemake.errors import InputError
from edgemake.formats.flat.layout import LINEARS
from edgemake.graph.layout import Format
from edgemake.quant import budget


def random_problem(seed, layers):
    random = np.random.default_rng(seed)
    sizes = dict(zip(LINEARS, (9, 3, 3, 9, 24, 24, 24), strict=True))
    costs = {f"layers.{i}.{name}": size for i in range(layers) for name, size in sizes.items()}
    return {name: float(random.lognormal()) for name in costs}, costs


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_is_kept_and_nearly_spent(seed):
    gains, costs = random_problem(seed, 30)
    for room in (0, 2, 150, 1000, 2500, 2880):
        names = budget.choose(gains, costs, room)
        assert room - 24 < sum(costs[name] for name in names) <= room


@pytest.mark.parametrize("seed", range(4))
def test_the_choice_is_the_best_of_all(seed):
    gains, costs = random_problem(seed, 2)
    picks = np.array(list(itertools.product((0, 1), repeat=len(costs))))
    picks = picks[(picks[:, 4::7] == picks[:, 5::7]).all(1)]  # gate and up go together
    best = (picks @ list(gains.values()))[picks @ list(costs.values()) <= 70].max()
    chosen = budget.choose(
        gains, costs, 70, [(f"layers.{i}.gate", f"layers.{i}.up") for i in (0, 1)]
    )
    assert sum(gains[name] for name in chosen) == pytest.approx(best)


def test_a_classifier_that_frees_bytes_pays_for_the_blocks():
    gains = {"classifier": 1.0, "layers.0.q": 1.0, "layers.0.k": 2.0}
    costs = {"classifier": -10, "layers.0.q": 5, "layers.0.k": 5}
    assert budget.choose(gains, costs, -4) == ["classifier", "layers.0.k"]


def test_a_later_rule_wins_and_a_stated_width_is_not_for_sale(tiny_llama, checked):
    rules = "quant.rules=[{match: '*.down', bits: 8}, {match: 'layers.1.*', bits: 4}]"
    found = checked(tiny_llama, "quant=best", rules, "quant.budget_mb=1")
    spec, layout = found.target.spec, found.target.layout
    assert [layout[f"layers.{i}.down"].bits for i in range(3)] == [8, 4, 8]
    assert layout["layers.1.down"] == Format(4, 32, "bf16")
    step = budget.allocate_step(spec, layout, found.quant, {}, {}, lambda layout: 0)
    assert set(step.params.costs) == {f"layers.{i}.{m}" for i in (0, 2) for m in LINEARS[:-1]}
    assert any("holds every matrix at its widest" in p.message for p in found.problems)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quant=best", "quant.rules=[{match: 'layers.9.*', bits: 8}]"], "matches no matrix"),
        (["backend=vulkan", "quant.budget_mb=1"], "8 bits, which this backend cannot build"),
        (["quant=best", "quant.rules=[{match: '*.q'}]"], "changes nothing"),
        (["quant=best", "quant.group_size=48"], "use one of 32, 64"),
        (["quant=8da8w", "quant.group_size=32"], "has no effect"),
        (["quant=8da8w", "quant.budget_mb=1"], "none is free to change"),
        (["quant=none", "quant.budget_mb=1"], "none is free to change"),
        (["backend=llama2rs", "quant=gptq4", "quant.budget_mb=1"], "only 4-bit matrices"),
    ],
)
def test_check_names_a_setting_that_cannot_work(tiny_llama, checked, overrides, message):
    with pytest.raises(InputError, match=message):
        checked(tiny_llama, *overrides)


@pytest.mark.parametrize("tied", [False, True])
def test_check_names_the_least_budget(checked, tmp_path, tied):
    tiny.save_model(tmp_path, tie_word_embeddings=tied, vocab_size=4096)
    with pytest.raises(InputError) as raised:
        checked(tmp_path, "quant=8da4w", "quant.budget_mb=0.01")
    least = float(re.search(r"set it to ([\d.]+) or more", str(raised.value))[1])
    checked(tmp_path, "quant=8da4w", f"quant.budget_mb={least}")
    with pytest.raises(InputError):
        checked(tmp_path, "quant=8da4w", f"quant.budget_mb={least - 0.01}")
    start = checked(tmp_path, "quant=8da4w").estimate.file_bytes
    assert (least * 1e6 < start) == tied  # a tied table is smaller once, at 8 bits


def test_best_with_a_budget_builds_verifies_and_beats_the_default(tiny_llama, checked, tmp_path):
    common = [f"source.uri={tiny_llama}", "eval=quick", "eval.tokens=512"]
    plain = api.build(None, [*common, "quant=8da4w"], root=tmp_path, out=tmp_path / "plain")
    most = checked(tiny_llama, "quant=best").estimate.file_bytes + 12_000
    overrides = ["quant=best", "quant.calibration.tokens=2048", f"quant.budget_mb={most / 1e6}"]
    best = api.build(None, [*common, *overrides], root=tmp_path, out=tmp_path / "best")
    assert best.manifest["verified"] and best.model.stat().st_size <= most
    assert any(s.stage == "compile" and "8-bit, " in s.label for s in best.stages)
    assert best.metrics["kl"] < 0.7 * plain.metrics["kl"]


def test_check_warns_of_calibration_that_is_idle_or_too_short(tiny_llama, checked, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.TEXT)

    def warnings(*overrides):
        found = checked(tiny_llama, f"quant.calibration.text={tmp_path / 'a.txt'}", *overrides)
        return " ".join(p.message for p in found.problems if p.severity == "warning")

    assert "has no effect" in warnings("quant=8da4w")
    assert "too few for rows of 128" in warnings("quant=best", "quant.calibration.tokens=100")
    assert not warnings("quant=best")
