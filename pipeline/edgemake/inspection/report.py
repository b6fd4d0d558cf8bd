"""`edgemake inspect`: what a model file is, what it needs, and whether a runtime will load it."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats import manifest
from edgemake.formats.flat.header import looks_flat
from edgemake.formats.pte.data_file import DataFile, is_data_file, read_data_file
from edgemake.formats.pte.outline import HEAD_BYTES, BadProgram, Method, Value, is_program
from edgemake.inspection.codes import title
from edgemake.inspection.delegates import qnn_libraries
from edgemake.inspection.flat_file import FlatReport, inspect_flat
from edgemake.inspection.libraries import Library, needed_libraries
from edgemake.inspection.package import Package, read_package
from edgemake.inspection.profile_file import find_profile
from edgemake.inspection.text_runner import find_tokenizer
from edgemake.inspection.verdict import Verdict, judge
from edgemake.recipe.project import find_root


@dataclass(frozen=True)
class DelegateGroup:
    """A method's delegates that have one backend and the same settings."""

    backend: str
    settings: dict[str, Any]
    count: int
    bytes: int


@dataclass(frozen=True)
class MethodReport:
    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dynamic: bool
    delegates: tuple[DelegateGroup, ...]
    cpu_operators: dict[str, int]  # calls outside the delegates
    planned_bytes: int


@dataclass(frozen=True)
class ProgramReport:
    file_bytes: int
    methods: tuple[MethodReport, ...]
    metadata: dict[str, Any]
    libraries: dict[str, Library]  # to link, by what each is for
    vendor_libraries: tuple[str, ...]  # to ship
    bytes_by_kind: dict[str, int]
    external_bytes: int  # weights that must come from a .ptd
    planned_bytes: int
    memory_bytes: int  # a lower bound


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`.

    The file's description is in `program` for a readable .pte, in `data` for a .ptd, and in `flat`
    for a .bin.
    """

    path: Path
    program: ProgramReport | None = None
    data: DataFile | None = None
    flat: FlatReport | None = None
    verdict: Verdict | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def exit_status(self) -> int:
        if self.verdict:
            return 3 if self.verdict.failures else 0
        return 2 if any(problem.severity == "error" for problem in self.problems) else 0


def inspect(
    file: str | Path,
    *,
    runtime: str | Path | None = None,
    tokenizer: str | Path | None = None,
    data: str | Path | None = None,
) -> Inspection:
    """Describe a .pte, a .ptd, a .bin or an artifact, without running it.

    With a `runtime`, the result's `verdict` says whether that runtime will load the file. Without
    one, a broken file raises InputError. `tokenizer` defaults to the artifact's own tokenizer; if
    you give it without a `runtime`, the runtime is "host". `data` defaults to the .ptd file that
    has the same name as the .pte.
    """
    path, shipped = find_model(file)
    with path.open("rb") as opened:
        head = opened.read(HEAD_BYTES)
    if runtime is None and tokenizer is None:
        if is_data_file(head) and data is None:
            return Inspection(path, data=read_data_file(path))
        if not is_program(head) and looks_flat(path) and data is None:
            flat = inspect_flat(path)
            return Inspection(path, flat=flat, problems=flat.problems)
        return _describe(path, _read(path, find_data(data)))
    profile = find_profile("host" if runtime is None else runtime)
    vocabulary = shipped if tokenizer is None else find_tokenizer(Path(tokenizer))
    package, verdict = judge(path, profile, vocabulary, find_data(data))
    if tokenizer is not None and verdict.tokenizer is None:
        message = f"--tokenizer is for the text runner, and {path.name} generates no text"
        raise refuse(message, "leave it out")
    found = _describe(path, package) if package else Inspection(path)
    return replace(found, verdict=verdict, problems=())


def find_model(given: str | Path) -> tuple[Path, Path | None]:
    """The model file that a path or an artifact's name means, and an artifact's tokenizer."""
    path = Path(given)
    if not path.exists() and (find_root() / "artifacts" / path).is_dir():
        path = find_root() / "artifacts" / path
    if path.is_file():
        return path, None
    if not path.is_dir():
        what = "is not a regular file" if path.exists() else "does not exist"
        fix = "name a .pte, a .ptd, a .bin or an artifact's folder"
        raise refuse(f"{given} {what}", fix)
    if not (path / manifest.FILE_NAME).exists():
        programs = sorted(each for each in path.glob("*.pte") if each.is_file())
        if len(programs) == 1:
            return programs[0], None
        has = f"{len(programs)} .pte files" if programs else f"no .pte and no {manifest.FILE_NAME}"
        fix = "name the model file; for a checkpoint, use `edgemake check source.uri=PATH`"
        raise refuse(f"the folder {given} has {has}", fix)
    model, described = manifest.read_artifact(path)
    tokenizer = described.get("tokenizer_file")
    return model, path / tokenizer if tokenizer and (path / tokenizer).is_file() else None


def find_data(given: str | Path | None) -> Path | None:
    if given is not None and not Path(given).is_file():
        raise refuse(f"there is no .ptd at {given}", "correct the path")
    return None if given is None else Path(given)


def _read(path: Path, data: Path | None) -> Package:
    try:
        return read_package(path, data)
    except BadProgram as error:
        (problem,) = error.problems
        lines = (problem.detail, f"An app that loads it gets error {title(error.code)}.")
        raise InputError(replace(problem, detail="\n".join(filter(None, lines)))) from None


def _describe(path: Path, package: Package) -> Inspection:
    outline = package.outline
    parts = [(d.backend, package.contents(d)) for m in outline.methods for d in m.delegates]
    faults = dict.fromkeys(contents.fault for _, contents in parts if contents.fault)
    problems = [Problem(fault.cause, fault.fix, where=str(path)) for fault in faults]
    if isinstance(package.data, Problem):
        problems.append(package.data)
    elif package.external and package.data is None:
        message = f"{path.name} needs weights from a .ptd, and {path.stem}.ptd is not beside it"
        problems.append(Problem(message, "name it with --data", severity="warning"))
    qnn = (each.settings for backend, each in parts if backend == "QnnBackend" and not each.fault)
    program = ProgramReport(
        file_bytes=outline.file_bytes,
        methods=tuple(
            _method(method, package) for method in outline.methods if not method.constant
        ),
        metadata=outline.metadata,
        libraries=needed_libraries(outline.backends, package.operators),
        vendor_libraries=tuple(dict.fromkeys(name for each in qnn for name in qnn_libraries(each))),
        bytes_by_kind=package.bytes_by_kind,
        external_bytes=sum(package.external.values()),
        planned_bytes=package.planned_bytes,
        memory_bytes=package.memory_bytes,
    )
    data = package.data if isinstance(package.data, DataFile) else None
    return Inspection(path, program, data, problems=tuple(problems))


def _method(method: Method, package: Package) -> MethodReport:
    counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for delegate in method.delegates:
        group = delegate.backend, json.dumps(package.contents(delegate).settings)
        counts[group] += 1
        sizes[group] += delegate.size
    return MethodReport(
        name=method.name,
        inputs=method.inputs,
        outputs=method.outputs,
        dynamic=any(value.dynamic for value in method.inputs),
        delegates=tuple(
            DelegateGroup(backend, json.loads(settings), count, sizes[backend, settings])
            for (backend, settings), count in counts.items()
        ),
        cpu_operators=dict(Counter(method.operators).most_common()),
        planned_bytes=method.planned_bytes,
    )
