"""Rebuilding a release from an empty store, and comparing the bytes."""

import copy
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake import __version__
from edgemake.build.targets import check_targets
from edgemake.commands.release import kept, objects, registry, toolchain
from edgemake.commands.release.changes import changes
from edgemake.commands.release.create import machine
from edgemake.commands.release.trace import Relinker, trace
from edgemake.engine import keys
from edgemake.engine.digests import digest_text
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem, VerificationError, refuse
from edgemake.plugins.code import distrusting, require_trust
from edgemake.recipe.compose import compose
from edgemake.recipe.references import escape
from edgemake.recipe.targets import each_target
from edgemake.recipe.yaml_file import dump_yaml
from edgemake.sources.records import write_text
from edgemake.version import UNNAMED

Stages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Reproduced:
    """The result of `reproduce`.

    `files` maps each rebuilt file to its SHA-256, which equals the release's. `rebuilt` lists the
    stages that ran. `kept` lists the calibrated stages, whose outputs were taken from the release.
    """

    name: str
    version: str
    files: dict[str, str]
    rebuilt: list[str]
    kept: list[str]


def _title(stage: Mapping[str, Any]) -> str:
    return f"{stage['stage']} {stage['label']}".strip()


def first_difference(released: Stages, rebuilt: Stages) -> tuple[str, tuple[str, ...]] | None:
    """The first stage whose output differs, and what it was given differently, if anything."""
    waiting = list(released)
    for stage in rebuilt:
        alike = [each for each in waiting if _title(each) == _title(stage)]
        old = max(alike, key=lambda each: each["place"] == stage["place"], default=None)
        if old is None:
            return _title(stage), ("the release was built without this stage",)
        waiting.remove(old)
        if old["digest"] != stage["digest"]:
            return _title(stage), keys.changes(old["depends_on"], stage["depends_on"])
    return None


def _mismatch(record: Mapping[str, Any], rebuilt: Stages, files: Sequence[str]) -> Problem:
    title = f"{record['name']}@{record['version']}"
    stage, reasons = first_difference(record["stages"], rebuilt) or (None, ())
    fix = "install the exact edgemake that made the release, from its wheel or its commit"
    if not reasons:
        machines = [f"the machine's {change}" for change in changes(record["machine"], machine())]
        reasons = ("its inputs, settings, code and library versions are the same", *machines)
        fix = "reproduce on the kind of machine that made the release, or use `edgemake get`"
    first = f"The first stage that differs is {stage}:" if stage else "No stage's output differs:"
    detail = "\n".join([first, *(f"- {reason}" for reason in reasons)])
    return Problem(f"{title} was not reproduced: {', '.join(files)} changed", fix, detail)


def _environment(record: Mapping[str, Any], store: Store) -> Path:
    digest = digest_text(json.dumps(record["toolchain"]))
    return store.root / "toolchains" / digest[:16] / "venv"


