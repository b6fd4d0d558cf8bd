"""lm-eval's model class `edgemake`. Importing this module registers it.

`python -m edgemake.evaluate.harness` is lm-eval's own command line, with the class registered.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval.models  # noqa: F401  (lm-eval lists its own classes only while it knows none)
import numpy as np
import torch
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from edgemake.errors import InputError, Problem
from edgemake.evaluate.subject import Subject, find_subject, tokenizer_files
from edgemake.interpreter.reference import ReferenceRunner
from edgemake.runtime.open import open_runner, running
from edgemake.runtime.runner import Runner
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

_ROWS_AT_ONCE = 128  # of logits
_NEW_TOKENS = 256  # lm-eval's usual limit, for a task that states none


class RunnerLM(TemplateLM):
    """Cuts and conditions texts as lm-eval's transformers model does, so the figures compare."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, subject: Subject, max_length: int | None = None
    ) -> None:
        super().__init__()
        self._runner, self._codec, self._subject = runner, tokenizer, subject
        self.max_length = min(max_length or runner.context_length, runner.context_length)
        self._held: list[int] = []  # the tokens in the runner's cache
        self._random = np.random.default_rng(0)

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._subject.eos_ids), 0)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._subject.bos_id is None else self._subject.bos_id

    @property
    def tokenizer_name(self) -> str:
        return str(self._subject.path).replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self._codec.chat(chat_history, True)
        return self._codec.chat(chat_history[:-1], True) + chat_history[-1]["content"]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids, bos_id = self._codec.encode(string), self._subject.bos_id
        wanted = add_special_tokens is not False and self._codec.adds_bos
        return [bos_id, *ids] if wanted and bos_id is not None and ids[:1] != [bos_id] else ids

    def _logits(self, tokens: list[int], rows: int) -> Iterator[torch.Tensor]:
        """The last `rows` rows, in blocks. What the text shares with the last is not fed again."""
        first, shared = len(tokens) - rows, 0
        while shared < min(first, len(self._held)) and self._held[shared] == tokens[shared]:
            shared += 1
        if shared < len(self._held) and isinstance(self._runner, ReferenceRunner):
            shared = 0  # its cache only grows
        self._held = []
        with running(self._subject.path):
            if shared < first:
                self._runner.feed(tokens[shared:first], shared)
        for start in range(first, len(tokens), _ROWS_AT_ONCE):
            with running(self._subject.path):
                block = self._runner.feed(tokens[start : start + _ROWS_AT_ONCE], start, every=True)
            yield torch.from_numpy(block)
        self._held = list(tokens)

    def _likelihood(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if len(continuation) > self.max_length:
            message = f"a task's answer has {len(continuation)} tokens, more than the context"
            raise InputError(Problem(message, "build with a larger export.context_length"))
        tokens = (context + continuation)[-self.max_length - 1 : -1]
        total, greedy, done = 0.0, True, 0
        for logits in self._logits(tokens, len(continuation)):
            targets = torch.tensor(continuation[done : done + len(logits)])
            total += float(logits.log_softmax(-1).gather(1, targets[:, None]).double().sum())
            greedy &= bool((logits.argmax(-1) == targets).all())
            done += len(logits)
        return total, greedy

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for key, context, continuation in tqdm(requests, disable=disable_tqdm or None):
            results.append(self._likelihood(context or [self.prefix_token_id], continuation))
            self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in tqdm(requests, disable=disable_tqdm or None):
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            pairs = map(utils.make_disjoint_window, windows)
            results.append(float(sum(self._likelihood(*pair)[0] for pair in pairs)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def _pick(self, logits: torch.Tensor, settings: dict[str, Any]) -> int:
        if not settings.get("do_sample"):
            return int(logits.argmax())
        shares, order = (logits / (settings.get("temperature") or 1.0)).softmax(-1).sort(0, True)
        shares = shares[: settings.get("top_k") or None].double()
        shares /= shares.sum()
        shares = shares[shares.cumsum(0) - shares < (settings.get("top_p") or 1.0)]
        return int(order[self._random.choice(len(shares), p=(shares / shares.sum()).numpy())])

    def _generate(self, context: str, stated: dict[str, Any]) -> str:
        settings = dict(normalize_gen_kwargs(stated, _NEW_TOKENS))
        known = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
        if unknown := sorted(settings.keys() - known):
            message = f"the task generates with {', '.join(unknown)}, which edgemake cannot"
            raise InputError(Problem(message, "remove that from the task's generation_kwargs"))
        stops, most = [stop for stop in settings["until"] if stop], settings["max_gen_toks"]
        if most >= self.max_length:
            message = f"the task generates {most} tokens, and the context is {self.max_length}"
            raise InputError(Problem(message, "build with a larger export.context_length"))
        prompt = self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id]
        new, text = list[int](), ""
        while len(new) < most and not any(stop in text for stop in stops):
            (logits,) = self._logits(prompt + new, 1)
            if (token := self._pick(logits[0], settings)) in self._subject.eos_ids:
                break
            new.append(token)
            text = self._codec.decode([i for i in new if i < self._codec.size])
        for stop in stops:
            text = text.partition(stop)[0]
        return text

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in tqdm(requests, disable=disable_tqdm or None):
            results.append(self._generate(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results


@register_model("edgemake")
class EdgemakeLM(RunnerLM):
    """`pretrained` is an artifact or a model file. A program takes one text at a time on its own
    backend, so lm-eval's `batch_size` and `device` change nothing.
    """

    def __init__(
        self,
        pretrained: str | Path,
        tokenizer: str | Path | None = None,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        subject = find_subject(pretrained)
        files = tokenizer_files(Path(tokenizer) if tokenizer else subject.path.parent)
        if not files:
            message = f"{tokenizer or subject.path.name} comes with no tokenizer"
            raise InputError(Problem(message, "add tokenizer=PATH to the model's arguments"))
        with running(subject.path):
            runner = open_runner(subject.path, subject.constants)
        super().__init__(runner, load_tokenizer(files), subject, max_length)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
