"""A version names its code, in a clone, a copy and a wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import edgemake
from edgemake.version import PACKAGE, code_in, commit_in, version_of
from projects import commit, isolated_tools, run  # noqa: F401


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, tmp_path / "clone/pipeline/edgemake", ignore=ignore)


def test_a_version_has_the_commit_and_changes_with_any_code(package):
    top, plain = package.parents[1], version_of(package)
    assert (code_in(plain), commit_in(plain)) == (code_in(edgemake.__version__), None)
    run(top, "git", "init", "--quiet")
    for text in ("one", "two"):
        (top / "README.md").write_text(text)
        head = commit(top)
        assert version_of(package) == plain.replace("+", f"+g{head[:12]}.")
    (package / "errors.py").write_text("# edited")
    edited = version_of(package)
    assert commit_in(edited) is None and code_in(edited) != code_in(plain)


def test_an_apps_repository_and_a_stale_dist_info_name_no_commit(package, tmp_path):
    installed = package.rename(tmp_path / "edgemake")
    run(tmp_path, "git", "init", "--quiet")
    commit(tmp_path)
    (tmp_path / "edgemake-0.2.0+gabc.code0123.dist-info").mkdir()
    assert version_of(installed).endswith(f"+code{code_in(edgemake.__version__)}")


@pytest.mark.slow
def test_a_wheel_has_the_version_of_the_clone_that_it_was_built_from(package, tmp_path):
    top = package.parents[1]
    run(PACKAGE.parents[1], "cp", "-r", "conf", "recipes", "pyproject.toml", "README.md", top)
    shutil.copy(PACKAGE.parents[1] / ".gitignore", top)
    run(top, "git", "init", "--quiet")
    head = commit(top)
    run(top, "uv", "build", "--quiet", "--system-certs", "--wheel", "--python", sys.executable)
    zipfile.ZipFile(next(top.glob("dist/*.whl"))).extractall(tmp_path / "site")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    said = subprocess.check_output([sys.executable, "-m", "edgemake", "--version"], env=env)
    assert said.decode().split()[-1] == version_of(package)
    assert commit_in(version_of(package)) == head[:12]
