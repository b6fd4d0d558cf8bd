"""The verify stage: the same run as for the CPU backends, with the delegation reported."""

from typing import Any

from edgemake.backends.delegation import describe
from edgemake.engine.step import Job
from edgemake.verify.run import verify
from edgemake.verify.steps import Verification


def run(job: Job[Verification]) -> dict[str, Any]:
    runtime, result = job.results["model"]["runtime"], verify(job)
    needs = runtime["openvino"]
    elsewhere = f"any other machine: the file needs this OpenVINO version and {needs['cpu']}"
    return result | {
        "ran_on": f"OpenVINO {needs['version']}, on the build machine's CPU",
        "checks": [describe(runtime), *result["checks"]],
        "not_checked": [*result["not_checked"], elsewhere],
    }
