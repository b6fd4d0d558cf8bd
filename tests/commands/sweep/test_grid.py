import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake.commands.sweep.grid import read_grid
from edgemake.errors import InputError
from edgemake.recipe.compose import Composer
from edgemake.recipe.overrides import parse_value, spell

DECLARED = """\
sweep:
  over:
    quant.group_size: [32, 64]
    quant:
      method: rtn,mse
    source.uri: [a, "b, é"]
"""


def axes(*words, recipe=None, root=None):
    grid = read_grid(Composer(recipe, root=root), words)
    return {axis.name: axis.values for axis in grid.axes}


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("quant.group_size=32,64,null", [32, 64, None]),
        ("+quant.group_size=range(32,129,32)", [32, 64, 96, 128]),
        ("gates.max_kl=range(0.1,0.35,0.1)", [0.1, 0.2, 0.3]),
        ("quant.method=choice(rtn,'mse')", ["rtn", "mse"]),
        ("quant=glob(8da*)", ["8da4w", "8da8w"]),
        ("metadata.eos_ids=[2],[2,3]", [[2], [2, 3]]),
        ("source.uri=./a [1],./é", ["./a [1]", "./é"]),
    ],
)
def test_an_axis_is_written_in_hydras_sweep_grammar(word, values):
    assert list(axes(word, "export.context_length=64").values()) == [values]


def test_a_recipe_declares_axes_and_the_command_line_replaces_them(tmp_path):
    recipe = tmp_path / "m.yaml"
    recipe.write_text(DECLARED)
    assert axes(recipe=recipe, root=tmp_path) == {
        "quant.group_size": [32, 64],
        "quant.method": ["rtn", "mse"],
        "source.uri": [str(tmp_path / "a"), str(tmp_path / "b, é")],
    }
    found = axes("quant.group_size=96,192", "quant.method=rtn", "source.uri=c", recipe=recipe)
    assert found == {"quant.group_size": [96, 192]}


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["quant.method=rtn"], "nothing to sweep"),
        (["params.a=range(50)", "params.b=range(50)"], "2,500 points, and the limit is 2,000"),
        (["params.a=range(10000000000000)"], "points, and the limit is 2,000"),
        (["params.a=1,2,3", "sweep.max_points=2"], "the limit is 2"),
        (["params.a=range(0)"], "no values"),
        (["params.a=range(1,5,0)"], "step of 0"),
        (["params.a=interval(0,1)"], "use range"),
        (["params.a=1,2", "params.a=3"], "given twice"),
        (["launcher.workers=1,2"], "does not change the artifact"),
    ],
)
def test_a_sweep_that_cannot_be_run_is_refused(words, says):
    with pytest.raises(InputError) as caught:
        axes(*words)
    assert says in str(caught.value)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
TEXTS = st.text("ab1e_.-'\"\\, []{}:é", max_size=6) | st.sampled_from(["inf", "No", "1e5", "null"])


@given(
    st.recursive(
        SCALARS | TEXTS,
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner),
        max_leaves=5,
    )
)
def test_a_value_spelled_as_an_override_reads_back(value):
    assert parse_value(spell(value)).value() == value
