"""Fetching a release."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.build import publish
from edgemake.commands.release import card, objects, registry
from edgemake.engine.disk import read_note
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import refuse
from edgemake.recipe.keys import suggest
from edgemake.recipe.project import find_root


@dataclass(frozen=True)
class Got:
    """The result of `get`.

    `files` maps each file's name in `out` to its checked SHA-256. If the release has targets,
    `model` is the first target's file.
    """

    name: str
    version: str
    commit: str
    out: Path
    model: Path
    files: dict[str, str]
    metrics: dict[str, Any]


def _earlier_files(out: Path) -> set[str]:
    """Those of an artifact, and those that `get` puts beside it."""
    ours = publish.artifact_files(out)
    if ours and "\nedgemake get " in read_note(out / registry.CARD):
        ours |= {registry.CARD, registry.CHECKSUMS}
    return ours


def _chosen(record: Mapping[str, Any], target: str | None) -> Mapping[str, Any]:
    if target is None:
        return record
    if target not in (known := record.get("targets", {})):
        message = f"{record['name']}@{record['version']} has no target {target}"
        fix = suggest(target, known) if known else "leave --target out: it is one artifact"
        raise refuse(message, fix)
    return registry.by_target(record)[target]


def get(
    release: str,
    *,
    repo: str | Path | None = None,
    out: str | Path | None = None,
    target: str | None = None,
    store: Store | None = None,
) -> Got:
    """Fetch the release NAME@VERSION, with its model card and its checksums.

    `out` is changed only if every file matches its checksum. With a `target`, only that target's
    files are fetched, and they go directly into `out`.
    """
    store = store or Store()
    with registry.repository(repo) as root, store.scratch() as draft:
        found = registry.find(root, release)
        record = _chosen(registry.read_record(root, found), target)
        folder = Path(out or find_root() / "artifacts" / str(found) / (target or "")).absolute()
        texts = {
            registry.CARD: registry.read_text(root, found, registry.CARD) or "",
            registry.CHECKSUMS: card.checksums(record),
        }
        owned = publish.with_targets(record.get("targets", ()), _earlier_files)
        publish.check_destination(folder, [*record["files"], *texts], owned=owned)
        objects.download(registry.project_of(root, found), record["files"], draft, str(found))
        files = {n: File(draft / n, f["sha256"], f["bytes"]) for n, f in record["files"].items()}
        publish.publish(store, folder, {**texts, **files}, owned)
    digests = {name: file.digest for name, file in files.items()}
    first, part = next(iter(registry.by_target(record).items()))
    model = folder / first / part["manifest"]["model_file"]
    return Got(found.name, found.version, found.commit, folder, model, digests, record["metrics"])
