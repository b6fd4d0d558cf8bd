import importlib.metadata
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake.backends import openvino
from edgemake.engine import keys
from edgemake.engine.placement import places_for
from edgemake.engine.scheduler import Engine
from edgemake.engine.sources import Sources
from edgemake.engine.step import Stage, Step
from edgemake.engine.store import Store
from edgemake.engine.versions import library_version


@dataclass(frozen=True)
class Pair:
    left: object
    right: object


values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "", "1", ".left"]),
    lambda inner: (
        st.lists(inner, max_size=2).map(tuple)
        | st.dictionaries(st.sampled_from([1, "1", ".left", ".right"]), inner, max_size=2)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=4,
)


@given(st.lists(values, min_size=2, max_size=8))
def test_params_differ_exactly_when_the_key_does_and_a_reason_is_given(choices):
    described = [{"params": keys.plain(value, set())} for value in choices]
    for value, description in zip(choices, described, strict=True):
        for other, other_description in zip(choices, described, strict=True):
            stored = json.loads(json.dumps(other_description))
            differ = repr(value) != repr(other)
            assert (keys.key_of(description) != keys.key_of(other_description)) == differ
            assert bool(keys.changes(stored, description)) == differ


@pytest.mark.parametrize("value", [Path("/a"), {1, 2}, object()])
def test_params_with_no_stable_form_are_refused(value):
    with pytest.raises(TypeError, match="cannot hold"):
        keys.plain(Pair(1, value), set())


def test_labels_estimates_and_paths_are_not_in_the_key(toys, build, root, tmp_path):
    (tmp_path / "here").write_text("same")
    (tmp_path / "there").write_text("same")
    here, there = ({"f": Store(root).file(tmp_path / name)} for name in ("here", "there"))
    first = build(toys.light("a", here))
    second = build(replace(toys.light("a", there, memory=5, disk=5), label="other"))
    assert (second.key, second.cached, toys.started) == (first.key, True, ["a"])


def test_an_unchanged_output_stops_the_rebuild(toys, build):
    build(toys.light("b", toys.light("a")))
    build(toys.light("b", toys.light("a", argument=1)))
    assert toys.started == ["a", "b", "a"]
    output = build(toys.light("b", toys.light("a", text="new")))
    assert output.files["text"].path.read_text() == "newb"


def test_a_dry_run_names_what_changed_and_runs_nothing(toys, build, explain, root, tmp_path):
    def graph(text):
        weights = {"model": Store(root).file(tmp_path / "weights")}
        return toys.light("c", toys.light("a", weights), toys.light("b", text=text))

    (tmp_path / "weights").write_text("one")
    assert explain(graph("x"))["a"] == ("run", "it was never built here")
    build(graph("x"))
    assert set(explain(graph("x")).values()) == {("cached",)}
    assert explain(graph("y")) == {
        "a": ("cached",),
        "b": ("run", 'text changed from "x" to "y"'),
        "c": ("waits", "it needs b"),
    }
    (tmp_path / "weights").write_text("two")
    assert explain(graph("x"))["a"] == ("run", "input in0/model changed")
    assert len(toys.started) == 3


def test_a_new_version_of_a_library_rebuilds(toys, build, explain, monkeypatch):
    step = toys.light("a", libraries=("numpy",))
    build(step)
    before = keys.library_version("numpy")
    monkeypatch.setattr(keys, "library_version", lambda name: "99")
    assert explain(step)["a"] == ("run", f'the version of numpy changed from "{before}" to "99"')


@pytest.fixture
def package(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "stage": """
import typing
from . import near
if typing.TYPE_CHECKING:
    import toy_package.hints
def run(job):
    from toy_package.late import VALUE
    if job.params:
        open(job.params, "a").write("# edited")
    return {"value": VALUE}
""",
        "near": "import toy_package.far\nfrom edgemake import errors",
        "far": "import json, toy_package.near",
        "late": "VALUE = 1",
        "hints": "",
        "unused": "",
    }
    folder = tmp_path / "toy_package"
    folder.mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


