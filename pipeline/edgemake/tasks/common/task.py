"""What a task is. Importing one must import neither torch nor ExecuTorch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Step
from edgemake.errors import Problem, placed
from edgemake.evaluate.examples import Example
from edgemake.evaluate.metrics import LATENCY, MEMORY, PREFILL, SIZE, Metric, register
from edgemake.evaluate.own_task import EvalInputs
from edgemake.recipe.schema.evaluation import Eval
from edgemake.results import Result
from edgemake.routes.protocol import Checked, Program
from edgemake.tasks.common import artifact, examples, planning, usage
from edgemake.tasks.common.artifact import Artifact, EvalRequest, Report
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request, Started
from edgemake.tasks.common.planning import TaskSteps
from edgemake.tasks.common.prompting import Gated

if TYPE_CHECKING:
    from edgemake.verify.judge import Verdict


@dataclass(frozen=True)
class Task:
    """A kind of model: how a request becomes calls, and how the answers are measured.

    A subclass sets the first constants and writes `run`, `probe`, `read_examples`, `attempt` and
    `measure`. The same code then drives the file and its reference in PyTorch.
    """

    NAME: ClassVar[str]
    TITLE: ClassVar[str]  # in a sentence, such as "an embedding model"
    METRICS: ClassVar[tuple[Metric, ...]]  # the first compares a file with its float model
    OPTIONS: ClassVar[tuple[str, ...]]  # the arguments of `run` and `evaluate` that it takes
    # The recipe keys that apply, beside those that do to every task. None stands for all keys.
    KEYS: ClassVar[tuple[str, ...] | None] = ()
    HUB_TAG: ClassVar[str | None] = None  # a published release's pipeline_tag
    BUNDLED: ClassVar[Path | None] = None  # examples for a recipe that names none, in a folder
    USAGE: ClassVar[Path | None] = None  # a Jinja template of the app's code, for USAGE.md
    NEEDS: ClassVar[Mapping[str, str]] = {}  # what that code uses, and ExecuTorch's release of it
    BUILT_AS: ClassVar[str | None] = None  # the task whose models `task: NAME` gives to this one
    CONVERSES: ClassVar[bool] = False  # `run` is given the `Session`, in place of a loaded model

    # For a transformers checkpoint that has no family:
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ()  # how the names of its classes end
    TAKES: ClassVar[str] = "tensors"  # or "text", or "image"
    LABELLED: ClassVar[bool] = False  # its settings need "labels"
    PAIRS: ClassVar[bool] = False  # it takes two texts at once, and so their token types
    # The fields of the model's output, or () for all. With None, only a family builds the task.
    RETURNS: ClassVar[tuple[str, ...] | None] = None

    # For verify:
    PROBED: ClassVar[int] = 16  # of its own examples, on which every build states its loss
    PRECISION: ClassVar[float] = 1e-4  # relative error that float32 may cause
    SLACK: ClassVar[float] = 1.5  # how far chance may put the runtime's rounding over PyTorch's
    RULED_OUT: ClassVar[float] = float("-inf")  # an output below this only has to stay below it
    RUNNER_ENCODES: ClassVar[bool] = False  # the app's ids come from ExecuTorch's C++ tokenizer

    def __init_subclass__(cls) -> None:
        register(*vars(cls).get("METRICS", ()))

    def run(self, model: LoadedModel, request: Request) -> Result:
        raise NotImplementedError

    def probe(self, model: LoadedModel) -> None:
        """Calls the model on ordinary and extreme inputs. Verify repeats the calls on the file."""
        raise NotImplementedError

    def judge(self, model: LoadedModel, verdict: "Verdict") -> None:
        """Holds a family's float model, which `model` calls, to transformers."""
        verdict.not_checked.append(f"{self.TITLE} against transformers")

    def tokens_in(self, model: LoadedModel, done: Attempts) -> int | None:
        """How many tokens the attempts were compared on, if `measure` does not say."""
        return None

    def check_file(
        self, model: LoadedModel, path: Path, limit: float
    ) -> tuple[list[str], list[str]]:
        """Further checks of the file, which may be off by a relative `limit`. Raises
        VerificationError, or says in sentences what was checked, and what was not."""
        return [], []

    def workload(self, model: LoadedModel) -> Started:
        """Reads one ordinary input, which is what gets timed."""
        raise NotImplementedError

    def read_examples(self, path: Path, match: str) -> list[Example]:
        """Raises InputError with the bad lines."""
        raise NotImplementedError

    def check_example(self, model: LoadedModel, example: Example) -> str | None:
        """Raises InputError for what would stop `attempt`. The model cannot be called yet.

        It may return the wanted answer as the model spells it, such as a label for an id.
        """
        return None

    def own_examples(self, model: LoadedModel) -> list[Example]:
        """For a recipe that names none. They only compare a file with its float model."""
        return examples.bundled(self)

    def attempt(self, model: LoadedModel, example: Example) -> Attempt:
        """The example's `media` are the paths of its files."""
        raise NotImplementedError

    def attempts(self, model: LoadedModel, given: Sequence[Example]) -> Iterator[Attempt]:
        for each in given:
            with placed(f"eval.examples:{each.line}", "eval.examples"):
                yield self.attempt(model, each)

    def measure(self, model: LoadedModel, done: Attempts) -> dict[str, float]:
        raise NotImplementedError

    def best(self, settings: Eval) -> Metric:
        """What a sweep chooses by, unless it is told."""
        return self.METRICS[0]

    def app_files(self, checked: Checked) -> dict[str, str]:
        """Texts that the app needs beside the model, by their files' names."""
        return {}

    def summary(self, checked: Checked) -> str:
        """For `check`."""
        return self.TITLE

    def gated(self, checked: Checked) -> Gated | None:
        """What all the examples of a model with a chat template share, which then ships."""
        return None

    def usage_facts(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Rows for the table of USAGE.md, and the values for the template."""
        return {}, {}

    # The pipeline calls the methods below. Few tasks need to replace them.

    def why_not_measured(self, metric: str, settings: Eval) -> tuple[str, str] | None:
        """Why no model of this task has the metric, and the fix."""
        if metric in (each.name for each in (*self.METRICS, SIZE, PREFILL, MEMORY, LATENCY)):
            return None
        names = ", ".join(each.name for each in self.METRICS)
        return f"{metric} is not measured on {self.TITLE}", f"use one of {names}"

    def check(self, checked: Checked) -> tuple[EvalInputs, list[Problem]]:
        """What the recipe asks to be measured on, and all that would stop that."""
        return examples.check_measuring(self, checked)

    def plan(self, checked: Checked, program: Program) -> TaskSteps:
        return planning.plan(self, checked, program)

    def timing(self, checked: Checked, program: Program, run: int) -> Step:
        """A step whose result has the fields of `Speed`. Each `run` measures anew."""
        return planning.timing(self, checked, program, run)

    def evaluate(self, found: Artifact, request: EvalRequest, engine: Engine) -> Report:
        return artifact.evaluate(self, found, request, engine)

    def usage(self, manifest: Mapping[str, Any]) -> Iterator[str]:
        """The sections of USAGE.md."""
        return usage.sections(self, manifest)
