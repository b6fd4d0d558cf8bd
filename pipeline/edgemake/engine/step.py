"""What the engine runs: stages, the steps made from them, and what a running step is handed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from edgemake.errors import EdgemakeError

P = TypeVar("P")


@dataclass(frozen=True)
class Stage:
    """A kind of work.

    `run` is "module:function", imported only where the step runs. The function takes a `Job`,
    writes files into `job.out` and returns a JSON object. The key covers the source of that
    module and of every edgemake module that it imports, and the versions of the libraries
    that those import. `libraries` adds the ones that are used without an import of ours.

    `loads` names a module that the stage needs and that is slow to import. A spare worker imports
    it while earlier steps run, and stages that load the same module share that worker.
    """

    name: str
    run: str
    libraries: tuple[str, ...] = ()
    light: bool = False  # imports no torch, so it needs no worker process
    exclusive: bool = False  # measures speed, so nothing else may run beside it
    local: bool = False  # its output suits this machine's CPU alone, so it and its users stay here
    wide: bool = False  # outlasts the steps that start beside it, so it gets every core
    loads: str = ""


@dataclass(frozen=True)
class File:
    """A file outside the store. Only its digest (SHA-256, in hex) enters a key."""

    path: Path
    digest: str
    size: int


@dataclass(frozen=True, eq=False)
class Step:
    """A stage with its arguments.

    `params` is a frozen dataclass of plain values, tuples, dicts and other such dataclasses.
    An input is another step or a set of named files. `label`, `memory` (peak bytes, estimated)
    and `disk` (output bytes, estimated) are not in the key. Nor are the inputs named in
    `unkeyed`: another input must be a digest of all that the stage reads from those.
    """

    stage: Stage
    params: Any
    inputs: "Mapping[str, Input]" = field(default_factory=dict)
    label: str = ""
    memory: int = 0
    disk: int = 0
    unkeyed: tuple[str, ...] = ()


Input = Step | Mapping[str, File]


def after(first: Step, step: Step) -> Step:
    """`step`, which now starts only once `first` has passed. Its key stays."""
    return replace(step, inputs={**step.inputs, "after": first}, unkeyed=(*step.unkeyed, "after"))


@dataclass(frozen=True)
class Job(Generic[P]):
    """A step as its function sees it. Input files are read-only."""

    params: P
    files: Mapping[str, Mapping[str, Path]]  # input name -> file name -> path
    results: Mapping[str, Mapping[str, Any]]  # input name -> what that step returned
    out: Path
    progress: Callable[[int, int], None]  # done, total
    threads: int = 1  # this step's share of the cores; only calibration's bytes may depend on it


@dataclass(frozen=True)
class Output:
    """A finished step. `digest` covers its files and its result."""

    key: str
    digest: str
    files: Mapping[str, File]
    result: Mapping[str, Any]
    cached: bool
    seconds: float


@dataclass(frozen=True)
class Failure:
    """A step that gave no output. `step` is the one at fault: itself, or one that it needs."""

    error: EdgemakeError
    step: Step


@dataclass(frozen=True)
class Explanation:
    """What a build would do about a step. One that `waits` has inputs that are not built yet."""

    stage: str
    label: str
    status: Literal["cached", "run", "waits"]
    reasons: tuple[str, ...]


def title(step: Step) -> str:
    return f"{step.stage.name} {step.label}".strip()
