"""What a task is. Importing one must import neither torch nor ExecuTorch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from edgemake.evaluate.metrics import Metric
from edgemake.graph.spec import Floats
from edgemake.tasks.common.codec import Codec, Feed
from edgemake.tasks.common.corpus import Corpus


@dataclass(frozen=True)
class Request:
    """What `run` was given."""

    prompt: str
    documents: tuple[str, ...] = ()
    role: str | None = None


class Answer(Protocol):
    @property
    def cut(self) -> bool:
        """Whether some of the input was past the model's limit."""
        ...

    def lines(self) -> Iterator[str]:
        """For a terminal."""
        ...


class ModelTask(Protocol):
    """A frozen dataclass, so that a stage's key covers its module. Outputs have a row a feed."""

    TITLE: ClassVar[str]  # in a sentence
    HUB_TAG: ClassVar[str]  # a published release's pipeline_tag
    SCHEME: ClassVar[str]  # unless the recipe names one
    METRICS: ClassVar[tuple[Metric, ...]]  # a sweep chooses by the first
    SLACK: ClassVar[float]  # how far chance may put the runtime's rounding over the reference's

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
