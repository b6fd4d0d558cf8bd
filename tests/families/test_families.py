"""Every family against transformers, in each of the tiny configs that its file lists."""

import pytest
import torch

import tiny
from edgemake.build import stages
from edgemake.checkpoint.weights import open_weights
from edgemake.commands.sweep.skipping import least_bytes
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.graph.ops import operations
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.runtime.generate import TextRunner
from edgemake.runtime.open import open_runner
from logits import TEXTS, build, checked, largest_error

CASES = [
    pytest.param(name, case, id=f"{name}-{case}") for name, f in FAMILIES.items() for case in f.TINY
]
UNLIKE = ("gpt2", "gemma4_text", "qwen3_5_text")
FIRST = [pytest.param(name, next(iter(f.TINY)), id=name) for name, f in FAMILIES.items()]
# Calibrating takes seconds, so only the graphs that are least like Llama's are in every run.
CALIBRATED = [
    pytest.param(*each.values, id=each.id, marks=[pytest.mark.slow] * (each.id not in UNLIKE))
    for each in FIRST
]
RING = ["export.context_length=256", "export.prefill_chunk=40"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint's folder, and transformers' logits for each of the texts."""
    made = {}

    @torch.no_grad()
    def save(name, case):
        if (name, case) not in made:
            folder = tmp_path_factory.mktemp(name)
            model = tiny.save_model(folder, name, **FAMILIES[name].TINY[case])
            made[name, case] = folder, model(torch.tensor(TEXTS), use_cache=False).logits.numpy()
        return made[name, case]

    return save


def test_every_family_has_a_tiny_config():
    assert all("TINY" in vars(family) and family.TINY for family in FAMILIES.values())


@pytest.mark.parametrize(("name", "case"), CASES)
def test_the_interpreter_matches_transformers(saved, name, case):
    folder, expected = saved(name, case)
    found = checked(folder, *RING)
    assert found.model.checkpoint.family == name
    assert not [p.message for p in found.model.checkpoint.problems]
    files = {name: file.path for name, file in found.model.fetched.files.items()}
    spec = found.target.spec
    assert largest_error(ReferenceRunner(spec, open_weights(files, spec), 256), expected) < 1e-3


@pytest.mark.parametrize(("name", "case"), CASES)
def test_a_float_file_matches_transformers(saved, name, case, tmp_path, record_property):
    folder, expected = saved(name, case)
    built = build(folder, tmp_path / "out", "quant=none", *RING)
    record_property("error", error := largest_error(open_runner(built.model), expected))
    assert error < 1e-3
    assert 0 < least_bytes(checked(folder, "quant=none", *RING)) <= built.model.stat().st_size


@pytest.mark.parametrize(("name", "case"), FIRST)
def test_the_portable_backend_matches_transformers_or_names_the_operation(
    saved, name, case, tmp_path
):
    folder, expected = saved(name, case)
    if "delta_rule" in operations(checked(folder).target.spec.parts):
        with pytest.raises(
            InputError, match="operation delta_rule, which the portable backend lacks"
        ):
            checked(folder, "backend=portable")
    else:
        built = build(folder, tmp_path / "out", "backend=portable", *RING)
        assert largest_error(open_runner(built.model), expected) < 1e-3


@pytest.mark.parametrize(("name", "case"), FIRST)
def test_the_text_runner_says_the_same_twice(saved, name, case, tmp_path):
    built = build(
        saved(name, case)[0], tmp_path / "out", *RING, "quant=8da4w", "metadata.eos_ids=[0]"
    )
    runner = TextRunner(built.model, built.out / built.manifest["tokenizer_file"])
    first, _, again = (
        runner.generate(p, max_new_tokens=40).text for p in (tiny.TEXT, "Why?", tiny.TEXT)
    )
    assert first
    assert again == first


@pytest.mark.parametrize(("name", "case"), CALIBRATED)
def test_best_loses_less_than_plain_4_bits(saved, name, case, tmp_path, record_property):
    more = [*RING, "eval=quick", "eval.tokens=512"]
    default = build(saved(name, case)[0], tmp_path / "a", *more, "quant=8da4w")
    best = build(
        saved(name, case)[0], tmp_path / "b", *more, "quant=best", "quant.calibration.tokens=2048"
    )
    record_property("kl", (default.metrics["kl"], best.metrics["kl"]))
    assert best.manifest["verified"]["ran_on"]
    assert 0 < best.metrics["kl"] < default.metrics["kl"]
    assert (
        default.model.stat().st_size
        <= stages.check(None, [f"source.uri={saved(name, case)[0]}", *more]).file_bytes
    )
