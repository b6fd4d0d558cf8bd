"""A project's Python files: what runs, what a key covers, and who is blamed."""

import shutil
import sys

import pytest

from edgemake.engine.keys import describe
from edgemake.engine.scheduler import Engine
from edgemake.engine.sources import Sources
from edgemake.engine.step import Stage, Step
from edgemake.engine.store import Store
from edgemake.engine.versions import library_version
from edgemake.errors import InputError
from edgemake.plugins.code import distrusting, read_code

FILES = {
    "models/my-net.py": """\
import json
import near
import shared.sizes
from . import cousin

def run(job):
    from shared import late
    return {"value": near.A + shared.sizes.B + cousin.C + late.D // job.params}
""",
    "models/near.py": "A = 1",
    "models/cousin.py": "from near import A\nC = 100 * A",
    "models/json.py": "raise SystemExit('hides the standard library')",
    "models/unused.py": "",
    "shared/__init__.py": "",
    "shared/sizes.py": "B = 10",
    "shared/late.py": "def unused():\n    import yaml\nD = 1000",
}


@pytest.fixture
def root(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


def step_of(root, divisor=1, light=False):
    module = read_code(root / "models/my-net.py", root).load()
    return Step(Stage("own", f"{module.__name__}:run", light=light), divisor)


def build(step, tmp_path):
    with Engine(Store(tmp_path / "store")) as engine:
        reasons = engine.explain([step])[0].reasons
        return engine.run([step])[step], reasons


@pytest.mark.parametrize("light", [True, False])
def test_an_edit_of_any_file_that_runs_gives_a_new_output_in_the_same_process(
    root, tmp_path, light
):
    assert build(step_of(root, light=light), tmp_path)[0].result == {"value": 1111}
    (root / "models/unused.py").write_text("# edited")
    assert build(step_of(root, light=light), tmp_path)[0].cached
    (root / "shared/late.py").write_text("def unused():\n    import yaml\nD = 2000")
    output, reasons = build(step_of(root, light=light), tmp_path)
    assert output.result == {"value": 2111}
    assert reasons == ("the code of ./models/my-net.py changed",)
    assert not {"near", "shared", "models"} & set(sys.modules)


def test_a_key_covers_the_libraries_and_neither_the_folder_nor_line_ends(root, tmp_path):
    moved = shutil.copytree(root, tmp_path / "moved")
    (moved / "models/cousin.py").write_bytes(b"from near import A\r\nC = 100 * A")
    here, there = (describe(step_of(each), {}, Sources(tmp_path)) for each in (root, moved))
    assert here == there
    assert [*here["libraries"].values()] == [library_version("pyyaml")]


def test_a_key_follows_a_package_that_no_version_describes(root, tmp_path, monkeypatch):
    (tmp_path / "training_code.py").write_text("A = 1")
    monkeypatch.syspath_prepend(tmp_path)
    (root / "models/near.py").write_text("def late():\n    import training_code")
    step = Step(Stage("s", "toy_stages:step"), read_code(root / "models/near.py", root))
    assert "training_code" in describe(step, {}, Sources(tmp_path / "notes"))["code"]


def test_what_the_file_raises_in_a_worker_names_its_line(root, tmp_path):
    with pytest.raises(InputError, match=r"my-net\.py raised ZeroDivisionError") as caught:
        build(step_of(root, divisor=0), tmp_path)
    assert caught.value.problems[0].where == "models/my-net.py:8"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (b"\nA = (", "not valid Python"),
        (b"\nimport absent_library", "No module named 'absent_library'"),
        (b"import sys\nsys.exit(0)", "SystemExit"),
    ],
)
def test_a_file_that_cannot_load_is_refused_at_its_line(root, source, says):
    (root / "models/near.py").write_bytes(source)
    with pytest.raises(InputError, match=says) as caught:
        step_of(root)
    assert caught.value.problems[0].where == "models/near.py:2"


def test_only_the_projects_own_and_trusted_files_are_read(root, tmp_path):
    (tmp_path / "outside.py").write_text("")
    (root / "link.py").symlink_to(tmp_path / "outside.py")
    for path in (tmp_path / "outside.py", root / "link.py"):
        with pytest.raises(InputError, match="not inside the project"):
            read_code(path, root)
    with distrusting("m@1.0.0"), pytest.raises(InputError, match="--trust-code"):
        step_of(root)
