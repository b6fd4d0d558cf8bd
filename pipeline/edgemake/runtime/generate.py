"""Text generation: through ExecuTorch's C++ runner, which the phone apps use, or any `Runner`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import refuse
from edgemake.graph.spec import Floats
from edgemake.runtime.native import data_file, native_output, runtime_for, text_runner_module
from edgemake.runtime.open import Runner


@dataclass(frozen=True)
class Completion:
    text: str
    prompt_tokens: int
    new_tokens: int


class TextRunner:
    """The C++ runner. It raises RuntimeError, with what it printed as a note."""

    def __init__(self, model: Path, tokenizer: Path) -> None:
        runtime_for(model)
        with native_output():
            bindings = text_runner_module()
            self._config = bindings.GenerationConfig
            self._runner = bindings.TextLLMRunner(str(model), str(tokenizer), data_file(model))

    def generate(self, prompt: str, *, max_new_tokens: int, bos: bool = False) -> Completion:
        """Greedily. The text is what the runner prints: without the tokens that are one byte of
        a longer character, and with the eos token and a newline, if one ended it."""
        config = self._config(
            echo=False, max_new_tokens=max_new_tokens, temperature=0.0, num_bos=int(bos)
        )
        counts: list[int] = []

        def report(stats: Any) -> None:
            counts.extend((stats.num_prompt_tokens, stats.num_generated_tokens + 1))

        # A token can end inside a character, which a Python callback could not take. So the text
        # is read from what the runner prints.
        with native_output(), native_output(streams=(1,)) as printed:
            self._runner.reset()
            self._runner.generate(prompt, config, None, report)
            text = printed().rpartition("\nPyTorchObserver ")[0]
        return Completion(text, *counts)


def multimodal_text(
    model: Path, tokenizer: Path, pieces: Sequence[str | Floats], max_new_tokens: int
) -> tuple[str, int]:
    """What the C++ multimodal runner prints after texts and pictures, and the tokens it read."""
    runtime_for(model)
    bindings, counts = text_runner_module(), list[int]()
    given = (
        each if isinstance(each, str) else bindings.Image(each.ravel().tolist(), *each.shape[:0:-1])
        for each in pieces
    )
    inputs = [*map(bindings.MultimodalInput, given)]
    config = bindings.GenerationConfig(echo=False, max_new_tokens=max_new_tokens, temperature=0.0)
    runner = bindings.MultimodalRunner(str(model), str(tokenizer), data_file(model))
    with native_output(streams=(1,)) as printed:
        runner.generate(inputs, config, None, lambda stats: counts.append(stats.num_prompt_tokens))
        return printed().rpartition("\nPyTorchObserver ")[0], counts[0]


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Else among the likeliest tokens that make up `top_p`."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= 1:
            raise refuse(f"the temperature is {self.temperature}", "give a temperature from 0 to 1")
        if not 0 < self.top_p <= 1:
            raise refuse(f"top-p is {self.top_p}", "give a probability above 0 and at most 1")
        if self.top_p < 1 and not self.temperature:
            message = "top-p has no effect at temperature 0, which always takes the likeliest token"
            raise refuse(message, "give a temperature too, such as 0.7")
        if (self.seed or 0) < 0:
            raise refuse(f"the seed is {self.seed}", "give a seed of 0 or more")

    def chooser(self) -> Callable[[Floats], int]:
        random = np.random.default_rng(self.seed)

        def choose(logits: Floats) -> int:
            if not self.temperature:
                return int(logits.argmax())
            odds = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
            # Tokens below this share cannot be among those that make up top_p.
            ids = np.flatnonzero(odds >= (1 - self.top_p) * odds.sum() / len(odds))
            ids = ids[np.argsort(-odds[ids], kind="stable")] if self.top_p < 1 else ids
            sums = odds[ids].cumsum()
            sums = sums[: sums.searchsorted(self.top_p * odds.sum()) + 1]
            return int(ids[sums.searchsorted(random.random() * sums[-1])])

        return choose


def decode(
    runner: Runner, logits: Floats, position: int, choose: Callable[[Floats], int]
) -> Iterator[int]:
    """The tokens from `position` on, where `logits` predict it. Each is fed only when the one
    after it is asked for."""
    for at in itertools.count(position):
        yield (token := choose(logits))
        logits = runner.feed([token], at)[-1]
