"""What a program hands to its delegates and what it leaves on the CPU, and how verify says so."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.program import Tree


def delegation(forward: Tree, delegated: Mapping[str, int]) -> dict[str, Any]:
    """The manifest's report."""
    calls = [step["instr_args"] for chain in forward["chains"] for step in chain["instructions"]]
    on_cpu = Counter(forward["operators"][c["op_index"]]["name"] for c in calls if "op_index" in c)
    return {
        "delegate_calls": len(calls) - on_cpu.total(),
        "delegated": dict(sorted(delegated.items())),
        "on_cpu": dict(sorted(on_cpu.items())),
    }


def describe(runtime: Mapping[str, Any]) -> str:
    """A sentence on the manifest's `runtime` section."""
    report = runtime["delegation"]
    calls, inside = report["delegate_calls"], sum(report["delegated"].values())
    return (
        f"{' and '.join(runtime['backends'])} has all attention and every matrix that a scheme can "
        f"quantize: {inside} operations in {calls} call{'s' * (calls != 1)}; "
        f"{sum(report['on_cpu'].values())} others, such as lookups and masks, stay on the CPU"
    )


def fail(message: str) -> NoReturn:
    fix = "report this as a fault in edgemake, with the recipe"
    raise VerificationError(Problem(f"verification failed: {message}", fix))


def unrun_result(runtime: Mapping[str, Any], check: str, *not_checked: str) -> dict[str, Any]:
    """Of a verify stage that reads a file back because this machine cannot run it."""
    scores = "its quality: eval scores the same quantized weights on the CPU, in fp32"
    lists = {"checks": [describe(runtime), check], "not_checked": [*not_checked, scores]}
    return {"ran_on": None, **lists, "warnings": [], "figures": {}}
