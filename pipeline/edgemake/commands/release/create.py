"""Making a release: audit, record, commit, push the data, tag, push the tag."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from edgemake.build.checking import located
from edgemake.build.publish import with_targets
from edgemake.commands.release import (
    audit,
    card,
    committing,
    dvc_file,
    git,
    kept,
    links,
    objects,
    registry,
    toolchain,
)
from edgemake.commands.release import push as pushing
from edgemake.commands.release.project import project_root
from edgemake.commands.release.trace import Trace
from edgemake.commands.release.track import write_metrics
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, Problem, refuse
from edgemake.formats.manifest import METRICS_NAME, read_manifest
from edgemake.recipe.compose import compose
from edgemake.recipe.composed import Composed
from edgemake.sources import Fetched
from edgemake.sources.records import read_record, write_record, write_text


@dataclass(frozen=True)
class Released:
    """The result of `release`. `pushed` is None unless you asked for a push."""

    name: str
    version: str
    tag: str
    commit: str
    card: Path
    pushed: pushing.Pushed | None
    problems: tuple[Problem, ...] = ()


def machine() -> dict[str, str]:
    """What bytes may depend on beside the lock. It names no host."""
    return {
        "system": platform.system(),
        "architecture": platform.machine(),
        "python": ".".join(platform.python_version_tuple()[:2]),
    }


def _in_use(name: str, version: str, where: str) -> NoReturn:
    fix = "choose a higher version; `edgemake release --push` pushes the releases that exist"
    raise refuse(f"version {version} of {name} is in use{where}", fix)


def _source_outs(repo: Any, sources: list[Path]) -> list[Any]:
    """DVC's outputs that hold the recipe's local sources. Raises if one is edited."""
    found = []
    for out in repo.index.outs:
        place = Path(out.fs_path)
        if any(path.is_relative_to(place) or place.is_relative_to(path) for path in sources):
            if out.changed_checksum():
                message = f"the work tree is dirty: {out} is not as DVC recorded it"
                raise refuse(message, "run `dvc repro`, and commit")
            if out.use_cache and out.can_push and out.hash_name == "md5":
                found += [] if out.stage.is_repo_import else [out]
    return found


def _listing(out: Any, files: Mapping[str, File]) -> dict[str, Any]:
    stored = {"/".join(key): info.value for key, _, info in out.get_obj()}
    if ignored := sorted(set(files) - set(stored)):
        message = f"DVC ignores {out}/{ignored[0]}, which the release needs"
        raise refuse(message, "narrow the pattern in .dvcignore")
    return {
        name: {"sha256": file.digest, "bytes": file.size, "md5": stored[name]}
        for name, file in files.items()
    }


def _cached_objects(out: Any) -> dict[str, int]:
    whole = out.get_obj()
    inner = [info.value for _, _, info in whole] if whole and out.is_dir_checksum else []
    paths = {oid: Path(out.cache.oid_to_path(oid)) for oid in (*inner, out.hash_info.value)}
    return {oid: path.stat().st_size for oid, path in paths.items() if path.exists()}


def _give_to_dvc(
    composed: Composed, fetched: Fetched, shipped: Mapping[str, File], held: Mapping[str, File]
) -> dict[str, Any]:
    """Bring dvc.lock and DVC's cache up to date. Returns the record's sections about data."""
    name, fix = composed.name, "fix DVC's error, and release again"
    dvc_file.write_stage(composed, fetched)
    write_metrics(composed.root, name)
    with links.opened(composed.root, "DVC could not record the release", fix) as repo:
        sources = _source_outs(repo, dvc_file.local_sources(composed, fetched))
        (stage,) = repo.commit(dvc_file.stage_name(name), force=True)
        (artifact,) = (out for out in stage.outs if out.use_cache)
        (inputs,) = repo.add(f"{registry.release_folder(name)}/kept")[0].outs
        listed, outs = _listing(inputs, held), (artifact, inputs, *sources)
        return {
            "files": _listing(artifact, shipped),
            "kept": listed,
            "objects": {oid: size for out in outs for oid, size in _cached_objects(out).items()},
        }


def _record(
    composed: Composed, traces: Mapping[str, Trace], version: str, locked: Mapping[str, str]
) -> dict[str, Any]:
    root, name = composed.root, composed.name
    model = next(iter(traces.values())).plan.checked.model
    artifact, folder = root / dvc_file.artifact_path(name), root / registry.release_folder(name)
    held: dict[str, File] = {}
    used: dict[str, str] = {}
    parts = {}
    for target, traced in traces.items():
        files, paths = kept.choose(traced, target)
        held |= files
        parts[target] = {
            "paths": paths,
            "metrics": read_record(artifact / target / METRICS_NAME),
            "manifest": read_manifest(artifact / target),
            "stages": kept.stage_records(traced),
        }
        used |= read_manifest(artifact / target)["toolchain"]
    write_text(folder / ".gitignore", "/kept\n")
    kept.lay_out(held, folder / "kept", model.store)
    shipped = {n: model.store.file(artifact / n) for n in sorted(with_targets(())(artifact))}
    metrics = {target: part["metrics"] for target, part in parts.items()}
    return {
        "format": registry.TARGETS_FORMAT if composed.targets else registry.FORMAT,
        "name": name,
        "version": version,
        "toolchain": toolchain.of_release(locked, used),
        "machine": machine(),
        **_give_to_dvc(composed, model.fetched, shipped, held),
        **({"metrics": metrics, "targets": parts} if composed.targets else parts[""]),
    }


def _commit(root: Path, record: dict[str, Any]) -> None:
    name, folder = record["name"], registry.release_folder(record["name"])
    write_record(root / folder / registry.RECORD, record)
    write_text(root / folder / registry.CARD, card.model_card(record))
    write_text(root / folder / registry.CHECKSUMS, card.checksums(record))
    committing.commit(root, name, record["version"])


def _push_first(
    root: Path, record: dict[str, Any], shared: Mapping[str, str]
) -> tuple[int, list[registry.Release]]:
    """The data of this release, and of the recipe's earlier ones that were never pushed."""
    earlier = [
        each for each in pushing.own_releases(root, record["name"]) if each.tag not in shared
    ]
    records = [*(registry.read_record(root, each) for each in earlier), record]
    title = f"{record['name']}@{record['version']}"
    try:
        return pushing.push_data(root, records, [*map(str, earlier), title]), earlier
    except EdgemakeError as error:
        note = Problem(f"{title} is not tagged; the same command completes it", severity="note")
        raise type(error)(*error.problems, note) from None


