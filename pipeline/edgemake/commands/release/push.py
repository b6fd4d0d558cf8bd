"""Sharing releases. Data goes first, so that no tag is ever seen before its files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.commands.release import git, objects, registry
from edgemake.commands.release.project import project_root
from edgemake.errors import Problem, refuse


@dataclass(frozen=True)
class Pushed:
    """The result of `push_releases`.

    `releases` lists the releases whose files are now all in the DVC remote. `tags` lists the tags
    that this call pushed to the git remote.
    """

    releases: tuple[str, ...]
    uploaded: int
    tags: tuple[str, ...]
    problems: tuple[Problem, ...]


def push_data(
    root: Path,
    records: Sequence[Mapping[str, Any]],
    new: Collection[str],
    *,
    verify: bool = False,
    upload: bool = True,
) -> int:
    """The artifacts of the `new` releases are read back; with `verify`, all data is."""
    wanted: dict[str, tuple[int, str]] = {}
    read: set[str] = set()
    for record in records:
        title = f"{record['name']}@{record['version']}"
        names = {file["md5"]: name for name, file in (record["kept"] | record["files"]).items()}
        for oid, size in record["objects"].items():
            wanted[oid] = size, f"{names.get(oid, f'object {oid}')} of {title}"
        if title in new:
            read |= {file["md5"] for file in record["files"].values()}
    return objects.ensure(root, wanted, read=wanted if verify else read, upload=upload)


def shared_tags(root: Path) -> dict[str, str]:
    remote = git.push_remote(root)
    return git.remote_tags(root, remote) if remote else {}


def own_releases(root: Path, name: str | None) -> list[registry.Release]:
    here = registry.folder_of(root)
    releases = registry.tagged(root, name)
    return [each for each in releases if each.folder == here and registry.has_record(root, each)]


def push_tags(root: Path, tags: Sequence[str]) -> tuple[tuple[str, ...], tuple[Problem, ...]]:
    """The branch and `tags` arrive together or not at all."""
    remote = git.push_remote(root)
    if remote is None:
        message = "the data is pushed, but git has no remote to push tags to"
        fix = "run `git remote add origin URL`, then `edgemake release --push`"
        return (), (Problem(message, fix, severity="warning"),)
    if tags:
        refs = [*(["HEAD"] if git.branch(root) else []), *(f"refs/tags/{tag}" for tag in tags)]
        fix = "the data is pushed; try `git pull`, and then run `edgemake release --push`"
        git.run(root, "push", "--quiet", "--atomic", remote, *refs, fix=fix)
    return tuple(tags), ()


def _chosen(root: Path, name: str | None) -> list[registry.Release]:
    releases = own_releases(root, name)
    if not releases:
        message = f"there is no release of {name}" if name else "there are no releases"
        raise refuse(message, "make one with `edgemake release NAME VERSION`")
    return releases


def push_releases(
    name: str | None = None, *, verify: bool = False, root: str | Path | None = None
) -> Pushed:
    """Push whatever the remotes lack, for all releases or for those of one recipe.

    With `verify`, the files in the DVC remote are also read back, and damaged ones are replaced.
    """
    root = project_root(root)
    releases = _chosen(root, name)
    shared = shared_tags(root)
    new = [each for each in releases if shared.get(each.tag) != each.commit]
    records = [registry.read_record(root, each) for each in releases]
    uploaded = push_data(root, records, list(map(str, new)), verify=verify)
    return Pushed(tuple(map(str, releases)), uploaded, *push_tags(root, [e.tag for e in new]))


def verify_releases(name: str | None = None, *, root: str | Path | None = None) -> Pushed:
    """Read the releases back from the remote. A missing or damaged file raises an error."""
    root = project_root(root)
    releases = _chosen(root, name)
    records = [registry.read_record(root, each) for each in releases]
    push_data(root, records, (), verify=True, upload=False)
    return Pushed(tuple(map(str, releases)), 0, (), ())
