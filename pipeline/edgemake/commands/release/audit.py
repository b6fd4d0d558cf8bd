"""The reasons to refuse a release."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from edgemake.build import stages
from edgemake.build.checking import located
from edgemake.build.targets import check_targets
from edgemake.commands.release import dvc_file
from edgemake.commands.release.changes import changes
from edgemake.commands.release.trace import Trace, trace
from edgemake.engine.disk import read_note
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.errors import Problem, VerificationError, refuse
from edgemake.formats.faults import first_lines
from edgemake.formats.manifest import FILE_NAME, METRICS_NAME, read_manifest, read_targets
from edgemake.recipe.composed import Composed
from edgemake.recipe.targets import each_target
from edgemake.routes.protocol import Checked
from edgemake.sources.records import read_record
from edgemake.version import code_in


def _stale(name: str, why: str, detail: Iterable[object] = ()) -> NoReturn:
    fix = f"run `dvc repro` or `edgemake build {name}`, commit, and release again"
    message = f"{dvc_file.artifact_path(name)} is stale: {why}"
    raise refuse(message, fix, first_lines([*map(str, detail)]) or None)


def _require_whole(folder: Path, outputs: Mapping[str, Any], recipe: str, store: Store) -> None:
    for name, file in outputs.items():
        path = folder / name
        if not path.is_file() or store.file(path).digest != file["sha256"]:
            message = f"{name} is missing, or is not the file that was built and verified"
            fix = f"run `edgemake build {recipe}` to restore it"
            raise VerificationError(Problem(message, fix, where=str(path)))


def _require_verified(name: str, verified: Mapping[str, Any] | None, allow_unrun: bool) -> None:
    if not verified:
        fix = "remove verify.enabled: false from its recipe or command line, and build again"
        raise VerificationError(Problem(f"{dvc_file.artifact_path(name)} is unverified", fix))
    if not (verified["ran_on"] or allow_unrun):
        message = f"{dvc_file.artifact_path(name)} is unverified: it could not be run here"
        fix = "try it on its device, then release with --allow-unrun; the model card will say so"
        raise VerificationError(Problem(message, fix, first_lines(verified["not_checked"])))


def _plainly_stale(checked: Checked, manifest: Mapping[str, Any]) -> None:
    """What shows without building. Gates are left to the build, which says if one fails."""
    name, found = checked.composed.name, changes(manifest["recipe"], checked.resolved_recipe())
    if any(not change.key.startswith("gates.") for change in found):
        _stale(name, "it was built from another recipe", found)
    built = {name: file["sha256"] for name, file in manifest["inputs"].items()}
    inputs = {**checked.model.fetched.files, **checked.texts}
    if found := changes(built, {name: file.digest for name, file in inputs.items()}):
        _stale(name, "its inputs have changed", found)


def _comparable(manifest: Mapping[str, Any], metrics: Mapping[str, Any]) -> dict[str, Any]:
    made = {f"{each['stage']} {each['label']}".strip(): each["key"] for each in manifest["stages"]}
    # Another commit with the same code builds the same.
    used = manifest["toolchain"] | {"edgemake": code_in(manifest["toolchain"]["edgemake"])}
    return {**manifest, "stages": made, "toolchain": used, "metrics": metrics}


def _audit(checked: Checked, folder: Path, engine: Engine, allow_unrun: bool) -> Trace:
    name, manifest = checked.composed.name, read_manifest(folder)
    _require_verified(name, manifest.get("verified"), allow_unrun)
    _plainly_stale(checked, manifest)
    _require_whole(folder, manifest["outputs"], name, engine.store)
    traced = trace(checked, engine)
    now, contents = stages.finish_plan(traced.plan, traced.outputs, folder)
    before = _comparable(manifest, read_record(folder / METRICS_NAME))
    if found := changes(before, _comparable(now.manifest or {}, now.metrics or {})):
        _stale(name, "a new build gives another manifest or other metrics", found)
    for file in contents.keys() - {FILE_NAME, METRICS_NAME, *manifest["outputs"]}:
        if read_note(folder / file) != contents[file]:
            _stale(name, f"{file} is not what a build writes")
    return traced


def audit(composed: Composed, store: Store, *, allow_unrun: bool) -> dict[str, Trace]:
    """Raise unless each target is whole, verified, within its gates, and what a build gives now.

    The proof is a build, whose stages are all cached on the machine that made the artifact.
    """
    name, targets = composed.name, check_targets(composed, store)
    folder = composed.root / dvc_file.artifact_path(name)
    if not (folder / FILE_NAME).exists():
        fix = f"run `dvc repro {dvc_file.stage_name(name)}` or `dvc pull`"
        raise refuse(f"{name} has not been built", fix, where=folder)
    if (built := read_targets(folder)) != list(composed.targets):
        _stale(name, f"it was built with other targets ({', '.join(built) or 'none'})")
    with located(composed), stages.engine_for(composed, store) as engine:
        return each_target(targets, lambda t, each: _audit(each, folder / t, engine, allow_unrun))
