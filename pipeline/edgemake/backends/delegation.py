"""What a program hands to its delegates and what it leaves on the CPU, and how verify says so."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgemake.formats.pte.program import Tree, read_program


def link_result(
    path: Path, runtime: Tree, delegated: Mapping[str, int], ran_on: str = "", *not_checked: str
) -> dict[str, Any]:
    """With where each operation runs, and what verify's result is to say of that."""
    forward = read_program(path).method()
    steps = [step["instr_args"] for chain in forward["chains"] for step in chain["instructions"]]
    on_cpu = Counter(forward["operators"][s["op_index"]]["name"] for s in steps if "op_index" in s)
    calls = len(steps) - on_cpu.total()
    places = {"delegated": delegated, "on_cpu": on_cpu}
    report = {"delegate_calls": calls} | {k: dict(sorted(v.items())) for k, v in places.items()}
    check = (
        f"{' and '.join(runtime['backends'])} has all attention and every matrix that a scheme can "
        f"quantize: {sum(delegated.values())} operations in {calls} call{'s' * (calls != 1)}; "
        f"{on_cpu.total()} others, such as lookups and masks, stay on the CPU"
    )
    verified = {"ran_on": ran_on, "checks": [check], "not_checked": not_checked}
    return {"runtime": runtime | {"delegation": report}, "verified": verified}


def unrun_result(check: str, *not_checked: str) -> dict[str, Any]:
    """Of a verify stage that reads a file back because this machine cannot run it."""
    scores = "its quality: eval scores the same quantized weights on the CPU, in fp32"
    lists = {"checks": [check], "not_checked": [*not_checked, scores]}
    return {"ran_on": None, **lists, "warnings": [], "figures": {}}
