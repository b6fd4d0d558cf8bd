"""Fetching a release."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.build import publish
from edgemake.commands.release import card, objects, registry
from edgemake.engine.disk import read_note
from edgemake.engine.store import Store
from edgemake.engine.task import File
from edgemake.formats import manifest
from edgemake.recipe.project import find_root


@dataclass(frozen=True)
class Got:
    """`files` maps each name in `out` to its checked SHA-256."""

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


def get(
    release: str,
    *,
    repo: str | Path | None = None,
    out: str | Path | None = None,
    store: Store | None = None,
) -> Got:
    """Fetch NAME@VERSION with its card and checksums. `out` changes only if all files are sound."""
    store = store or Store()
    with registry.repository(repo) as root, store.scratch() as draft:
        found = registry.find(root, release)
        record = registry.read_record(root, found)
        folder = Path(out or find_root() / "artifacts" / str(found)).absolute()
        texts = {
            registry.CARD: registry.read_text(root, found, registry.CARD) or "",
            registry.CHECKSUMS: card.checksums(record),
        }
        publish.check_destination(folder, [*record["files"], *texts], owned=_earlier_files)
        objects.download(registry.project_of(root, found), record["files"], draft, str(found))
        files = {n: File(draft / n, f["sha256"], f["bytes"]) for n, f in record["files"].items()}
        first = {manifest.FILE_NAME: files[manifest.FILE_NAME]}
        publish.publish(store, folder, {**first, **texts, **files}, _earlier_files)
    digests = {name: file.digest for name, file in files.items()}
    model = folder / record["manifest"]["model_file"]
    return Got(found.name, found.version, found.commit, folder, model, digests, record["metrics"])