def release(
    name: str,
    version: str,
    *,
    push: bool = False,
    allow_unrun: bool = False,
    root: str | Path | None = None,
    store: Store | None = None,
) -> Released:
    """Give a tracked recipe's artifact a version. After a failure, call this function again."""
    dvc_file.check_name(name)
    version = registry.parse_version(version)
    root = project_root(root)
    tag = registry.tag_of(root, name, version)
    card_path = root / registry.release_folder(name) / registry.CARD
    composed = compose(name, root=root)
    if not dvc_file.is_tracked(root, name):
        fix = f"run `edgemake track {name}` and `dvc repro`, then commit"
        raise refuse(f"{name} is not tracked by DVC", fix)
    here = registry.folder_of(root)
    taken = [r for r in registry.tagged(root, name) if (r.version, r.folder) == (version, here)]
    if taken and not (push and taken[0].commit == git.ask(root, "rev-parse", "HEAD")):
        _in_use(name, version, "")
    committing.require_clean(root, name)
    git.run(root, "var", "GIT_COMMITTER_IDENT", fix="set git's user.name and user.email")
    shared = pushing.shared_tags(root) if push else {}
    if any(each.partition("#")[0] == tag for each in shared):
        _in_use(name, version, " on the git remote")
    if taken:  # tagged, and only its push is left
        done = pushing.push_releases(name, root=root)
        return Released(name, version, tag, taken[0].commit, card_path, done)
    if push:
        objects.require_remote(root)

    locked = toolchain.require_locked(root)
    warnings = (*toolchain.warnings(root), *links.warnings(root))
    store = store or Store(shared=composed.recipe.store.shared)
    traces = audit.audit(composed, store, allow_unrun=allow_unrun)
    committing.require_clean(root, name)  # a first use of a source has made a pin
    with committing.undone_on_failure(root, name, version), located(composed):
        record = _record(composed, traces, version, locked)
        _commit(root, record)
    commit = git.run(root, "rev-parse", "HEAD")
    uploaded, earlier = _push_first(root, record, shared) if push else (0, [])
    message = f"Registering artifact {name} version v{version}"
    git.run(root, "tag", "--annotate", "-m", message, tag, commit)
    if not push:
        return Released(name, version, tag, commit, card_path, None, warnings)
    tags, problems = pushing.push_tags(root, [*(each.tag for each in earlier), tag])
    pushed = pushing.Pushed((*map(str, earlier), f"{name}@{version}"), uploaded, tags, problems)
    return Released(name, version, tag, commit, card_path, pushed, warnings)
