"""Whether a program will load on a runtime, for `inspect` and for a recipe's `gates.runtime`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.formats.pte.outline import BadProgram
from edgemake.inspection.codes import Code, Failure
from edgemake.inspection.libraries import BACKEND_IDS
from edgemake.inspection.loading import Finding, load_findings, missing_backend
from edgemake.inspection.package import Package, read_package
from edgemake.inspection.profile import Profile
from edgemake.inspection.profile_file import find_profile
from edgemake.inspection.text_runner import react_native_findings, runner_findings
from edgemake.runtime.signature import task_of

_KEY = "gates.runtime"


@dataclass(frozen=True)
class Verdict:
    """`code` is that of the first failure, which is the one that the app would show."""

    runtime: str
    basis: str
    tokenizer: Path | None
    loads: bool
    code: int | None
    failures: tuple[Failure, ...]
    warnings: tuple[Problem, ...]


def judge(
    path: Path, profile: Profile, tokenizer: Path | None = None, data: Path | None = None
) -> tuple[Package | None, Verdict]:
    """A file that cannot be read gets a verdict too, and no package."""
    try:
        package = read_package(path, data)
    except BadProgram as error:
        problem = error.problems[0]
        failure = Failure(Code(error.code), problem.message, problem.fix or "")
        return None, _verdict(profile, tokenizer, [failure])
    task = task_of(package.outline)
    tokenizer = None if task else tokenizer  # the text runner does not drive such a file
    findings = [*(runner_findings(package, tokenizer) if tokenizer else ())]
    if profile.react_native:
        findings += react_native_findings(package, tokenizer, task)
    return package, _verdict(profile, tokenizer, [*findings, *load_findings(package, profile)])


def _verdict(profile: Profile, tokenizer: Path | None, findings: Iterable[Finding]) -> Verdict:
    unique = dict.fromkeys(findings)
    failures = sorted((f for f in unique if isinstance(f, Failure)), key=lambda f: f.when != "load")
    return Verdict(
        runtime=profile.name,
        basis=profile.basis,
        tokenizer=tokenizer,
        loads=all(failure.when != "load" for failure in failures),
        code=failures[0].code if failures else None,
        failures=tuple(failures),
        warnings=tuple(finding for finding in unique if isinstance(finding, Problem)),
    )


def check_profile(runtime: str | None, file_name: str) -> list[Problem]:
    """Mistakes in the gate itself. `file_name` is the backend's."""
    if runtime is None:
        return []
    if not file_name.endswith(".pte"):
        message = f"{_KEY} is about ExecuTorch, and this backend writes {file_name}"
        return [Problem(message, f"set {_KEY}=null", key=_KEY)]
    try:
        find_profile(runtime)
    except InputError as error:
        return [replace(problem, key=_KEY) for problem in error.problems]
    return []


def gate_bound_to_fail(runtime: str | None, backend: str) -> list[Problem]:
    """The failure that is certain before a build: the runtime lacks the recipe's backend."""
    if runtime is None or backend not in BACKEND_IDS:
        return []
    profile = find_profile(runtime)
    if profile.has_backend(BACKEND_IDS[backend]):
        return []
    return [_problem(profile.name, missing_backend(BACKEND_IDS[backend], profile))]


def run_gate(runtime: str | None, model: Path) -> list[Problem]:
    """Errors if the runtime would refuse the model, and warnings for what cannot be ruled out."""
    if runtime is None:
        return []
    _, verdict = judge(model, find_profile(runtime))
    failures = [_problem(verdict.runtime, failure) for failure in verdict.failures]
    return [*failures, *(replace(warning, key=_KEY) for warning in verdict.warnings)]


def _problem(runtime: str, failure: Failure) -> Problem:
    message = f"the model would not load on {runtime}, which {_KEY} names"
    return Problem(message, failure.fix, str(failure), _KEY)
