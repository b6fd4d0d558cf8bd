import json
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from edgemake.errors import InputError
from edgemake.recipe.compose import compose
from edgemake.recipe.json_schema import json_schema
from edgemake.recipe.keys import all_keys
from edgemake.recipe.project import bundled_folder, list_recipes
from edgemake.recipe.yaml_file import dump_yaml, load_yaml

CLEAN = """\
quant:
  group_size: 64
  embedding:
    bits: 4
export:
  link: false
metadata:
  eos_ids: [2]
gates:
  max_kl: 0.5
"""
reuses_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def problems(recipe, *words):
    with pytest.raises(InputError) as caught:
        compose(recipe, words)
    assert all(problem.fix for problem in caught.value.problems)
    return caught.value.problems


def test_every_mistake_is_named_at_once_with_its_line_and_the_nearest_key(project):
    project(
        "m",
        """\
        defaults:
          - override /backend: xnpack
        quant:
          grup_size: 32
          method: mes
          rules:
            - {match: x, bits: 5}
        context_length: 512
        export: {link: maybe, context_length: 1}
        """,
    )
    found = problems("m", "metadata.bos=1", "eval.tokens=4.5")
    assert {(problem.where, problem.fix.partition(" Otherwise")[0]) for problem in found} == {
        ("recipes/m.yaml:2", "did you mean xnnpack?"),
        ("recipes/m.yaml:4", "did you mean quant.group_size?"),
        ("recipes/m.yaml:5", "did you mean mse?"),
        ("recipes/m.yaml:7", "set it to one of 4, 8, 16, 32 or null"),
        ("recipes/m.yaml:8", "did you mean export.context_length?"),
        ("recipes/m.yaml:9", "set it to true or false"),
        ("recipes/m.yaml:9", "set it to 2 or more"),
        ("command line: metadata.bos=1", "did you mean metadata.bos_id?"),
        ("command line: eval.tokens=4.5", "set it to a whole number"),
    }


@pytest.mark.parametrize(
    ("word", "says"),
    [
        ("backend.soc=SM8550", "backend=qnn"),
        ("quant.group_size=32,64", "edgemake sweep"),
        ("quant.group_size", "KEY=VALUE"),
        ("quant.group_size=true", "not a whole number"),
        ("~quant.grup_size", "did you mean quant.group_size"),
        ("metadata.eos_ids=[1,", "cannot be read"),
        ("quant=../../x", "has no option"),
        ("source.uri=", "not a path"),
        ("gates.max_kl=nan", "not a number"),
        ("export=fast", "not a mapping"),
    ],
)
def test_a_bad_override_is_explained(project, word, says):
    (problem,) = problems(None, word)
    assert says in str(problem)
    assert problem.where == f"command line: {word}"


