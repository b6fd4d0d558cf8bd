"""What a terminal shows is edgemake's own words."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest

from edgemake.commands.release import git
from edgemake.commands.release.project import init
from edgemake.errors import EdgemakeError
from projects import FLAT, add_origin, commit, isolated_tools, run  # noqa: F401


def test_dvc_draws_no_spinner_or_bar_on_a_terminal(tmp_path, tiny_llama):
    root = init(tmp_path).root
    run(root, "cp", "-R", tiny_llama, "checkpoint")
    (root / "recipes" / "chat.yaml").write_text(FLAT)
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "edgemake", "track", "chat"], {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, cwd=root, env=os.environ | env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux ends a terminal
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    lines = shown.decode().removesuffix("\x1b[0m").splitlines()
    assert lines[0] == "added checkpoint to DVC" and len(lines) == 2


def test_a_failure_of_git_keeps_its_cause_and_drops_its_hints(tmp_path):
    (root := tmp_path / "project").mkdir()
    run(root, "git", "init", "--quiet")
    (root / "a").touch()
    commit(root)
    add_origin(root)
    run(root, "git", "push", "origin", "HEAD")
    run(root, "git", "commit", "--amend", "-m", "Another")
    assert "hint:" in run(root, "git", "push", "origin", "HEAD", status=1)
    with pytest.raises(EdgemakeError, match="rejected") as caught:
        git.run(root, "push", "origin", "HEAD")
    assert "hint:" not in str(caught.value)
