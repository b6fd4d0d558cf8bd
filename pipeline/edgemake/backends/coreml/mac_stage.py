"""The verify stage on a Mac: the file is run, and Core ML is asked where each operation goes."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import coremltools as ct
from coremltools.models.compute_plan import MLComputePlan

from edgemake.backends.coreml.packages import packages
from edgemake.engine.step import Job
from edgemake.formats.pte.program import read_program
from edgemake.verify.logits import verify
from edgemake.verify.steps import Verification

_DEVICES = {
    "MLCPUComputeDevice": "CPU",
    "MLGPUComputeDevice": "GPU",
    "MLNeuralEngineComputeDevice": "Neural Engine",
}


def _plans(path: Path, units: str) -> Iterator[Any]:
    for package in packages(read_program(path)):
        compiled = ct.utils.compile_model(str(package))
        try:
            yield MLComputePlan.load_from_path(compiled, ct.ComputeUnit[units.upper()])
        finally:
            shutil.rmtree(compiled)


@dataclass(frozen=True)
class Placement:
    delegate: int
    name: str
    kind: str
    device: str


def placements(plans: Iterable[Any]) -> list[Placement]:
    """The device that each operation gets. Constants have none."""
    found = []
    for index, plan in enumerate(plans):
        for operation in plan.model_structure.program.functions["main"].block.operations:
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(operation):
                name = operation.outputs[0].name if operation.outputs else ""
                kind = operation.operator_name.rpartition(".")[2]
                device = _DEVICES[type(usage.preferred_compute_device).__name__]
                found.append(Placement(index, name, kind, device))
    return found


def report(placed: Sequence[Placement], units: str) -> tuple[list[str], list[str]]:
    """Sentences on what was observed, and warnings where that is not what was requested."""
    devices: dict[str, Counter[str]] = {}
    for placement in placed:
        devices.setdefault(placement.device, Counter())[placement.kind] += 1
    observed = [
        f"on this Mac, Core ML's compute plan gives the {device} "
        + ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        for device, kinds in sorted(devices.items())
    ]
    linears = devices.get("CPU", Counter())["linear"]
    if units == "cpu_only" or not linears:
        return observed, []
    return observed, [
        f"compute_units={units} was requested, but on this Mac Core ML runs {linears} linear "
        "layers on the CPU"
    ]


def run(job: Job[Verification]) -> dict[str, Any]:
    runtime, result = job.results["model"]["runtime"], verify(job)
    units = runtime["requested"]["compute_units"]
    placed = placements(_plans(job.files["model"]["model.pte"], units))
    observed, warnings = report(placed, units)
    return result | {
        "checks": [*result["checks"], *observed],
        "warnings": [*result["warnings"], *warnings],
        "compute_plan": [asdict(placement) for placement in placed],
    }
