"""What a backend is. Importing one must import neither torch nor ExecuTorch."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from edgemake.engine.step import Input, Step
from edgemake.errors import Problem
from edgemake.linker.target import Target, Upstream


@dataclass(frozen=True)
class Steps:
    """A backend's share of the graph.

    Every file of `link` is published. Its result has "runtime": what the app must provide.
    It may have "verified": a "ran_on" that names the delegate, and more "checks" and "not_checked".
    `verify` raises VerificationError, or returns "ran_on" (None if the file could not be run
    here), "checks", "not_checked" and "warnings" (lists of sentences), and "figures". All but
    the figures, which may differ between CPUs, go into the manifest.
    """

    link: Step
    verify: Step
    runs_here: bool = True  # False: eval scores `tensors` on the CPU, and says so
    twin: Step | None = None  # the same weights, linked to return all logits, for fast scoring
    precision: float = 0.0  # relative error that the delegate's arithmetic may cause
    precision_fix: str | None = None  # for a larger one, if not another export.dtype
    tensors: Input | None = None  # the file's weights, if the backend has rounded them again


@dataclass(frozen=True)
class Estimate:
    file_bytes: int
    runtime_memory_bytes: int


@runtime_checkable
class Backend(Protocol):
    @property
    def file_name(self) -> str:
        """model.pte or model.bin."""
        ...

    def check(self, target: Target) -> list[Problem]:
        """Every reason why this target cannot be built, a missing extra included."""
        ...

    def estimate(self, target: Target) -> Estimate: ...

    def plan(self, target: Target, upstream: Upstream) -> Steps: ...
