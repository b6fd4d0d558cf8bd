"""Releases as git knows them: a tag in GTO's form, and the record in the commit that it marks."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from semver import Version

from edgemake.commands.release import git
from edgemake.errors import refuse
from edgemake.recipe.project import find_root
from edgemake.recipe.schema.source import without_secrets
from edgemake.recipe.targets import TARGET_NAME

FORMAT, TARGETS_FORMAT = 1, 2
RECORD, CARD, CHECKSUMS = "release.json", "MODEL_CARD.md", "SHA256SUMS"
# GTO names a project below the repository's top FOLDER=NAME, and may count its tags with #N.
_TAG = re.compile(
    r"(?:(?P<folder>[^=]+)=)?(?P<name>[\w-]+)@v(?P<version>[0-9A-Za-z.+-]+)(?:#[0-9]+)?"
)
_SECTIONS = ("toolchain", "machine", "metrics", "files", "kept", "objects")
_OF_A_TARGET = {"manifest": dict, "metrics": dict, "paths": dict, "stages": list}


@dataclass(frozen=True)
class Release:
    """`folder` is the project's place in the repository; `date` is when it was tagged."""

    name: str
    version: str
    tag: str
    commit: str
    date: str
    folder: str

    @property
    def precedence(self) -> Version:
        return Version.parse(self.version)

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def parse_version(text: str) -> str:
    version = text.removeprefix("v")
    if not (version.isascii() and Version.is_valid(version)) or version.endswith(".lock"):
        message = f"{text} is not a semantic version, which DVC's registry needs"
        raise refuse(message, "write three numbers, such as 1.0.0 or 1.1.0-rc.1")
    return version


def folder_of(root: Path) -> str:
    return git.run(root, "rev-parse", "--show-prefix").rstrip("/")


def tag_of(root: Path, name: str, version: str) -> str:
    folder = folder_of(root)
    return f"{folder}={name}@v{version}" if folder else f"{name}@v{version}"


def release_folder(name: str) -> str:
    return f"releases/{name}"


def tagged(root: Path, name: str | None = None) -> list[Release]:
    """The releases of the project at `root`, or all if that is the top; oldest version first."""
    fields = "%(refname:strip=2) %(creatordate:short) %(objectname) %(*objectname)"
    here, found = folder_of(root), []
    for line in git.run(root, "for-each-ref", f"--format={fields}", "refs/tags").splitlines():
        tag, date, *commits = line.split()
        match = _TAG.fullmatch(tag)
        if not (match and Version.is_valid(match["version"])):
            continue
        if name in (None, match["name"]) and here in ("", match["folder"]):
            folder = match["folder"] or ""
            found.append(Release(match["name"], match["version"], tag, commits[-1], date, folder))
    return sorted(found, key=lambda each: (each.name, each.precedence, not each.folder))


def _withdrawn(root: Path, release: Release) -> bool:
    """Whether GTO's last word on the version deregisters it, or that on its model deprecates it."""
    model, own = release.tag.partition("@")[0], release.tag.partition("#")[0]
    fields, events = "%(creatordate:unix) %(refname:strip=2)", []
    for line in git.run(root, "for-each-ref", f"--format={fields}", "refs/tags").splitlines():
        time, _, tag = line.partition(" ")
        if found := re.fullmatch(rf"({re.escape(model)}[@#].+?)(?:#([0-9]+))?", tag):
            ends = found[1].endswith(("!", "@deprecated"))
            events.append((int(time or 0), int(found[2] or 0), ends, found[1]))
    said = [event[-1] for event in sorted(events)]
    on_version = [each for each in said if each in (own, f"{own}!")]
    return said[-1] == f"{model}@deprecated" or on_version[-1] != own


def find(root: Path, wanted: str) -> Release:
    """The release that NAME@VERSION or NAME@latest names."""
    name, _, version = wanted.partition("@")
    if not (name and version):
        fix = f"write NAME@VERSION, such as {name or 'my-model'}@1.0.0, or NAME@latest"
        raise refuse(f"{wanted} does not name a release", fix)
    releases = tagged(root, name)
    if version == "latest":
        active = [each for each in releases if not _withdrawn(root, each)]
        if releases and not active:
            fix = f"name the version that you mean, such as {releases[-1]}"
            raise refuse(f"every release of {name} is deprecated", fix)
        matching = [each for each in active if not each.precedence.prerelease] or active
    else:
        version = parse_version(version)
        matching = [each for each in releases if each.version == version]
    if not matching:
        known = ", ".join(map(str, (releases or tagged(root))[-10:]))
        fix = "run `git fetch --tags` if it is new, or name its repository with --repo"
        detail = f"There are: {known}." if known else "This repository has no releases."
        raise refuse(f"there is no release {wanted}", fix, detail)
    return matching[-1]