def test_a_wrong_recipe_name_is_explained(project):
    project("my-model", "")
    assert "did you mean my-model?" in problems("my-modle")[0].fix
    assert "rename the file to v1-5.yaml" in problems(project("v1.5.yaml", ""))[0].fix
    assert "source.uri=./recipes" in problems("./recipes")[0].fix


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
ECHOES = "params:\n  a0: xxxxxxxx\n" + "".join(
    f"  a{i + 1}: {f'${{params.a{i}}}' * 20}\n" for i in range(9)
)
# 560 kB that would be 10 GB.
LONG_ALIASES = f"metadata:\n  extra:\n    a: &a {'x' * 500_000}\n    b: [{'*a,' * 20_000}]\n"
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))
BAD_FILES = {
    "a tag": ("params: !!python/object/apply:os.mkdir [made]\n", 1, "not allowed"),
    "a resolver": ("source:\n  uri: ${now:%Y}\n", 2, "resolvers do not run"),
    "a circle of references": ("params:\n  a: ${params.a}\n", 2, "never comes to a value"),
    "a wrong reference": ("eval:\n  window: ${export.context}\n", 2, "export.context_length"),
    "growing references": (ECHOES, 6, "grows past"),
    "growing aliases": (LAUGHS, 15, "more than 100,000 values"),
    "aliases of a long text": (LONG_ALIASES, 4, "more than 4,000,000 characters"),
    "nesting by aliases": (DEEP_ALIASES, 33, "nest more than"),
    "nesting by dots": ("quant" + ".a" * 450 + ": 1", 1, "nest more than"),
    "many keys": (json.dumps({"params": dict.fromkeys(range(5000), 1)}), 1, "more than 5,000"),
    "many references": ("params:\n  a: 1\n  b: " + "${.a}" * 501, 3, "more than 500 references"),
    "many defaults": (f"defaults: [{'tinyllama,' * 101}]", 1, "more than 100 entries"),
    "an alias in itself": ("params: &a\n  b: *a\n", 2, "no alias may hold itself"),
    "deep nesting": ("params: " + "[" * 99 + "]" * 99, 1, "nest more than"),
    "a duplicate": ("quant: {}\nexport: {}\nquant: {}\n", 3, "set twice, first on line 1"),
    "a dotted duplicate": ("quant: {method: rtn}\nquant.method: mse\n", 2, "set twice"),
    "a tab": ("quant:\n\tmethod: rtn\n", 2, "spaces, not tabs"),
    "two documents": ("quant: none\n---\nquant: 8da4w\n", 3, "more than one"),
    "latin-1": (b"\nsource: {uri: mod\xe8le}\n", 2, "not UTF-8"),
    "extending itself": ("\ndefaults: [m]\n", 2, "in a circle"),
    "extending nothing": ("defaults:\n  - _self_\n  - absent\n", 3, "has no absent"),
    "a wrong group": ("defaults:\n  - /qant: none\n", 2, "did you mean quant?"),
    "hydra's own keys": ("hydra:\n  searchpath: [pkg://os]\n", 2, "only composes"),
    "too large": ("#" * 1_000_001, None, "larger than"),
    "a list": ("- quant\n", None, "holds no keys"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_at_its_line_and_runs_nothing(project, tmp_path, case):
    text, line, says = BAD_FILES[case]
    project("m", text)
    problem = problems("m")[0]
    assert says in str(problem)
    assert problem.where == "recipes/m.yaml" + (f":{line}" if line else "")
    assert not (tmp_path / "made").exists()


def test_files_that_each_extend_the_next_twice_are_refused_at_the_limit(project):
    for level in range(30):
        project(f"m{level}", f"defaults: [m{level + 1}, /recipes/m{level + 1}@params]")
    project("m30", "")
    assert "more than 100 times" in problems("m0")[0].message


CIRCLE = {}
CIRCLE["params"] = CIRCLE


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([7], "recipe cannot be 7"),
        ([["m"]], "recipe cannot be"),
        ([None, {"quant": "none"}], "overrides cannot be"),
        ([None, None], "overrides cannot be None"),
        ([None, [("quant", "none")]], "overrides cannot be"),
        ([{"params": {"a": object()}}], "not plain data"),
        ([{"params": {"a": float("nan")}}], "not plain data"),
        ([CIRCLE], "not plain data"),
        ([{"quant": {"grup_size": 4}}], "recipe's dict\n.*\n  fix: did you mean quant.group_size"),
    ],
)
def test_a_wrong_argument_is_an_input_error(project, arguments, says):
    with pytest.raises(InputError, match=says):
        compose(*arguments)


def test_what_would_fill_the_memory_is_refused_under_a_cap_of_300_mb(project):
    long = f"params:\n  a: {'x' * 500_000}\n  l: [{'x' * 400_000}]\n"
    hostile = [
        *(LAUGHS, LONG_ALIASES, ECHOES, "params: " + "[" * 900_000),
        *(f"{long}  b: {echo * 400}\n" for echo in ("${.a}", "${.l}", "${oc.select:.a}")),
        f"{long}  b: ${{oc.decode:${{.a}}}}\n",
        "params:\n  a0: [x]\n"
        + "".join(f"  a{i + 1}: {[f'${{params.a{i}}}'] * 9}\n" for i in range(12)),
    ]
    paths = [project(f"m{index}", text) for index, text in enumerate(hostile)]
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (300 << 20,) * 2)\n"
        "from edgemake.recipe.compose import InputError, compose\n"
        "for path in sys.argv[1:]:\n"
        "    try: compose(path)\n"
        "    except InputError as error: print(error.problems[0].message)"
    )
    said = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).splitlines()
    assert len(said) == len(hostile)
    assert all(re.search("more than|grows past|nesting", line) for line in said), said


