"""What a program hands to its delegates, and what it leaves on the CPU."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from edgemake.errors import Problem, VerificationError
from edgemake.formats.pte.program import Tree

_HEAVY = {
    *(f"aten::{name}" for name in ("mm", "addmm", "bmm", "linear", "convolution", "_softmax")),
    "llama::custom_sdpa",
    "llama::sdpa_with_kv_cache",
}


def delegation(forward: Tree, delegated: Mapping[str, int]) -> dict[str, Any]:
    """The manifest's report. Fails if a matrix product or attention is not delegated."""
    calls = [step["instr_args"] for chain in forward["chains"] for step in chain["instructions"]]
    on_cpu = Counter(forward["operators"][c["op_index"]]["name"] for c in calls if "op_index" in c)
    if heavy := sorted(_HEAVY & set(on_cpu)):
        raise VerificationError(
            Problem(
                f"heavy operations fell back to the CPU: {', '.join(heavy)}",
                detail="The delegate does not take them at these shapes.",
                fix="use backend=xnnpack, or a smaller export.context_length",
                key="backend.name",
            )
        )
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
        f"{' and '.join(runtime['backends'])} has every linear layer and all attention: "
        f"{inside} operations in {calls} call{'s' * (calls != 1)}; "
        f"{sum(report['on_cpu'].values())} lookups, masks and copies stay on the CPU"
    )
