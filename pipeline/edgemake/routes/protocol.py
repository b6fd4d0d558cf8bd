"""What a route gives the pipeline: a model that was read, then checked, then planned.

Reading, checking and planning import neither torch nor ExecuTorch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from edgemake.backends.protocol import Estimate
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Failure, File, Input, Output, Step
from edgemake.engine.store import Store
from edgemake.errors import Problem
from edgemake.evaluate.own_task import EvalInputs
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema import Recipe, Vocabulary
from edgemake.runtime.methods import Methods
from edgemake.sources import Fetched

Outputs = Mapping[Step, Output | Failure]
Done = Callable[[Step], Output]


def output_of(outputs: Outputs, step: Step) -> Output:
    """Raises the error of a step that failed."""
    output = outputs[step]
    if isinstance(output, Failure):
        raise output.error
    return output


class Opener(Protocol):
    """A frozen dataclass, so that a stage's key covers its fields and its module."""

    def open(self, files: Mapping[str, Path]) -> Methods: ...


@dataclass(frozen=True)
class Reference:
    """A model that a file is compared with. `exact` opens `files`, in about `memory` bytes.

    `rounded` also rounds the activations as the runtime does, if the runtime rounds any.
    """

    exact: Opener
    files: Input
    memory: int
    rounded: Opener | None = None
    title: str = "the same weights in PyTorch"
    tokenizer: Step | None = None  # its own, where the file's vocabulary is cut


@dataclass(frozen=True)
class AdapterPlan:
    file: str
    link: Step  # of all the files
    verify: Step | None
    evaluation: Step | None  # the full one, or else the loss probe


@dataclass(frozen=True, kw_only=True)
class Program:
    """The steps that end in a model file. All files of `link` and `tokenizer` are published.

    `link` returns "runtime", which says what the app must provide. `tokenizer` returns "file",
    "prompt" and "needs".
    """

    link: Step
    tokenizer: Step | None
    reference: Reference  # has the file's own weights
    constants: Mapping[str, Any]  # what the file's constant methods must return
    kernels: str  # equal for files that differ only in their weights' values, and so not in speed
    precision: float = 0.0  # relative error that the file's arithmetic may cause, beyond float32's
    precision_fix: str | None = None  # for a larger error, if not another export.dtype
    unrun: Step | None = None  # stands in for verify, if this machine cannot run the file
    checks: Mapping[str, Step] = field(default_factory=dict)  # verify-NAME, which verify waits for
    calibration: Step | None = None  # what follows from it may differ between CPUs
    costs: Step | None = None  # its result goes into metrics.json
    adapters: Mapping[str, AdapterPlan] = field(default_factory=dict)
    uncut_tokenizer: Step | None = None  # the source's, where `tokenizer` has only a part of it
    earlier: Outputs = field(default_factory=dict)  # ran during planning


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A source that has been read. Errors among `problems` are raised with the recipe's."""

    KEYS: ClassVar[tuple[str, ...]] = ()  # of a recipe, that apply on this route to any task

    fetched: Fetched
    store: Store
    task: str
    family: str
    problems: tuple[Problem, ...]
    samples: Mapping[str, File] = field(default_factory=dict)  # inputs that came with the source

    @property
    def paths(self) -> dict[str, Path]:
        return {name: file.path for name, file in self.fetched.files.items()}

    def refusals(self, recipe: Recipe) -> Iterable[Problem]:
        """What in the recipe rules out even calling `check`."""
        if recipe.export.vocabulary != Vocabulary():
            key = "export.vocabulary"
            yield Problem(f"{key} does not apply to a model without a family", "remove it", key=key)

    @abstractmethod
    def check(self, composed: Composed) -> "Checked":
        """Fills in the defaults. The result's `problems` may hold errors."""

    @abstractmethod
    def float_reference(self, context: int) -> Reference | None:
        """The model as it was trained, if the source has that."""

    def tokenizer_step(self, context: int) -> Step | None:
        """The step that ships the source's tokenizer, if its route can cut a vocabulary."""
        return None

    def judge(
        self, recipe: Recipe, run: str, subject: Any, inputs: Mapping[str, Input]
    ) -> Step | None:
        """A step that holds the float reference to transformers, unless the publisher's own code
        is that reference. `run` names a function that takes a `Judging` with this `subject`."""
        return None

    @abstractmethod
    def fits(self, settings: Mapping[str, Any], context: int) -> bool:
        """Whether a file with these `Checked.settings` could have been built from this model."""


@dataclass(frozen=True, kw_only=True)
class Checked(ABC):
    """A recipe with every default filled in. `texts` are the files that it names, by key."""

    composed: Composed
    model: Model
    problems: tuple[Problem, ...]
    summary: str  # of the model, for `check`
    has_tokenizer: bool
    file_name: str = "model.pte"
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)  # that go before a text, by role
    why_scheme: str | None = None  # where `quant: auto` chose it
    texts: Mapping[str, File] = field(default_factory=dict)
    wanted: EvalInputs = EvalInputs()

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The manifest's `model`: its sizes, and what its task needs, such as labels."""

    @property
    @abstractmethod
    def estimate(self) -> Estimate: ...

    def memory_bytes(self, file_bytes: int, runtime: Mapping[str, Any]) -> int:
        """To run the built file, whose link returned `runtime`."""
        return self.estimate.runtime_memory_bytes

    def resolved_recipe(self) -> dict[str, Any]:
        """The recipe with what the source settled, and no path of this machine."""
        recipe = self.composed.portable()
        if self.model.fetched.revision:
            recipe["source"]["revision"] = self.model.fetched.revision
        return recipe

    def trial(self) -> None:
        """What `edgemake check` tries beyond reading files. A build does it in its own stages."""
        return

    def before_planning(self) -> list[Step]:
        """The steps that `plan` must run first."""
        return []

    @abstractmethod
    def plan(self, engine: Engine | None) -> Program:
        """Without an engine, the result is an estimate that leaves `before_planning` out."""
