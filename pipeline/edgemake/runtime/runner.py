"""The one way in which verify, run and eval drive a model, whatever file it is in."""

from collections.abc import Sequence
from typing import Protocol

from edgemake.graph.spec import Floats


class Runner(Protocol):
    @property
    def context_length(self) -> int: ...

    @property
    def rewinds(self) -> bool:
        """Whether its state can go back. If not, `feed` at an earlier position starts from 0."""
        ...

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        """Logits after `tokens`, which start at `position`: [1, vocab], or [len, vocab] if `every`.

        Any number of tokens may be given. Position 0 starts a new text; any other must follow
        tokens fed before.
        """
        ...
