"""How two releases or artifact folders differ. A release's data is not needed for it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.commands.release import registry
from edgemake.commands.release.changes import Change, changes
from edgemake.errors import refuse
from edgemake.evaluate.metrics import is_standard_error, metric_named
from edgemake.formats.manifest import AGAIN, file_entry, find_artifact, read_manifest, read_targets
from edgemake.sources.records import read_record

Side = tuple[dict[str, Any], dict[str, Any]]  # a manifest and its metrics


@dataclass(frozen=True)
class MetricChange(Change):
    """`within_error`: the figures differ by no more than chance would make them."""

    before_error: float | None = None
    after_error: float | None = None
    within_error: bool = False

    def __str__(self) -> str:
        if self.before_error is None or self.after_error is None:
            return super().__str__()
        metric = metric_named(self.key.removeprefix("float_"))
        sides = ((self.before, self.before_error), (self.after, self.after_error))
        before, after = (metric.text({metric.name: v, metric.error: e}) for v, e in sides)
        return f"{self.key}: {before} -> {after}"


@dataclass(frozen=True)
class Diff:
    """What differs between two models.

    `inputs` and `outputs` compare the files' SHA-256 digests, and `size` compares the sizes of the
    shipped files.
    """

    before: str
    after: str
    same_bytes: bool
    recipe: tuple[Change, ...]
    inputs: tuple[Change, ...]
    toolchain: tuple[Change, ...]
    outputs: tuple[Change, ...]
    size: tuple[Change, ...]
    metrics: tuple[MetricChange, ...]


def _folder_side(folder: Path) -> Side:
    """The files are read, so that one changed since its build is not reported as equal."""
    manifest, metrics = read_manifest(folder), read_record(folder / "metrics.json")
    if not metrics:
        raise refuse("metrics.json is missing or damaged", AGAIN, where=folder)
    present = (name for name in manifest["outputs"] if (folder / name).is_file())
    manifest["outputs"] = {name: file_entry(folder / name) for name in present}
    return manifest, metrics


def _sections(side: Side) -> dict[str, dict[str, Any]]:
    manifest, metrics = side[0], dict(side[1])
    for name, own in metrics.pop("adapters", {}).items():
        metrics |= {f"{name}/{key}": value for key, value in own.items()}
    return {
        "recipe": manifest["recipe"],
        "inputs": {name: file["sha256"] for name, file in manifest["inputs"].items()},
        "toolchain": manifest["toolchain"],
        "outputs": {name: file["sha256"] for name, file in manifest["outputs"].items()},
        "size": {name: file["bytes"] for name, file in manifest["outputs"].items()},
        "metrics": metrics,
    }


def _joined(targets: Mapping[str, Side]) -> dict[str, dict[str, Any]]:
    """The sections of all targets, each key as TARGET/KEY. The name "" adds nothing."""
    joined: dict[str, dict[str, Any]] = {}
    for target, side in targets.items():
        for section, values in _sections(side).items():
            prefix = f"{target}/" if target else ""
            joined.setdefault(section, {}).update({prefix + k: v for k, v in values.items()})
    return joined


def _judged(change: Change, before: dict[str, Any], after: dict[str, Any]) -> MetricChange:
    """An error's own change is as little of one as its figure's is."""
    metric = metric_named(change.key.removesuffix("_error" * is_standard_error(change.key)))
    names = (metric.name, metric.error)
    measured = all(isinstance(side.get(n), int | float) for side in (before, after) for n in names)
    errors = (side.get(f"{change.key}_error") if measured else None for side in (before, after))
    tie = measured and metric.ties(before, after)
    return MetricChange(change.key, change.before, change.after, next(errors), next(errors), tie)


def diff(before: str | Path, after: str | Path, *, repo: str | Path | None = None) -> Diff:
    """Compare two models. Give each as a release, NAME@VERSION, or as an artifact's folder."""
    sides, root = [], None
    with ExitStack() as stack:
        for side in map(str, (before, after)):
            if "@" in side and "/" not in side and not Path(side).exists():
                root = root or stack.enter_context(registry.repository(repo))
                record = registry.read_record(root, registry.find(root, side))
                parts = registry.by_target(record).items()
                sides.append(_joined({t: (part["manifest"], part["metrics"]) for t, part in parts}))
            else:
                folder = find_artifact(side)
                sides.append(
                    _joined({t: _folder_side(folder / t) for t in read_targets(folder) or [""]})
                )
    found = {section: changes(sides[0][section], sides[1][section]) for section in sides[0]}
    metrics = [side["metrics"] for side in sides]
    judged = tuple(_judged(change, *metrics) for change in found.pop("metrics"))
    return Diff(str(before), str(after), not found["outputs"], **found, metrics=judged)
