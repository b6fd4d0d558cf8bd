"""Whether a program will load on a runtime, and all that stands in its way."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import Problem
from edgemake.formats.pte.outline import BadProgram
from edgemake.inspection import react_native
from edgemake.inspection.codes import Code, Failure
from edgemake.inspection.loading import Finding, load_findings
from edgemake.inspection.package import Package, read_package
from edgemake.inspection.profile import Profile
from edgemake.inspection.text_runner import runner_findings
from edgemake.runtime.signature import task_of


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
        findings += react_native.findings(package, tokenizer, task)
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
