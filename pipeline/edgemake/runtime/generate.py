"""Text generation: through ExecuTorch's C++ runner, which the phone apps use, or any `Runner`."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.runtime.native import data_file, native_output, runtime_for, text_runner_module
from edgemake.runtime.runner import Runner


@dataclass(frozen=True)
class Completion:
    text: str
    prompt_tokens: int
    new_tokens: int
    decode_tokens_per_s: float | None


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens > 0 and seconds > 0 else None


class TextRunner:
    """The C++ runner. It raises RuntimeError, with what it printed as a note."""

    def __init__(self, model: Path, tokenizer: Path) -> None:
        runtime_for(model)
        with native_output():
            bindings = text_runner_module()
            self._config = bindings.GenerationConfig
            self._runner = bindings.TextLLMRunner(str(model), str(tokenizer), data_file(model))

    def generate(
        self, prompt: str, *, max_new_tokens: int, temperature: float = 0.0, bos: bool = False
    ) -> Completion:
        """The text includes the eos token and a newline, if one ended it."""
        config = self._config(
            echo=False, max_new_tokens=max_new_tokens, temperature=temperature, num_bos=int(bos)
        )
        reports: list[tuple[int, int, int]] = []

        def report(stats: Any) -> None:
            decoding = stats.inference_end_ms - stats.prompt_eval_end_ms
            reports.append((stats.num_prompt_tokens, stats.num_generated_tokens, decoding))

        # A token can end inside a character, which a Python callback could not take. So the text
        # is read from what the runner prints.
        with native_output(), native_output(streams=(1,)) as printed:
            self._runner.reset()
            self._runner.generate(prompt, config, None, report)
            text = printed().rpartition("\nPyTorchObserver ")[0]
        ((prompt_tokens, decoded, milliseconds),) = reports
        return Completion(text, prompt_tokens, decoded + 1, _rate(decoded, milliseconds / 1000))


def sample(
    runner: Runner,
    prompt: Sequence[int],
    eos_ids: Collection[int],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
) -> tuple[list[int], float | None]:
    """The new tokens, up to and with an eos id, and the decoding speed."""
    random, new = np.random.default_rng(), []
    logits, started = runner.feed(prompt, 0)[-1], time.perf_counter()
    while True:
        noise = temperature * random.gumbel(size=len(logits)) if temperature else 0
        new.append(int(np.argmax(logits + noise)))
        if new[-1] in eos_ids or len(new) == max_new_tokens:
            return new, _rate(len(new) - 1, time.perf_counter() - started)
        logits = runner.feed(new[-1:], len(prompt) + len(new) - 1)[-1]
