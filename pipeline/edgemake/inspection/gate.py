"""`gates.runtime`: a recipe's promise that a runtime can load its artifact."""

from dataclasses import replace
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.inspection.codes import Failure
from edgemake.inspection.libraries import BACKEND_IDS
from edgemake.inspection.loading import missing_backend
from edgemake.inspection.profile_file import find_profile
from edgemake.inspection.verdict import judge

_KEY = "gates.runtime"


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
