"""lm-eval's model class `edgemake`. Importing this module registers it.

`python -m edgemake.evaluate.harness` is lm-eval's own command line, with the class registered.
"""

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

from edgemake.errors import refuse
from edgemake.evaluate.scoring import PrefixCache
from edgemake.evaluate.subject import Subject, find_subject, tokenizer_files
from edgemake.runtime.open import Runner, open_runner, running
from edgemake.tokenizer.load import Tokenizer, load_tokenizer

_NEW_TOKENS = 256  # lm-eval's usual limit, for a task that states none
_HONOURED = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
# Settings of transformers and vLLM: each one's value that turns it off, and those that change
# nothing with one beam, or without sampling.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "n", "best_of"), 1),
    **dict.fromkeys(("repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "min_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "use_beam_search", "ignore_eos"), 0),
}
_IDLE = {"length_penalty", "early_stopping", "diversity_penalty", "use_cache", "pad_token_id"}
_SAMPLING = {"min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "seed"}


def _check_generation(settings: dict[str, Any]) -> None:
    """Refuse the settings that would change the text, and that edgemake lacks."""
    passed = _HONOURED | _IDLE | (set() if settings.get("do_sample") else _SAMPLING)
    if lacking := [
        f"{name}: {value}"
        for name, value in settings.items()
        if name not in passed and value not in (None, _OFF.get(name))
    ]:
        message = f"the task generates with {', '.join(lacking)}, which edgemake does not support"
        raise refuse(message, "remove those settings from the task's generation_kwargs")


class RunnerLM(TemplateLM):
    """Cuts and conditions texts as lm-eval's transformers model does, so the figures compare."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, subject: Subject, max_length: int | None = None
    ) -> None:
        super().__init__()
        self._cache, self._codec, self._subject = PrefixCache(runner), tokenizer, subject
        self.max_length = min(max_length or runner.context_length, runner.context_length)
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

    def _likelihood(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if len(continuation) > self.max_length:
            message = f"a task's answer has {len(continuation)} tokens, more than the context"
            raise refuse(message, "build with a larger export.context_length")
        tokens = (context + continuation)[-self.max_length - 1 : -1]
        total, greedy, done = 0.0, True, 0
        with running(self._subject.path):
            for logits in map(torch.from_numpy, self._cache.last_rows(tokens, len(continuation))):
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
        shares = shares[: max(settings.get("top_k") or 0, 0) or None].double()  # -1 is all, too
        shares /= shares.sum()
        shares = shares[shares.cumsum(0) - shares < (settings.get("top_p") or 1.0)]
        return int(order[self._random.choice(len(shares), p=(shares / shares.sum()).numpy())])

    def _generate(self, context: str, stated: dict[str, Any]) -> str:
        settings = dict(normalize_gen_kwargs(stated, _NEW_TOKENS))
        _check_generation(settings)
        stops, most = [stop for stop in settings["until"] if stop], settings["max_gen_toks"]
        if most >= self.max_length:
            message = f"the task generates {most} tokens, and the context is {self.max_length}"
            raise refuse(message, "build with a larger export.context_length")
        prompt = self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id]
        new, text = list[int](), ""
        while len(new) < most and not any(stop in text for stop in stops):
            with running(self._subject.path):
                logits = torch.from_numpy(self._cache.after(prompt + new))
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
            raise refuse(message, "add tokenizer=PATH to the model's arguments")
        with running(subject.path):
            runner = open_runner(subject.path, subject.constants)
        super().__init__(runner, load_tokenizer(files), subject, max_length)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