SAVED = {
    "bom and crlf": CLEAN.replace("\n", "  # why\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "quoted": CLEAN.replace("64", '"64"').replace(": 4", ": '4'").replace("false", '"false"'),
    "spelled": CLEAN.replace("64", "64.0").replace("false", "No").replace("0.5", "5e-1"),
    "one id": CLEAN.replace("[2]", "2"),
    "empty sections": f"---\n{CLEAN}params:\neval:\n---\n",
    "merge key": CLEAN.replace("bits: 4", "<<: &narrow {bits: 8}\n    bits: 4"),
    "json": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_recipe(project, form):
    project("clean", CLEAN)
    project("saved", SAVED[form])
    assert repr(compose("saved").recipe) == repr(compose("clean").recipe)


WORD = st.text(st.characters(codec="utf-8"), max_size=6).filter(
    lambda text: not text[:1].isdigit() and text[:1] not in "+-." and not text.isalpha()
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORD


def nested(keys, scalars):
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=8,
    )


@reuses_files
@given(nested(WORD, SCALARS))
def test_what_pyyaml_writes_is_read_back(project, value):
    assert load_yaml(project("any", yaml.safe_dump(value).encode())) == value


@reuses_files
@given(nested(WORD, SCALARS | st.sampled_from(["1e5", "010", "1:30", "No", "nUll", "<<"])))
@example(value={"\x85": "a\u2028b"})
def test_what_we_write_is_read_back(project, value):
    assert load_yaml(project("any", dump_yaml(value).encode())) == value


NAMES = st.sampled_from(sorted({"0", "defaults", *(key[-1] for key in all_keys())}))
PATHS = st.sampled_from(["defaults", *map(".".join, all_keys())])
ODD = st.sampled_from(["${quant}", "${", "???", "none", "m", "../m", "_self_", "@", 10**400])


@settings(reuses_files, max_examples=100)
@given(st.dictionaries(PATHS, nested(NAMES, SCALARS | ODD), max_size=3))
def test_any_data_gives_a_recipe_or_located_problems(project, data):
    project("m", yaml.safe_dump(data).encode())
    try:
        json.dumps(compose("m").portable(), allow_nan=False)
    except InputError as error:
        assert all(problem.where for problem in error.problems)


def test_the_published_json_schema_is_current():
    published = json.loads((bundled_folder() / "docs" / "recipe.schema.json").read_text())
    fix = "python -m edgemake.recipe.json_schema > docs/recipe.schema.json"
    assert published == json_schema(), fix


def test_the_json_schema_takes_good_recipes_and_flags_bad_ones(project):
    jsonschema.Draft7Validator.check_schema(json_schema())
    validator = jsonschema.Draft7Validator(json_schema())
    good = [yaml.safe_load(CLEAN), {"quant": "8da8w", "quant.method": "mse"}]
    for recipe in [*good, compose(None).portable(), *map(load_yaml, list_recipes().values())]:
        validator.validate(recipe)
    bad = [{"quant": {"grup_size": 32}}, {"export": {"link": "x"}}, {"backend": {"name": "tpu"}}]
    assert not any(map(validator.is_valid, bad))


def test_a_quoted_number_is_a_number_in_params_but_text_in_extra(project):
    project("m", "params: {rope_theta: '1e4'}\nmetadata: {extra: {version: '1.10'}}\n")
    recipe = compose("m").recipe
    assert (recipe.params, recipe.metadata.extra) == ({"rope_theta": 1e4}, {"version": "1.10"})


@pytest.mark.parametrize(
    "text, says",
    [
        ("metadata:\n  extra:\n    title:\xa0one\n    other: 2\n", "no-break space"),
        ("metadata:\n  extra:\n  \xa0\xa0title: one\n", "no-break space"),
        ("metadata:\n  extra: {title:\xa0one}\n", "no-break space"),
        ("```yaml\nquant: none\n```\n", "remove the ``` lines"),
    ],
)
def test_what_comes_with_pasting_from_a_page_is_named(tmp_path, text, says):
    (tmp_path / "pasted.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=says):
        compose(tmp_path / "pasted.yaml")
