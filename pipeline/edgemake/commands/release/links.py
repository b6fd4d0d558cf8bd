"""Keeping DVC's cache apart from every file that may be written.

A hard or symbolic link is guarded only by its permissions, which root ignores. A trainer that
saves over its checkpoint would then change a release's data.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edgemake.engine import disk
from edgemake.engine.digests import digest_file
from edgemake.errors import EdgemakeError, Problem
from edgemake.sources import dvc_client

SAFE = ["reflink", "copy"]  # DVC's default


@contextmanager
def opened(root: Path, message: str, fix: str) -> Iterator[Any]:
    """The DVC repository, which makes no link whatever its settings say."""
    with dvc_client.opened(root, message, fix) as repo:
        repo.cache.local.cache_types = list(SAFE)
        yield repo


def _links_set(settings: Any) -> bool:
    return "hardlink" in (kinds := str(settings.get("cache", {}).get("type"))) or "symlink" in kinds


def _linked_files(repo: Any) -> Iterator[Path]:
    """Those of DVC's outputs that are one file with an object of its cache."""

    def identity(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    cached = set(map(identity, Path(repo.cache.local.path).glob("??/*")))
    for place in (Path(out.fs_path) for out in repo.index.outs if out.use_cache):
        files = filter(Path.is_file, (place, *place.rglob("*")))
        yield from (path for path in files if identity(path) in cached)


def warnings(root: Path) -> tuple[Problem, ...]:
    # A pipeline that DVC cannot read is reported by the commands that need it.
    with suppress(EdgemakeError), opened(root, "", "") as repo:
        if _links_set(repo.config) or any(_linked_files(repo)):
            message = (
                "this project's files are links to DVC's cache, so a write can change a release"
            )
            fix = "run `edgemake init --repair`, and commit"
            return (Problem(message, fix, severity="warning"),)
    return ()


def _separate(path: Path, mode: int) -> None:
    with disk.replacing(path) as copy:
        shutil.copyfile(path, copy)
        copy.chmod(mode)


def repair(root: Path) -> Iterator[Problem]:
    """Turn links into copies, and drop the cached objects that were changed through one."""
    with opened(
        root, "the project could not be repaired", "fix DVC's error, and try again"
    ) as repo:
        levels = [each for each in ("repo", "local") if _links_set(repo.config.read(each))]
        for level in levels or ["repo"] * _links_set(repo.config):
            with repo.config.edit(level) as config:
                config["cache"]["type"] = ",".join(SAFE)
        linked = list(_linked_files(repo))
        count = len(linked)
        targets = {path.resolve() for path in linked}
        for path in Path(repo.cache.local.path).resolve().glob("??/*"):
            if path in targets or path.stat().st_nlink > 1:
                is_sound = digest_file(path, "md5") == path.parent.name + path.stem
                for link in [each for each in linked if each.samefile(path)]:
                    _separate(link, 0o644)
                    linked.remove(link)
                if not is_sound:
                    path.unlink()
                    message = "an object in DVC's cache was changed through a link, and is removed"
                    fix = "`dvc fetch --all-tags` restores it, if it was pushed"
                    yield Problem(message, fix, where=str(path), severity="warning")
                elif path.stat().st_nlink > 1:  # with the store, or the hub's cache
                    _separate(path, 0o444)
    yield Problem(f"{count} linked files are now copies", severity="note")
