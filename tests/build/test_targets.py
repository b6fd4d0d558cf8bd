"""One recipe, several files."""

import json

import pytest

from edgemake import api
from edgemake.recipe.compose import compose

TARGETS = "targets:\n  full: {}\n  small:\n    quant: q8_0\n    export.context_length: 64\n"


@pytest.fixture
def recipe(tmp_path, tiny_llama):
    def write(text=TARGETS, head="backend: llama2c\n"):
        (tmp_path / "recipes").mkdir(exist_ok=True)
        path = tmp_path / "recipes/m.yaml"
        path.write_text(f"source: {{uri: {json.dumps(str(tiny_llama))}}}\n{head}{text}")
        return path

    return write


def listing(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_target_is_the_recipe_with_its_own_groups_and_keys(recipe):
    head = "quant: {group_size: 32}\nbackend: {decode_path: false}\n"
    text = (
        "targets:\n  android:\n  small: {quant: {group_size: 64}}\n"
        "  s23: {backend: {name: qnn, soc: SM8550}, quant: 16a8w}\n  ios: {backend: coreml}\n"
    )
    words = ["export.context_length=99", "targets.small.export.context_length=77"]
    found = {n: each.recipe for n, each in compose(recipe(text, head), words).targets.items()}
    assert {
        name: (each.backend.name, each.quant.scheme, each.export.context_length)
        for name, each in found.items()
    } == {
        "android": ("xnnpack", "auto", 99),
        "small": ("xnnpack", "auto", 77),
        "s23": ("qnn", "16a8w", 99),
        "ios": ("coreml", "8w", 99),
    }
    assert (found["small"].quant.group_size, found["s23"].backend.soc) == (64, "SM8550")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "targets:\n  a: {}\n  b:\n    quant: {grup_size: 3}",
            r"target b: quant.grup_size.*\n.*:6",
        ),
        ("targets: {a: {quant: 8da4w}, b: {quant: 4w}}", r"(?s)target a: .*target b: "),
        ("targets: {a: {quant: nine}}", "target a: quant has no option nine"),
        ("targets: {a: {source: {uri: x}}}", "which all targets share"),
        ("targets: {../a: {}}", "cannot name a target"),
        ("targets: {a: {}, A: {}}", "cannot name a target"),
        ("targets: {a: qnn}", "is not a mapping"),
        ("targets: [a, b]", "not a mapping"),
    ],
)
def test_a_mistake_is_named_with_its_target(recipe, text, said):
    with pytest.raises(api.InputError, match=said):
        api.check(recipe(text))


def test_each_target_has_the_bytes_of_its_own_build_and_only_a_changed_one_rebuilds(
    recipe, tmp_path
):
    store, out = api.Store(tmp_path / "store"), tmp_path / "artifacts/m"
    built = api.build(recipe(), store=store)
    assert [each.stage for each in built.stages if each.status == "ran"].count("tokenizer") == 1
    assert json.loads((out / "metrics.json").read_text()).keys() == {"full", "small"}
    words = ["quant=q8_0", "export.context_length=64"]
    alone = api.build(recipe(""), words, out=tmp_path / "alone", store=store)
    assert listing(alone.out) == listing(out / "small")
    again = api.build(recipe(TARGETS.replace("64", "32")), store=store)
    ran = {n for n, t in again.targets.items() if any(s.status == "ran" for s in t.stages)}
    assert ran == {"small"}
    with pytest.raises(api.InputError, match="holds the targets full, small"):
        api.run(out, "Hello")


def test_a_target_that_fails_its_gate_leaves_every_target_as_it_was(recipe):
    out = api.build(recipe()).out
    before = listing(out)
    text = TARGETS.replace("{}", "{quant: q8_0}") + "    gates: {max_size_mb: 0.01}\n"
    with pytest.raises(api.VerificationError, match="target small: .*max_size_mb"):
        api.build(recipe(text))
    assert listing(out) == before


def test_the_folder_follows_the_recipes_targets_and_keeps_the_users_files(recipe):
    out = api.build(recipe("")).out
    plain = listing(out)
    api.build(recipe())
    assert {each.name for each in out.iterdir()} == {
        "full",
        "small",
        "manifest.json",
        "metrics.json",
    }
    (out / "small/notes.txt").write_text("mine")
    api.build(recipe(""))
    assert listing(out) == plain | {"small/notes.txt": b"mine"}
    assert not (out / "full").exists()


def test_a_sweep_over_backends_takes_each_ones_own_scheme_and_keys(recipe):
    words = ["backend=xnnpack,llama2c,coreml", "backend.decode_path=false"]
    swept = api.sweep(recipe("", "quant: 8da4w\n"), words, dry_run=True)
    assert [point.status for point in swept.points] == ["planned"] * 3
    assert "backend=coreml takes its own quant=8w" in str(swept.problems)
    assert swept.points[2].overrides == ("quant=8w", "backend=coreml")


@pytest.mark.slow
def test_a_sweep_builds_scores_and_times_qnn_and_openvino(recipe):
    words = ["backend=qnn,openvino", "backend.soc=SM8550", "export.context_length=64"]
    more = ["quant.calibration.tokens=256", "eval.tokens=128"]
    swept = api.sweep(recipe("", "quant: 8da4w\n"), [*words, *more])
    assert swept.exit_status == 0, swept.problems
    assert [0 < point.metrics["kl"] < 0.1 for point in swept.points] == [True, True]
    assert api.check(swept.recipe_file).recipe["quant"]["scheme"] in ("16a8w", "8w")