def _is_usable(venv: Path) -> bool:
    if not (venv / "bin/python").exists() or Path(sys.prefix).resolve() == venv.resolve():
        return False
    probe = [str(venv / "bin/python"), "-I", "-c", "import edgemake"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def _other_toolchain(record: Mapping[str, Any], found: Sequence[str], venv: Path) -> InputError:
    create = shlex.join([f"python{record['machine']['python']}", "-m", "venv", str(venv)])
    words = toolchain.install_words(record["toolchain"], fresh=True)
    install = shlex.join([str(venv / "bin/python"), "-m", "pip", "install", *words])
    return refuse(
        f"{record['name']}@{record['version']} was built with another toolchain",
        f"create its environment, which `reproduce` will then use: {create} && {install}",
        "\n".join(found),
    )


def _delegate(
    python: Path, release: str, root: Path, store: Store, flags: Sequence[str]
) -> Reproduced:
    print(f"using the release's toolchain in {python.parents[1]}", file=sys.stderr)
    command = [str(python), "-I", "-m", "edgemake", "reproduce", release, "--repo", str(root)]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["EDGEMAKE_CACHE"] = str(store.root)
    done = subprocess.run([*command, *flags, "--json"], env=env, capture_output=True, text=True)
    try:
        said = json.loads(done.stdout)
    except ValueError:
        fix = f"delete {python.parents[1]}, and run the command again"
        problem = Problem("the release's environment does not work", fix, done.stderr[-2000:])
        raise EdgemakeError(problem) from None
    if done.returncode:
        kind = {2: InputError, 3: VerificationError}.get(done.returncode, EdgemakeError)
        raise kind(*(Problem(**problem) for problem in said["problems"]))
    return Reproduced(**said)


def _write_recipe(record: Mapping[str, Any], project: Path) -> Path:
    """The release's resolved recipe, reading the files that the release kept."""
    recipe = copy.deepcopy(record["manifest"]["recipe"])
    recipe = {name: section for name, section in recipe.items() if name not in kept.MEASURING}
    recipe["source"] = {key: value for key, value in recipe["source"].items() if key == "module"}
    for key, path in record["paths"].items():
        *above, last = key.split(".")
        section = recipe
        for name in above:
            section = section.setdefault(name, {})
        section[last] = escape(f"kept/{path}")
    file = project / "recipes" / "release.yaml"
    write_text(file, dump_yaml(recipe))
    return file


def _rebuild_target(record: Mapping[str, Any], project: Path) -> tuple[Stages, Collection[str]]:
    """Its stages, and the places of those that were taken from the release."""
    empty = Store(project / "store")
    restores = kept.restores(record, project / "kept")
    checked = check_targets(compose(_write_recipe(record, project), root=project), empty)[""]
    with Relinker(empty, restores) as engine:
        traced = trace(checked, engine)
    files = {name: file.digest for name, file in traced.shipped().items()}
    promised, rebuilt = record["manifest"]["outputs"], traced.described()
    if differing := [name for name, file in promised.items() if files.get(name) != file["sha256"]]:
        raise VerificationError(_mismatch(record, rebuilt, differing))
    return rebuilt, restores


def _rebuild(record: Mapping[str, Any], project: Path) -> Reproduced:
    parts = registry.by_target(record)
    if (project / "kept/code").is_dir():
        shutil.copytree(project / "kept/code", project, dirs_exist_ok=True)
    done = each_target(parts, lambda _, part: _rebuild_target(part, project))
    stages = {
        stage["place"]: (_title(stage), stage["place"] in restored)
        for rebuilt, restored in done.values()
        for stage in rebuilt
    }
    return Reproduced(
        record["name"],
        record["version"],
        {
            str(Path(target, name)): file["sha256"]
            for target, part in parts.items()
            for name, file in part["manifest"]["outputs"].items()
        },
        [title for title, is_kept in stages.values() if not is_kept],
        [title for title, is_kept in stages.values() if is_kept],
    )


def _require_packages(record: Mapping[str, Any]) -> None:
    """Those of installed plugins, which a release names and does not keep."""
    stages = (stage for part in registry.by_target(record).values() for stage in part["stages"])
    modules = (name for stage in stages for name in stage["depends_on"]["code"])
    for package in sorted({name.partition(".")[0] for name in modules} - {""}):
        if importlib.util.find_spec(package) is None:
            message = f"{record['name']}@{record['version']} was built with the package {package}"
            raise refuse(message, "install the version of it that made the release")


def reproduce(
    release: str,
    *,
    repo: str | Path | None = None,
    store: Store | None = None,
    trust_code: bool = False,
) -> Reproduced:
    """Rebuild the release NAME@VERSION, and raise VerificationError if any byte differs.

    The rebuild starts from an empty cache, so it uses no entry of `store`. It only keeps its
    temporary files there, and looks there for the environment of another toolchain. If a release of
    another `repo` has code, that code is run only with `trust_code`.
    """
    store = store or Store()
    origin = release if repo and not trust_code else None
    with registry.repository(repo) as root, distrusting(origin):
        found = registry.find(root, release)
        record = registry.read_record(root, found)
        if code := [name for name in record["kept"] if re.match(r"code/|.*\.pt2$", name)]:
            require_trust(", ".join(name.partition("/")[2] for name in code))
        different, venv = toolchain.differences(record["toolchain"]), _environment(record, store)
        unnamed = record["toolchain"]["edgemake"] == UNNAMED
        if (different or unnamed) and _is_usable(venv):
            return _delegate(
                venv / "bin/python", str(found), root, store, ["--trust-code"] * bool(code)
            )
        if different:
            raise _other_toolchain(record, different, venv)
        _require_packages(record)
        size = sum(file["bytes"] for file in (record["kept"] | record["files"]).values())
        store.require_room(size, f"rebuilding {found}")
        with store.scratch() as project:
            home = registry.project_of(root, found)
            objects.download(home, record["kept"], project / "kept", str(found))
            try:
                return _rebuild(record, project.resolve())
            except EdgemakeError as error:
                if not unnamed:
                    raise
                # Its version cannot tell whether the code is the same, but its bytes just have.
                reason = f"edgemake: {UNNAMED} made it, and with {__version__}:"
                raise _other_toolchain(record, [reason, error.problems[0].message], venv) from None
