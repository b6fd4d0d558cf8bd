"""git, through its own command, so that the user's credentials, hooks and signing apply."""

import os
import re
import subprocess
from pathlib import Path

from edgemake.errors import EdgemakeError, Problem
from edgemake.recipe.schema.source import without_secrets


def _call(
    folder: Path, arguments: tuple[str, ...], index: Path | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["git", "-c", "core.quotePath=false", "-C", folder, *arguments],
            env=os.environ | {"GIT_INDEX_FILE": str(index)} if index else None,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        problem = Problem("git is not installed", "install it; only projects and releases need it")
        raise EdgemakeError(problem) from None


def ask(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it fails."""
    done = _call(folder, arguments)
    return None if done.returncode else done.stdout.rstrip("\n")


def run(
    folder: Path,
    *arguments: str,
    fix: str = "fix git's error, and run the command again",
    index: Path | None = None,
) -> str:
    done = _call(folder, arguments, index)
    if done.returncode:
        # git's hints advise on a command that the user did not type.
        detail = re.sub(r"(?m)^hint:.*\n?", "", without_secrets(done.stderr or done.stdout)).strip()
        raise EdgemakeError(Problem(f"git {arguments[0]} failed", fix, detail))
    return done.stdout.rstrip("\n")


def branch(root: Path) -> str | None:
    return ask(root, "symbolic-ref", "--quiet", "--short", "HEAD")


def push_remote(root: Path) -> str | None:
    """The remote that `git push` would use."""
    remotes = run(root, "remote").split()
    current = branch(root)
    keys = (f"branch.{current}.pushRemote", "remote.pushDefault", f"branch.{current}.remote")
    named = [*(ask(root, "config", key) for key in keys), "origin", *remotes[:1]]
    return next((name for name in named if name in remotes), None)


def remote_tags(root: Path, remote: str) -> dict[str, str]:
    """Tag -> the commit that it marks there."""
    fix = f"check the network and your access to the git remote {remote}"
    lines = run(root, "ls-remote", "--tags", remote, fix=fix).splitlines()
    return {
        ref.removeprefix("refs/tags/").removesuffix("^{}"): commit
        for commit, ref in map(str.split, lines)
    }


def is_ignored(folder: Path) -> bool:
    return ask(folder, "check-ignore", "--quiet", ".") is not None
