"""What the verify stages share that read a file back because this machine cannot run it."""

from typing import Any, NoReturn

from edgemake.errors import Problem, VerificationError


def fail(message: str) -> NoReturn:
    fix = "report this as a fault in edgemake, with the recipe"
    raise VerificationError(Problem(f"verification failed: {message}", fix))


def unrun_result(checks: list[str], not_checked: list[str]) -> dict[str, Any]:
    scores = "its quality: eval scores the same quantized weights on the CPU, in fp32"
    return {
        "ran_on": None,
        "checks": checks,
        "not_checked": [*not_checked, scores],
        "warnings": [],
        "figures": {},
    }