def test_the_key_covers_every_import_that_can_run_and_imports_none(package, tmp_path):
    for _ in ("parsed", "remembered"):
        assert list(Sources(tmp_path / "notes").closure("toy_package.stage")) == [
            "edgemake.errors",
            *(f"toy_package.{name}" for name in ("far", "late", "near", "stage")),
        ]
    assert "toy_package" not in sys.modules


def test_editing_code_rebuilds_only_the_stages_that_import_it(package, build, explain):
    step = Step(Stage("s", "toy_package.stage:run"), None)
    assert build(step).result == {"value": 1}
    (package / "unused.py").write_text("# edited")
    assert build(step).cached
    (package / "late.py").write_text("from toy_package import unused\nVALUE = 2")
    assert explain(step)["s"] == (
        "run",
        "the code of toy_package.late changed",
        "the code of toy_package.unused is new",
    )
    assert build(step).result == {"value": 2}


def test_an_output_is_not_kept_if_its_code_was_edited_as_it_ran(package, build, explain):
    step = Step(Stage("s", "toy_package.stage:run"), str(package / "late.py"))
    build(step)
    (package / "late.py").write_text("VALUE = 1")
    assert explain(step)["s"][0] == "run"


def test_code_edited_after_its_import_is_not_stored_under_the_new_key(package, script):
    body = f"""
        from edgemake.engine.step import Stage, Step
        sys.path.append({str(package.parent)!r})
        step = Step(Stage("s", "toy_package.stage:run", light=True), None)
        print(build(step)[step].result["value"])
        open({str(package / "late.py")!r}, "w").write("VALUE = 22")
        build(step)
    """
    assert [script(body).communicate()[0] for _ in range(2)] == ["1\n", "22\n"]


def test_the_key_covers_a_library_that_is_imported_and_not_declared(package, tmp_path):
    (package / "far.py").write_text("import rich, json\ndef late():\n    import numpy.linalg")
    step = Step(Stage("s", "toy_package.stage:run"), None)
    libraries = keys.describe(step, {}, Sources(tmp_path / "notes"))["libraries"]
    assert libraries == {name: library_version(name) for name in ("numpy", "rich")}


def test_what_is_compiled_for_this_cpu_is_not_sent_to_a_cluster(toys):
    means = SimpleNamespace(shared=True, on_ray=True)
    anywhere = Step(Stage("s", "toy_stages:step"), None)
    compiled = Step(openvino._COMPILE, None)
    user = replace(anywhere, inputs={"model": toys.light("link", compiled)})
    sent = ["cluster" in places_for(step, means) for step in (anywhere, compiled, user)]
    assert sent == [True, False, False]


def test_the_key_covers_the_classes_of_the_params(tmp_path):
    from edgemake.graph.layout import Format

    step = Step(Stage("s", "toy_stages:step"), {"q": Format(4)})
    assert "edgemake.graph.layout" in keys.describe(step, {}, Sources(tmp_path))["code"]


def test_a_dry_run_compares_with_the_last_build_of_its_own_subject(toys, build, root):
    for subject in ("mine", "other"):
        build(toys.light("a", text=subject), subject=subject)
    (found,) = Engine(Store(root), subject="mine").explain([toys.light("a", text="new")])
    assert found.reasons == ('text changed from "mine" to "new"',)


def test_one_change_in_every_layer_is_told_once():
    old, new = ({"params": {f"[{n}]": {".group": size} for n in range(30)}} for size in (32, 64))
    assert keys.changes(old, new) == ("[0].group changed from 32 to 64, and 29 more like it",)


@pytest.mark.parametrize(
    "name", ["torch", "executorch", "numpy", "PyYAML", "ruamel.yaml", "hydra-core"]
)
def test_a_librarys_version_is_the_one_in_its_metadata(name):
    assert library_version(name) == importlib.metadata.version(name)
    assert library_version(f"{name}-absent") is None