def read_text(root: Path, release: Release, file: str) -> str | None:
    path = f"{release.folder}/{release_folder(release.name)}/{file}".lstrip("/")
    text = git.ask(root, "cat-file", "blob", f"{release.commit}:{path}")
    return text and text + "\n"


def _is_sound(record: dict[str, Any]) -> bool:
    """Whole, and naming no file outside the folder that it is fetched into."""
    return (
        all(isinstance(record.get(section), dict) for section in _SECTIONS)
        and isinstance(parts := record.get("targets", {"": record}), dict)
        and all(map(TARGET_NAME.fullmatch, record.get("targets", ())))
        and all(
            isinstance(part, dict) and isinstance(part.get(section), kind)
            for part in list(parts.values()) or [None]
            for section, kind in _OF_A_TARGET.items()
        )
        and all(
            not {"", ".", ".."} & set(re.split(r"[/\\]", name))
            and isinstance(file, dict)
            and isinstance(file.get("bytes"), int)
            and re.fullmatch("[0-9a-f]{32} [0-9a-f]{64}", f"{file.get('md5')} {file.get('sha256')}")
            for name, file in (record["files"] | record["kept"]).items()
        )
    )


def has_record(root: Path, release: Release) -> bool:
    """False for a tag that another tool put in the registry."""
    return read_text(root, release, RECORD) is not None


def read_record(root: Path, release: Release) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(read_text(root, release, RECORD) or "")
        version, stated = record["format"], record["version"]
    except (ValueError, TypeError, KeyError):
        version, stated = FORMAT, None
    if version not in (FORMAT, TARGETS_FORMAT):
        message = f"{release} has release format {version}, and this edgemake reads 1 and 2"
        raise refuse(message, "upgrade edgemake")
    if stated != release.version or not _is_sound(record):
        message = f"the tag {release.tag} has no valid {RECORD} for that version"
        fix = "if `edgemake release` did not make it, fetch it with `dvc artifacts get`"
        raise refuse(message, fix)
    return record


def by_target(record: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each target as if it were the whole release. A release without targets has one, named ""."""
    parts: dict[str, Mapping[str, Any]] = {}
    for target, part in record.get("targets", {}).items():
        names = {name: name.partition("/") for name in record["files"]}
        files = {rest: record["files"][n] for n, (top, _, rest) in names.items() if top == target}
        parts[target] = (
            {k: v for k, v in record.items() if k != "targets"} | part | {"files": files}
        )
    return parts or {"": record}


@contextmanager
def repository(repo: str | Path | None) -> Iterator[Path]:
    """A work tree of `repo`: the project here, the one at a path, or a temporary clone."""
    place = str(repo or find_root())
    local = Path(unquote(urlsplit(place).path) if place.startswith("file://") else place)
    local = local.expanduser()
    if local.is_dir() and git.ask(local, "rev-parse", "--is-inside-work-tree") == "true":
        yield local.resolve()
        return
    if repo is None:
        message = f"{place} is not in a git repository, so it has no releases"
        raise refuse(message, "run this in a project, or name one with --repo URL")
    if not local.exists() and ":" not in str(local):
        raise refuse(f"{place} does not exist", "give --repo a git URL or a folder")
    with tempfile.TemporaryDirectory() as clone:
        fix = f"check that {without_secrets(place)} is a git repository that you may read"
        git.run(Path.cwd(), "clone", "--quiet", "--", place, clone, fix=fix)
        if not git.ask(Path(clone), "rev-parse", "--verify", "HEAD"):  # no default branch
            newest = git.run(Path(clone), "rev-list", "--all", "--max-count=1")
            git.ask(Path(clone), "checkout", "--quiet", "--detach", newest)
        yield Path(clone)


def project_of(root: Path, release: Release) -> Path:
    """The folder whose DVC settings say where the release's data is today."""
    return Path(git.run(root, "rev-parse", "--show-toplevel")) / release.folder


@dataclass(frozen=True)
class Listed:
    """One release, as `list_releases` gives it."""

    name: str
    version: str
    tag: str
    commit: str
    date: str
    metrics: dict[str, Any]


def list_releases(name: str | None = None, *, repo: str | Path | None = None) -> tuple[Listed, ...]:
    """List all releases, or those of one recipe, oldest first. This fetches no model files."""
    with repository(repo) as root:
        return tuple(
            Listed(
                each.name,
                each.version,
                each.tag,
                each.commit,
                each.date,
                read_record(root, each)["metrics"] if has_record(root, each) else {},
            )
            for each in tagged(root, name)
        )
