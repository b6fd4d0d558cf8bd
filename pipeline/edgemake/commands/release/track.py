"""Putting a recipe under DVC, and the build that its stage runs."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from edgemake.build import stages
from edgemake.build.targets import check_targets
from edgemake.commands.release import dvc_file, git, links, toolchain
from edgemake.commands.release.project import project_root
from edgemake.engine.disk import read_note, replacing
from edgemake.engine.store import Store
from edgemake.errors import Problem, refuse
from edgemake.quant.auto import files_read
from edgemake.recipe.compose import compose
from edgemake.recipe.composed import Composed
from edgemake.recipe.project import bundled_folder
from edgemake.sources import fetch
from edgemake.sources.records import write_text


@dataclass(frozen=True)
class Tracked:
    """The result of `track`.

    `added` lists the sources that were given to DVC. `copied` lists the bundled files that were
    copied into the project.
    """

    name: str
    stage: str
    changed: bool
    added: tuple[str, ...]
    copied: tuple[str, ...]
    problems: tuple[Problem, ...]


def _copy_shipped(composed: Composed) -> list[str]:
    """DVC reads params only from the project."""
    copied = []
    for path in files_read(composed):
        if path.is_relative_to(bundled_folder()):
            name = path.relative_to(bundled_folder()).as_posix()
            is_own = name.startswith(("recipes/", "conf/")) and name != "conf/config.yaml"
            if is_own and not (composed.root / name).exists():
                write_text(composed.root / name, path.read_text(encoding="utf-8"))
                copied.append(name)
    return copied


def _ignore(path: Path) -> None:
    """DVC's own line in .gitignore misses some names, such as one that ends in a space."""
    if git.ask(path.parent, "check-ignore", "--quiet", "--", f"./{path.name}") is None:
        file = path.with_name(".gitignore")
        lines = file.read_bytes().splitlines() if file.exists() else []
        pattern = re.sub(rb"[][*?\\]| $", rb"\\\g<0>", os.fsencode(path.name))
        pattern = re.sub(rb"[\r\n]", b"?", pattern)
        with replacing(file) as temporary:
            temporary.write_bytes(b"\n".join([*lines, b"/" + pattern, b""]))


def _add_to_dvc(root: Path, paths: list[Path]) -> list[str]:
    """`dvc add` for those of `paths` that neither git nor DVC has."""
    names = [path.relative_to(root).as_posix() for path in paths]
    names = [n for n in names if not git.run(root, "ls-files", "--", f":(literal){n}")]
    if not names:
        return []
    fix = "fix DVC's error, or run `dvc add` on the checkpoint yourself"
    with links.opened(root, "the checkpoint could not be added to DVC", fix) as repo:
        outs = [Path(out.fs_path) for out in repo.index.outs]
        names = [
            name
            for name in names
            if not any(
                (root / name).is_relative_to(o) or o.is_relative_to(root / name) for o in outs
            )
        ]
        for name in names:
            _ignore(root / name)
        if names:
            repo.add(names)
    return names


def track(name: str, *, root: str | Path | None = None, store: Store | None = None) -> Tracked:
    """Check a recipe, give its local checkpoint to DVC, and write its stage into dvc.yaml."""
    dvc_file.check_name(name)
    root, store = project_root(root), store or Store()
    composed, metrics = compose(name, root=root), root / dvc_file.metrics_path(name)
    if metrics.exists() and not dvc_file.is_tracked(root, name):
        built = root / dvc_file.artifact_path(name) / "metrics.json"
        if not metrics.is_file() or read_note(metrics) != read_note(built):
            raise refuse(f"{metrics} is in the way of the stage's metrics", "move it elsewhere")
    targets = check_targets(composed, store).values()
    fetched = next(iter(targets)).model.fetched
    if copied := _copy_shipped(composed):
        composed = compose(name, root=root)
    sources = dvc_file.local_sources(composed, fetched)
    others = [p for each in targets for p in dvc_file.other_files(each.composed).values()]
    notes = [
        Problem(
            f"{path} is outside the project, so `dvc repro` will not find it on another machine",
            "move it into the project and track again; a release keeps its own copy either way",
            severity="warning",
        )
        for path in dict.fromkeys((*sources, *others))
        if not path.is_relative_to(root)
    ]
    changed = dvc_file.write_stage(composed, fetched)
    added = _add_to_dvc(root, [path for path in sources if path.is_relative_to(root)])
    found = dict.fromkeys(problem for each in targets for problem in each.problems)
    problems = (*found, *notes, *toolchain.warnings(root), *links.warnings(root))
    return Tracked(name, dvc_file.stage_name(name), changed, tuple(added), tuple(copied), problems)


def write_metrics(root: Path, name: str) -> None:
    metrics = root / dvc_file.artifact_path(name) / "metrics.json"
    write_text(root / dvc_file.metrics_path(name), metrics.read_text(encoding="utf-8"))


def build_tracked(
    name: str, *, root: str | Path | None = None, store: Store | None = None
) -> stages.Built:
    """Build a tracked recipe as its DVC stage does, which needs the locked library versions."""
    root = project_root(root)
    if not dvc_file.is_tracked(root, name):
        raise refuse(f"{name} is not tracked", f"run `edgemake track {name}`")
    toolchain.require_locked(root)
    built = stages.build(name, out=root / dvc_file.artifact_path(name), root=root, store=store)
    built = dataclasses.replace(built, problems=(*built.problems, *toolchain.warnings(root)))
    write_metrics(root, name)
    composed = compose(name, root=root)
    if not dvc_file.write_stage(composed, fetch(composed.recipe.source, store or Store(), root)):
        return built
    note = Problem(
        f"{name} reads other files than before, and dvc.yaml now lists them",
        detail="DVC records them on its next run, which finds every stage cached.",
        severity="note",
    )
    return dataclasses.replace(built, problems=(*built.problems, note))
