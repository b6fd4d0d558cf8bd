"""What a task works with: a loaded model, the user's request, and what the model made of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgemake.errors import refuse
from edgemake.evaluate.examples import Example
from edgemake.graph.spec import Floats
from edgemake.recipe.schema.evaluation import Eval
from edgemake.runtime.generate import Sampling
from edgemake.runtime.methods import Arrays, Methods
from edgemake.tokenizer.load import Tokenizer, load_tokenizer
from edgemake.tokenizer.whole import FILE_NAME, open_tokenizer

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

_TOGETHER = 128  # calls that share one reading of the weights
_TIMED_STEPS = 32


@dataclass(frozen=True)
class Setup:
    """All that a task knows of a model. `settings` is the manifest's `model`.

    The last three fields are those of the recipe's `eval`.
    """

    task: "Task"
    settings: Mapping[str, Any]
    context: int
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    match: str = Eval.match
    max_new_tokens: int | None = None
    tokens: int = Eval.tokens


@dataclass(frozen=True)
class Encoded:
    """A text as the inputs of `forward`: ids, attention mask and, for a pair, token types.

    `cut` says that the text was longer than the model's limit. `spans` has each token's
    characters, or None for a special token.
    """

    rows: Sequence[list[int]]
    cut: bool = False
    spans: Sequence[tuple[int, int] | None] = ()

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(self.rows[0])

    @property
    def inputs(self) -> Arrays:
        return [np.array([row], np.int64) for row in self.rows]


class LoadedModel:
    """A model to call. The same task drives the file in the runtime and its reference in PyTorch.

    `files` are named sets: "tokenizer", the "text" to measure on, and the source's "samples".
    """

    def __init__(
        self, setup: Setup, methods: Methods, files: Mapping[str, Mapping[str, Path]]
    ) -> None:
        self.setup, self.settings, self.methods, self.files = setup, setup.settings, methods, files

    def outputs(self, method: str, *inputs: NDArray[Any]) -> Arrays:
        return self.methods(method, [inputs])[0]

    def call(self, method: str, *inputs: NDArray[Any]) -> Floats:
        """The method's first output."""
        return self.outputs(method, *inputs)[0]

    def forward(self, calls: Iterable[Arrays]) -> Iterator[Floats]:
        """The first output of `forward` for each call, without its axis of one sample."""
        pending = iter(calls)
        while batch := [each for _, each in zip(range(_TOGETHER), pending, strict=False)]:
            yield from (outputs[0][0] for outputs in self.methods("forward", batch))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Of a model that writes."""
        return load_tokenizer(self.files["tokenizer"])

    @cached_property
    def _whole_tokenizer(self) -> Any:
        return open_tokenizer(self.files["tokenizer"][FILE_NAME], self.setup.context)

    def encode(self, text: str, second: str | None = None, *, role: str = "") -> Encoded:
        """A text or a pair, after the model's prompt for `role`, and cut at the model's limit."""
        prompt = self.setup.prompts.get(role, self.setup.prompts.get("", ""))
        texts = (prompt + text,) if second is None else (prompt + text, second)
        # JSON and the command line can hold half a surrogate pair.
        found = self._whole_tokenizer.encode(*(t.encode(errors="replace").decode() for t in texts))
        rows = [found.ids, found.attention_mask, *[found.type_ids] * (second is not None)]
        marked = zip(found.offsets, found.special_tokens_mask, strict=True)
        return Encoded(rows, bool(found.overflowing), [None if m else span for span, m in marked])


@dataclass(frozen=True)
class Request:
    """What `run` was given, by the names of its arguments. A task lists those that it takes."""

    prompt: str | None = None
    documents: Sequence[str] = ()
    role: str | None = None
    audio: Path | None = None
    images: Sequence[Path] = ()
    inputs: Any = None
    chat: bool = False
    system: str | None = None
    messages: Any = None
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    template_args: Mapping[str, Any] | None = None
    tokenizer: str | Path | None = None
    tools: Any = None
    on_text: Callable[[str], None] = lambda text: None

    @property
    def text(self) -> str:
        if self.prompt is None:
            raise refuse("there is no text to read", "give --prompt")
        return self.prompt

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.seed)


@dataclass(frozen=True)
class Attempt:
    """What a model made of an example. `values` are any numbers that the task's metrics need.

    An attempt that has a `text` is `right` or wrong, and is listed among the answers.
    """

    values: Any = None
    text: str | None = None
    right: bool = False
    cut: bool = False
    warnings: Sequence[str] = ()  # about the example's files


@dataclass(frozen=True)
class Attempts:
    """The file's attempts, and the float model's if that model is at hand.

    `are_users` says that the examples are the user's, and so that their wanted answers count.
    """

    examples: Sequence[Example]
    got: Sequence[Attempt]
    exact: Sequence[Attempt] | None
    are_users: bool

    @property
    def pairs(self) -> list[tuple[Attempt, Attempt]]:
        """Each of the file's attempts with the float model's, or nothing without that model."""
        return list(zip(self.got, self.exact, strict=True)) if self.exact else []


@dataclass(frozen=True)
class Started:
    """A model that has read an input of `read` rows or tokens.

    If it goes on to write, `logits` predict the token at `position`, and `feed` takes a token
    and its position to the next logits.
    """

    read: int
    logits: Any = None
    position: int = 0
    feed: Any = None

    def steps(self, context: int) -> Iterator[None]:
        """Writes a few likeliest tokens, for timing. It pauses after each."""
        logits, end = self.logits, min(self.position + _TIMED_STEPS, context)
        for position in range(self.position, end) if self.feed else ():
            logits = self.feed(int(logits.argmax()), position)
            yield
