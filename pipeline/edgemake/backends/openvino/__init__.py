"""Intel's OpenVINO, on the CPU."""

import platform
import re
from pathlib import Path

from edgemake.backends.baked import OPERATIONS, Delegate, link_steps
from edgemake.backends.protocol import Estimate, Steps
from edgemake.backends.support import Support
from edgemake.engine.step import Stage
from edgemake.errors import Problem
from edgemake.linker.target import Target, Upstream
from edgemake.recipe.schema.accelerators import OpenvinoOptions
from edgemake.runtime import vendor_libraries
from edgemake.verify.steps import verify_step

# Every call computes a whole chunk, and a CPU pays for each row of it.
SUPPORT = Support("openvino", ("8w", "4w", "none"), ("fp32",), (4, 8, None), 1, OPERATIONS)

_COMPILE = Stage(
    "compile", "edgemake.backends.openvino.compile_stage:run", ("openvino", "numpy"), local=True
)


def instruction_sets() -> tuple[str, ...]:
    """OpenVINO compiles for this kind of CPU alone, so a shared store must tell the kinds apart."""
    flags = re.findall(r"\b(?:sse4|avx|amx|sve)\w*", Path("/proc/cpuinfo").read_text())
    return (platform.machine(), *sorted(set(flags)))


class OpenvinoBackend:
    file_name = "model.pte"

    def check(self, target: Target) -> list[Problem]:
        return SUPPORT.check(target) + vendor_libraries.missing_extra("openvino")

    def estimate(self, target: Target) -> Estimate:
        return SUPPORT.estimate(target, cache_width=4, scale_width=2)

    def plan(self, target: Target, upstream: Upstream) -> Steps:
        target, delegate = SUPPORT.resolve(target), Delegate("OpenvinoBackend", "FLOAT")
        assert isinstance(target.options, OpenvinoOptions)
        inputs, cpu = {"tensors": upstream.tensors}, instruction_sets()
        link, twin = link_steps(target, target.options.shard_mb, _COMPILE, cpu, delegate, inputs)
        memory = 2 * self.estimate(target).runtime_memory_bytes
        return Steps(link, verify_step(target, upstream, link, memory=memory), twin=twin)


BACKEND = OpenvinoBackend()
