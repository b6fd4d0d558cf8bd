"""From a recipe's `source` to local files with digests. With all cached, no network is used."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import InputError, Problem
from edgemake.formats.discover import Files
from edgemake.observed import observe
from edgemake.recipe.schema.source import Source
from edgemake.sources import hub, local, pins, repository, runs, url
from edgemake.sources.address import Address, addresses

RESOLVERS = {"hub": hub.resolve, "dvc": repository.resolve}


@dataclass(frozen=True)
class Fetched:
    """`files` is a file set. `revision` is the commit of `source.uri`, if it has one."""

    files: Mapping[str, File]
    revision: str | None
    notes: tuple[Problem, ...]


def _paths(
    address: Address, store: Store, root: Path, vet: Callable[[Files], None]
) -> tuple[dict[str, Path], str | None, list[Problem]]:
    downloads = store.root / "downloads"
    if address.kind in RESOLVERS:
        folder = pins.pin_folder(root, store.root)
        commit, notes = pins.pinned_commit(address, folder, RESOLVERS[address.kind])
        if address.kind == "hub":
            return hub.fetch(address, commit, downloads, vet), commit, notes
        return repository.fetch(address, commit, downloads), commit, notes
    notes = []
    if address.revision:
        message = f"source.revision has no effect, as {address.shown} is not a repository"
        fix = "set source.revision to null"
        notes.append(Problem(message, fix, key="source.revision", severity="warning"))
    if address.kind == "url":
        return url.fetch(address, downloads), None, notes
    return local.fetch(address, root), None, notes


def remote_identity(source: Source, store: Store, root: Path) -> str | None:
    """A text that stands for all that `fetch` would give, found without a download.

    None if every file is local. A branch that has no pin yet gets one.
    """
    places = addresses(source)
    if all(address.kind == "local" for address in places):
        return None

    def content(address: Address) -> object:
        if address.kind == "local":
            paths = sorted(local.fetch(address, root).items())
            return [(name, store.file(path).digest) for name, path in paths]
        if address.kind == "url":
            return address.inside
        folder = pins.pin_folder(root, store.root)
        commit, notes = pins.pinned_commit(address, folder, RESOLVERS[address.kind])
        for note in notes:
            print(note, file=sys.stderr)
        return address.shown, address.inside, commit

    return json.dumps([(each.role, each.sha256, content(each)) for each in places])


def _check_digests(address: Address, files: Mapping[str, File]) -> None:
    for file in files.values():
        # The hub's cache names large files by their SHA-256, and the store all its downloads.
        kept = file.path.resolve()
        if address.kind in ("hub", "url") and len(kept.name) == 64 and kept.name != file.digest:
            fix = f"delete {kept} and build again to download it anew"
            address.fail(f"the cached copy of {address.shown} is damaged", fix)
    if address.sha256 and address.kind != "url":
        named = files.get(Path(address.inside or address.place).name)
        if named is None:
            message = f"source.sha256 is the digest of one file, but {address.shown} is a folder"
            raise InputError(Problem(message, "name the file, or remove it", key="source.sha256"))
        if named.digest != address.sha256:
            message = f"{named.path.name} has SHA-256 {named.digest}, not {address.sha256}"
            fix = "restore the file; if it changed on purpose, update source.sha256"
            raise InputError(Problem(message, fix, key="source.sha256"))


def fetch(
    source: Source, store: Store, root: Path, vet: Callable[[Files], None] = lambda configs: None
) -> Fetched:
    """Make every file that `source` names local. Raises with the faults of all its keys.

    `vet` may refuse a model by its configs, before its weights are downloaded from the hub.
    """
    files: dict[str, File] = {}
    errors: list[Problem] = []
    commits, notes = {}, []

    def with_params(configs: Files) -> None:
        if address.role == "uri":
            vet({**configs, **{name: file.path for name, file in files.items()}})

    for address in sorted(addresses(source), key=lambda each: each.role != "params"):
        try:
            paths, commits[address.role], said = _paths(address, store, root, with_params)
            names = sorted(paths)
            found = dict(zip(names, store.files([paths[name] for name in names]), strict=True))
            _check_digests(address, found)
        except InputError as error:
            errors.extend(error.problems)
            continue
        prefix = address.folder and f"{address.folder}/"
        files |= {prefix + name: file for name, file in found.items()}
        notes += [*said, *runs.step_notes(address, paths.values())]
    if errors:
        raise InputError(*errors)
    fetched = Fetched(files, commits["uri"], tuple(notes))
    observe("source", json.dumps([str(root), vars(source)]), fetched)
    return fetched
