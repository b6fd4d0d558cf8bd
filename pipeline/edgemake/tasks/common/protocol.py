"""What a task is. Importing one must import neither torch nor ExecuTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from numpy.typing import NDArray

from edgemake.errors import Problem
from edgemake.evaluate.examples import Example
from edgemake.evaluate.grading import Answer as Marked
from edgemake.evaluate.metrics import Metric
from edgemake.formats.faults import refuse
from edgemake.graph.spec import Floats
from edgemake.recipe.schema.evaluation import Eval
from edgemake.runtime.generate import Sampling
from edgemake.tasks.common.codec import Codec, Feed
from edgemake.tasks.common.corpus import Corpus
from edgemake.tokenizer.load import Tokenizer

READING_KEYS = ("export.dtype", "eval.text", "eval.tokens")
READING_OPTIONS = ("prompt", "document", "role", "text", "tokens")


@dataclass(frozen=True)
class Request:
    """What `run` was given. `turns` are those before the prompt."""

    prompt: str | None
    documents: tuple[str, ...] = ()
    role: str | None = None
    media: tuple[Path, ...] = ()
    turns: Sequence[Mapping[str, Any]] = ()
    max_new_tokens: int = 128
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def text(self) -> str:
        if self.prompt is None:
            raise refuse("there is no text to read", "give --prompt")
        return self.prompt


class Answer(Protocol):
    @property
    def cut(self) -> bool:
        """Whether some of the text was past a limit."""
        ...

    def lines(self) -> Iterator[str]:
        """For a terminal."""
        ...


class ModelTask(Protocol):
    """A frozen dataclass, so that a stage's key covers its module."""

    TITLE: ClassVar[str]  # in a sentence
    HUB_TAG: ClassVar[str]  # a published release's pipeline_tag
    SCHEME: ClassVar[str]  # unless the recipe names one
    METRICS: ClassVar[tuple[Metric, ...]]  # a sweep chooses by the first
    SLACK: ClassVar[float]  # how far chance may put the runtime's rounding over the reference's
    KEYS: ClassVar[tuple[str, ...]]  # of a recipe, beside those that apply to every task
    OPTIONS: ClassVar[tuple[str, ...]]  # of `run` and `eval`, likewise, by their names in Python


class ReadingTask(ModelTask, Protocol):
    """Its `forward` reads a whole text. Outputs have a row a feed."""

    def feeds(self, codec: Codec, request: Request) -> list[Feed]:
        """Raises InputError for a request that is not of this task."""
        ...

    def answer(self, feeds: Sequence[Feed], outputs: Floats, runner: str) -> Answer: ...

    def probes(self, codec: Codec) -> list[Feed]:
        """Ordinary inputs for verify, which adds the shortest, the longest and padded ones."""
        ...

    def samples(self, codec: Codec, corpus: Corpus) -> list[Feed]:
        """What `measure` needs the outputs of."""
        ...

    def measure(self, corpus: Corpus, got: Floats, exact: Floats | None) -> dict[str, float]:
        """`exact` are the float model's outputs, if it is at hand."""
        ...

    def usage(self, manifest: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        """What `forward` returns, and the values for the task's examples, by their names."""
        ...


Call = Callable[..., Floats]  # a method's name and its inputs, in a file or in PyTorch


@dataclass(frozen=True)
class Setup:
    """What a task that listens or looks knows of a model. Its manifest has all of it."""

    task: "MediaTask"
    preprocessing: Any
    context: int
    bos_id: int | None
    eos_ids: tuple[int, ...]
    match: str = Eval.match
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class Started:
    """A model that has `read` so many rows. `logits` predict the token at `position`."""

    logits: Floats
    position: int
    read: int
    feed: Callable[[int, int], Floats]  # a token and its position, to the next logits


@dataclass(frozen=True)
class Attempt:
    """What a model wrote for an example. `rows` are log-probabilities along the wanted answer."""

    text: str
    cut: bool
    rows: NDArray[Any] | None = None
    problems: tuple[Problem, ...] = ()  # warnings about the example's files


@runtime_checkable
class MediaTask(ModelTask, Protocol):
    """It writes a text about a clip or about pictures, through the methods of one of ExecuTorch's
    runners. The same code drives the file and the graph."""

    SETTINGS: ClassVar[type]  # of a model's `preprocessing`

    def run(self, call: Call, setup: Setup, tokenizer: Tokenizer, request: Request) -> Answer: ...

    def probe(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> Started:
        """Reads an ordinary input of the task's own."""
        ...

    def exercise(self, call: Call, setup: Setup, tokenizer: Tokenizer) -> None:
        """Makes the calls that verify repeats on the file: a probe's, then a second text's."""
        ...

    def on_runner(
        self, call: Call, setup: Setup, model: Path, tokenizer: Path
    ) -> tuple[list[str], list[str]]:
        """Holds the file to what the wheel has of its runner. Says what was checked, and not."""
        ...

    def read_examples(self, path: Path, match: str) -> list[Example]: ...

    def own_examples(self) -> Path:
        """The bundled ones, which only compare a file with its float model."""
        ...

    def check_example(
        self, setup: Setup, tokenizer: Callable[[], Tokenizer], example: Example, media: list[Path]
    ) -> None:
        """Raises InputError for what would stop `attempt`. It reads only the files' headers."""
        ...

    def attempt(
        self, call: Call, setup: Setup, tokenizer: Tokenizer, example: Example, media: list[Path]
    ) -> Attempt: ...

    def is_right(self, setup: Setup, text: str, wanted: str) -> bool: ...

    def measure(self, setup: Setup, marked: Sequence[Marked], is_own: bool) -> dict[str, float]:
        """Of the texts. `is_own` says that the examples are the bundled ones."""
        ...

    def usage(self, manifest: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Rows for the table of USAGE.md, and the values for the task's examples."""
        ...
