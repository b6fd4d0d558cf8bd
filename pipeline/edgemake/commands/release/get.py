"""Fetching a release."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.build import publish
from edgemake.commands.release import card, objects, registry
from edgemake.engine.store import Store
from edgemake.engine.task import File
from edgemake.errors import InputError, Problem
from edgemake.formats import manifest
from edgemake.recipe.project import find_root
from edgemake.sources.records import read_record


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


def _check_destination(out: Path, names: Collection[str]) -> None:
    """Another artifact may be replaced, and nothing else."""
    publish.check_destination(out, ())
    outputs = read_record(out / manifest.FILE_NAME).get("outputs")
    ours = {manifest.FILE_NAME, manifest.METRICS_NAME, registry.CARD, registry.CHECKSUMS}
    ours = ours | set(outputs) if isinstance(outputs, dict) else set()
    for name in names:
        if (out / name).is_dir() or ((out / name).exists() and name not in ours):
            message = f"{out / name} is in the way, and belongs to no artifact"
            raise InputError(Problem(message, "move it, or give --out another folder"))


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
        _check_destination(folder, [*record["files"], *texts])
        objects.download(registry.project_of(root, found), record["files"], draft, str(found))
        files = {n: File(draft / n, f["sha256"], f["bytes"]) for n, f in record["files"].items()}
        publish.publish(store, folder, files, texts)
    digests = {name: file.digest for name, file in files.items()}
    model = folder / record["manifest"]["model_file"]
    return Got(found.name, found.version, found.commit, folder, model, digests, record["metrics"])
