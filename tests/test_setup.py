"""What a machine needs, and what is said where it lacks that."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from system import system_program

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_program_skips_its_tests_except_under_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="apt-get install chromium-driver") as raised:
        system_program("chromedriver")
    assert raised.type is outcome.Exception


def test_windows_is_pointed_to_wsl():
    script = "import sys; sys.modules['fcntl'] = None; import edgemake.__main__"
    done = subprocess.run([sys.executable, "-c", script, "build"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (1, 1, True)


def test_nothing_tells_a_user_to_fetch_edgemake_by_name():
    files = [*REPOSITORY.glob("pipeline/**/*.py"), *REPOSITORY.glob("docs/**/*.md")]
    by_name = re.compile(r"pip install ['\"]?edgemake")
    assert [p for p in (*files, REPOSITORY / "README.md") if by_name.search(p.read_text())] == []
