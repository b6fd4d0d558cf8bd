"""The commit of a release, made so that the same command completes it after any interruption."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgemake.commands.release import dvc_file, git, registry
from edgemake.engine import disk
from edgemake.errors import refuse
from edgemake.formats.faults import first_lines
from edgemake.sources.records import read_record, write_text

_OWN = (registry.RECORD, registry.CARD, registry.CHECKSUMS, "kept.dvc", ".gitignore")


def _paths(name: str) -> list[str]:
    folder = registry.release_folder(name)
    return ["dvc.yaml", "dvc.lock", dvc_file.metrics_path(name), *(f"{folder}/{n}" for n in _OWN)]


def _mark(root: Path, name: str) -> Path:
    """Exists from a release's first write to its commit, and holds its version."""
    return root / ".dvc" / "tmp" / f"edgemake-release-{name}"


def require_clean(root: Path, name: str) -> None:
    """What a killed release of `name` left is no obstacle, since all of it is written anew."""
    folder, resumed = root / registry.release_folder(name), _mark(root, name).exists()
    left = [f":(exclude,literal){path}" for path in _paths(name)] if resumed else []
    if dirty := git.run(root, "status", "--porcelain", "--untracked-files=all", "--", ".", *left):
        fix = "commit these files, or add them to .gitignore"
        for mark in _mark(root, "").parent.glob(_mark(root, "*").name):
            if (other := mark.name.removeprefix(_mark(root, "").name)) != name:
                fix = f"first finish `edgemake release {other} {disk.read_note(mark)}`"
        message = "the work tree is dirty, and a release needs everything committed"
        raise refuse(message, fix, first_lines(dirty.split("\n")))
    if not (resumed or {"format", "kept"} <= read_record(folder / registry.RECORD).keys()):
        for path in (folder / each for each in (*_OWN, "kept")):
            if path.is_file() or any(path.glob("*")):
                raise refuse(f"{path} is in the way of the release", "move it elsewhere")


@contextmanager
def undone_on_failure(root: Path, name: str, version: str) -> Iterator[None]:
    """Leave the work tree as it was, unless the commit has been made."""
    paths, head = _paths(name), git.ask(root, "rev-parse", "HEAD")
    before = {path: (root / path).read_bytes() for path in paths if (root / path).exists()}
    mark = _mark(root, name)
    resumed = mark.exists()
    write_text(mark, version)
    try:
        yield
    except BaseException:
        git.ask(root, "reset", "--quiet", "--", *paths)
        if git.ask(root, "rev-parse", "HEAD") == head:
            disk.remove(root / registry.release_folder(name) / "kept")
            for path in paths:
                if path in before:
                    (root / path).write_bytes(before[path])
                else:
                    (root / path).unlink(missing_ok=True)
        if not resumed:
            mark.unlink()
        raise
    mark.unlink()


def commit(root: Path, name: str, version: str) -> None:
    """Nothing in a record tells the time, so a second attempt has nothing new to commit.

    It uses an index of its own: git holds an index's lock while hooks run, and a kill leaves it.
    """
    paths = _paths(name)
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")
        shutil.copy2(root / git.run(root, "rev-parse", "--git-path", "index"), index)
        git.run(root, "reset", "--quiet", "--", ":/", index=index)
        git.run(root, "add", "--force", "--", *paths, index=index)
        if git.run(root, "diff", "--cached", "--name-only", index=index):
            git.run(root, "commit", "--quiet", "-m", f"Release {name} {version}", index=index)
    git.run(root, "reset", "--quiet", "--", *paths)
