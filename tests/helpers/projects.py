"""git and DVC for tests: real ones, which see none of this machine's settings."""

import os
import shutil
import subprocess
from contextlib import chdir

import pytest

from edgemake.commands.release.project import init
from edgemake.commands.release.track import build_tracked, track

FLAT = "backend: llama2c\nsource: {uri: checkpoint}\n"  # the cheapest build: it needs no torch


@pytest.fixture(scope="module", autouse=True)
def isolated_tools(tmp_path_factory):
    """Import this into a test module to use it."""
    home = tmp_path_factory.mktemp("settings")
    (home / "git").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    (home / "config").write_text("[core]\nanalytics = false\ncheck_update = false\n")
    settings = {
        "GIT_CONFIG_GLOBAL": home / "git",
        "GIT_CONFIG_NOSYSTEM": 1,
        "DVC_GLOBAL_CONFIG_DIR": home,
        "DVC_SYSTEM_CONFIG_DIR": home / "system",
        "DVC_SITE_CACHE_DIR": home / "site",
        "DVC_NO_ANALYTICS": 1,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, str(value))
        for name in [name for name in os.environ if name.startswith("DVC_STUDIO")]:
            patch.delenv(name)
        yield


def run(folder, *command, status=0):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + (done.stderr if status else "")


def commit(folder, message="Work"):
    run(folder, "git", "add", "--all")
    run(folder, "git", "commit", "--quiet", "-m", message)
    return run(folder, "git", "rev-parse", "HEAD").strip()


def dvc(folder, method, *arguments, **options):
    """One call of DVC's Python API, which is much quicker to start than its command."""
    from dvc.repo import Repo

    with chdir(folder), Repo() as repo:
        return getattr(repo, method)(*arguments, **options)


def damage(path):
    """Change one byte and keep the size. A link to the old content keeps that."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    path.write_bytes(data)


def make_project(folder, checkpoint, remote=None, recipe=FLAT):
    """A committed project whose recipe `chat` is tracked and built."""
    root = init(folder, remote=remote and str(remote)).root
    if checkpoint:
        shutil.copytree(checkpoint, root / "checkpoint")
    rebuild(root, recipe)
    return root


def rebuild(root, recipe):
    (root / "recipes" / "chat.yaml").write_text(recipe)
    track("chat", root=root)
    build_tracked("chat", root=root)
    commit(root)


def add_origin(root):
    origin = root.with_name("origin.git")
    run(root, "git", "init", "--quiet", "--bare", origin)
    run(root, "git", "remote", "add", "origin", origin)
    return origin


def tags(repository):
    return run(repository, "git", "tag").split()


def linked_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return [path for path in files if path.is_symlink() or path.stat().st_nlink > 1]
