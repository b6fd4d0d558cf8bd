"""Feeding a runner texts that begin alike, such as prompts with one system prompt."""

from collections.abc import Iterator, Sequence

from edgemake.graph.spec import Floats
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.runtime.runner import Runner

_ROWS_AT_ONCE = 128  # of logits


class PrefixCache:
    """What a text shares with the one before it is not fed again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._held: list[int] = []

    def _feed(self, tokens: Sequence[int], first: int, every: bool) -> Floats:
        """Logits for `tokens`, from position `first` if `every`, and else for the last."""
        shared = 0
        while shared < min(first, len(self._held)) and self._held[shared] == tokens[shared]:
            shared += 1
        if shared < len(self._held) and isinstance(self._runner, ReferenceRunner):
            shared = 0  # its cache only grows
        self._held = []  # a call that fails leaves the state unknown
        if every and shared < first:
            self._runner.feed(tokens[shared:first], shared)
            shared = first
        logits = self._runner.feed(tokens[shared:], shared, every=every)
        self._held = list(tokens)
        return logits

    def after(self, tokens: Sequence[int]) -> Floats:
        """The next token's logits, [1, vocab], by the calls that an app would make."""
        return self._feed(tokens, len(tokens) - 1, every=False)

    def last_rows(self, tokens: Sequence[int], rows: int) -> Iterator[Floats]:
        """The logits after each of the last `rows` tokens, in blocks."""
        for first in range(len(tokens) - rows, len(tokens), _ROWS_AT_ONCE):
            yield self._feed(tokens[: first + _ROWS_AT_ONCE], first, every=True)
