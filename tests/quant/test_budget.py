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


def random_items(seed, count):
    """Each has a start that costs nothing, and options that mostly lose less as they cost more."""
    random = np.random.default_rng(seed)
    return [
        [(0, start), *((int(c), start * random.random()) for c in random.integers(1, 25, 3))]
        for start in random.lognormal(size=count)
    ]


def totals(items, chosen):
    return np.sum([options[at] for options, at in zip(items, chosen, strict=True)], 0)


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_is_kept_and_nearly_spent(seed):
    items = [
        [(1000 * c + seed, lost) for c, lost in x[1:]] + x[:1] for x in random_items(seed, 120)
    ]
    for room in (0, 2000, 150_000, 600_000):
        assert room - 25_000 < totals(items, budget.choose(items, room))[0] <= room


@pytest.mark.parametrize("seed", range(4))
def test_the_choice_is_the_best_of_all(seed):
    items = random_items(seed, 6)
    every = np.array([totals(items, picks) for picks in itertools.product(range(4), repeat=6)])
    best = every[every[:, 0] <= 40, 1].min()
    assert totals(items, budget.choose(items, 40))[1] == pytest.approx(best)


def test_a_classifier_that_frees_bytes_pays_for_the_blocks():
    items = [[(0, 1.0), (-10, 0.0)], [(0, 1.0), (5, 0.0)], [(0, 2.0), (5, 0.0)]]
    assert budget.choose(items, -4) == [1, 0, 1]


def test_a_later_rule_wins_and_a_stated_width_is_not_for_sale(tiny_llama, checked):
    rules = "quant.rules=[{match: '*.down', bits: 8}, {match: 'layers.1.*', bits: 4}]"
    found = checked(tiny_llama, "quant=best", rules, "quant.budget_mb=1")
    spec, layout = found.target.spec, found.target.layout
    assert [layout[f"layers.{i}.down"].bits for i in range(3)] == [8, 4, 8]
    assert layout["layers.1.down"] == Format(4, 32, "bf16")
    step = budget.allocate_step(spec, layout, found.quant, {}, {}, lambda layout: 0)
    assert set(step.params.free) == {f"layers.{i}.{m}" for i in (0, 2) for m in LINEARS[:-1]}
    assert any("holds every matrix at its widest" in p.message for p in found.problems)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quant=best", "quant.rules=[{match: 'layers.9.*', bits: 8}]"], "matches no matrix"),
        (["backend=vulkan", "quant.budget_mb=1"], "8 bits, which this backend cannot build"),
        (["quant=best", "quant.rules=[{match: '*.q'}]"], "changes nothing"),
        (["quant=best", "quant.group_size=48"], "use one of 32, 64"),
        (["quant=8da8w", "quant.group_size=32"], "has no effect"),
        (["quant=8da8w", "quant.outlier_columns=8"], "a multiple of 32 that is less than 64"),
        (["quant=8da8w", "quant.outlier_columns=64"], "a multiple of 32 that is less than 64"),
        (["quant=8da8w", "quant.budget_share=0.1"], "budget_share has no effect"),
        (["backend=vulkan", "quant.budget_share=0.1"], "budget_share widens matrices"),
        (["backend.kv_cache_bits=32", "export.dtype=fp16"], "kv_cache_bits is 32"),
        (["quant=fast", "export.link=false"], "needs the linker"),
        (["backend=vulkan", "quant.outlier_columns=32"], "has no effect"),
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


@pytest.mark.parametrize("option", ["best", "fast"])
def test_without_a_budget_a_share_is_spent_within_the_size_gate(tiny_llama, checked, option):
    def size(*overrides):
        return checked(tiny_llama, f"quant={option}", *overrides).estimate.file_bytes

    start = size("quant.budget_share=0")
    assert size() == pytest.approx(start * {"best": 1.04, "fast": 1.08}[option], abs=2)
    assert size(f"gates.max_size_mb={(start + 1000) / 1e6}") == pytest.approx(start + 1000, abs=2)


def test_a_share_is_of_the_file_that_stores_its_table_once(checked, tmp_path):
    tiny.save_model(tmp_path, tie_word_embeddings=True)
    start, grown = (
        checked(tmp_path, "quant=8da4w", f"quant.budget_share={share}").estimate.file_bytes
        for share in (0, 0.01)
    )
    assert grown == pytest.approx(1.01 * start, abs=2)


def test_a_groups_share_makes_no_other_method_calibrate(tiny_llama, checked):
    assert not checked(tiny_llama, "quant=best", "quant.method=mse").before_planning()


def test_another_budget_only_rounds_again(tiny_llama, checked, tmp_path):
    start = checked(tiny_llama, "quant=best", "quant.budget_share=0").estimate.file_bytes
    common = [f"source.uri={tiny_llama}", "quant=best", "quant.calibration.tokens=300"]
    for room in (4_000, 20_000):
        budget_mb = f"quant.budget_mb={(start + room) / 1e6}"
        built = api.build(None, [*common, budget_mb, "verify.enabled=false"], out=tmp_path / "out")
    ran = {stage.stage for stage in built.stages if stage.status != "cached"}
    assert ran - {"compile"} == {"allocate", "quantize", "link"}


def test_check_warns_of_calibration_that_is_idle_or_too_short(tiny_llama, checked, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.TEXT)

    def warnings(*overrides):
        found = checked(tiny_llama, f"quant.calibration.text={tmp_path / 'a.txt'}", *overrides)
        return " ".join(p.message for p in found.problems if p.severity == "warning")

    assert "has no effect" in warnings("quant=8da4w")
    assert "too few for rows of 128" in warnings("quant=best", "quant.calibration.tokens=100")
    assert not warnings("quant=best")
