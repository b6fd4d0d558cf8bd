"""An artifact that is loaded once, and then continues prompts or holds a conversation."""

import itertools
import time
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem
from edgemake.formats.manifest import find_artifact, of_file, read_manifest
from edgemake.results import Result
from edgemake.runtime.generate import Sampling, decode, rate
from edgemake.runtime.open import describe_runner, open_runner, running
from edgemake.runtime.runner import Runner
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import is_chat, read_chat

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Generated(Result):
    """`stop` is "eos" or "length", and `context_full` says that the context set that length.

    `prompt_ids` are all that the model had before it wrote. It had `cached_tokens` of them from
    the call before, and prefilled the rest. `runner` says what computed the text.
    """

    text: str
    prompt_tokens: int
    new_tokens: int
    stop: str
    decode_tokens_per_s: float | None
    runner: str
    prompt_ids: tuple[int, ...]
    cached_tokens: int
    context_full: bool

    def lines(self) -> Iterator[str]:
        """The text was printed as it came."""
        yield ""

    def remark(self) -> str:
        speed = f" at {self.decode_tokens_per_s:.0f} a second" if self.decode_tokens_per_s else ""
        full = "; the context is full" if self.context_full else ""
        return f"{self.new_tokens} tokens{speed}, by {self.runner}{full}"


class ContextFullError(InputError):
    """The prompt leaves no room for an answer."""


def check_sampling(sampling: Sampling, max_new_tokens: int) -> None:
    if max_new_tokens < 1 or not 0 <= sampling.temperature <= 1:
        message = f"cannot generate {max_new_tokens} tokens at {sampling.temperature}"
        raise InputError(
            Problem(message, "ask for at least one token, at a temperature from 0 to 1")
        )
    if not 0 < sampling.top_p <= 1:
        raise InputError(Problem(f"top-p is {sampling.top_p}", "give a share above 0, up to 1"))
    if sampling.top_p < 1 and not sampling.temperature:
        message = "top-p has no effect at temperature 0, which is greedy"
        raise InputError(Problem(message, "give a temperature too, such as 0.7"))
    if (sampling.seed or 0) < 0:
        raise InputError(Problem(f"the seed is {sampling.seed}", "give one from 0 up"))


def conversation(
    system: str | None, messages: Sequence[Message] | str | Path | None
) -> list[Message]:
    """`messages`, or those in the file that it names, after the system prompt."""
    found: list[Message] = [
        *(read_chat(Path(messages)) if isinstance(messages, str | Path) else messages or ())
    ]
    if system is None:
        return found
    if is_chat(found) and found[0]["role"] == "system":
        raise InputError(
            Problem("the messages have a system prompt already", "remove one of the two")
        )
    return [{"role": "system", "content": system}, *found]


class Conversation:
    """Keeps the model's cache from call to call, and prefills only what a prompt adds to it.

    `say` and `stream` yield text in whole characters. When they end, `last` describes the call.
    `messages` is the conversation so far, which the caller may change between calls.
    """

    def __init__(
        self,
        artifact: str | Path,
        *,
        system: str | None = None,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        tokenizer: str | Path | None = None,
    ) -> None:
        check_sampling(sampling := Sampling(temperature, top_p, seed), max_new_tokens)
        folder = find_artifact(artifact)
        described, named = read_manifest(folder), Path(artifact)
        if named.is_file():
            described = of_file(described, named.name) or described
        self._manifest = described
        if not (tokenizer or described["tokenizer_file"]):
            raise InputError(Problem(f"{folder} has no tokenizer", "give one with --tokenizer"))
        self._model = folder / described["model_file"]
        tokenizer_path = Path(tokenizer or folder / described["tokenizer_file"])
        for path in (self._model, tokenizer_path):
            if not path.is_file():
                fix = "build or fetch it, or correct the path"
                raise InputError(Problem(f"{path} is not a file", fix))
        self.tokenizer = load_tokenizer(tokenizer_path)
        self.context_length: int = described["recipe"]["export"]["context_length"]
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        self.last: Generated | None = None
        self._limit, self._choose = max_new_tokens, sampling.chooser()
        self._arguments, self._now = template_args, datetime.now()
        self._runner: Runner | None = None
        self._held: list[int] = []

    def prompt_ids(self, prompt: str | Sequence[Message]) -> list[int]:
        """A plain text's ids, or a conversation's up to where the assistant answers."""
        if isinstance(prompt, str):
            if self._arguments:
                message = "template arguments have no effect on a plain prompt"
                raise InputError(Problem(message, "add --chat, or leave them out"))
            text = prompt
        elif not is_chat(list(prompt)) or prompt[-1]["role"] == "assistant":
            fix = "give each a role and content, and end with the user's"
            raise InputError(Problem("these messages leave the assistant nothing to answer", fix))
        else:
            text = self.tokenizer.chat(prompt, True, self._arguments, self._now)
        if text.encode(errors="replace").decode() != text:
            raise InputError(Problem("the prompt is not valid UTF-8", "write it in UTF-8"))
        if form := (self._manifest.get("prompt") or {}).get("unicode_form"):
            text = unicodedata.normalize(form, text)
        ids = self.tokenizer.encode(text)
        return self.tokenizer.opened(ids) if ids and isinstance(prompt, str) else ids

    def say(self, text: str) -> Iterator[str]:
        """The answer to the user's next turn. Both join `messages`, as far as the answer got."""
        asked, answer = [*self.messages, _message("user", text)], ""
        for piece in self.stream(asked):
            answer += piece
            self.messages = [*asked, _message("assistant", answer)]
            yield piece
        self.messages = [*asked, _message("assistant", answer)]

    def generate(self, prompt: str | Sequence[Message]) -> Generated:
        """`stream`, all at once."""
        for _ in self.stream(prompt):
            pass
        assert self.last
        return self.last

    def stream(self, prompt: str | Sequence[Message]) -> Iterator[str]:
        """Continues a text, or answers a conversation. It leaves `messages` as they are."""
        ids, eos_ids = self.prompt_ids(prompt), self._manifest["metadata"]["eos_ids"]
        room = self.context_length - len(ids)
        if not ids or room < 1:
            most = self.context_length - 1
            message = f"the prompt has {len(ids)} tokens, and this artifact takes 1 to {most}"
            fix = "change the prompt, or build with a larger export.context_length"
            raise (ContextFullError if ids else InputError)(Problem(message, fix))
        # The last token is always fed, for its logits.
        pairs = zip(self._held, ids[:-1], strict=False)
        cached = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        del self._held[cached:]
        with running(self._model):
            constants = self._manifest["runtime"].get("constants")
            runner = self._runner = self._runner or open_runner(self._model, constants)
            logits = runner.feed(ids[cached:], cached)[-1]
        tokens, seconds = decode(runner, logits, len(ids), self._choose), 0.0
        new: list[int] = []

        def written() -> Iterator[int]:
            nonlocal seconds
            while len(new) < min(self._limit, room):
                with running(self._model):
                    started = time.perf_counter()
                    new.append(next(tokens))
                    seconds += time.perf_counter() - started
                self._held = ids + new[:-1]
                if new[-1] in eos_ids:
                    return
                yield new[-1]

        text = ""
        for piece in self.tokenizer.stream(written(), continuing=isinstance(prompt, str)):
            text += piece
            yield piece
        ended = new[-1] in eos_ids
        self.last = Generated(
            text=text,
            prompt_tokens=len(ids),
            new_tokens=len(new),
            stop="eos" if ended else "length",
            decode_tokens_per_s=rate(len(new) - 1, seconds),
            runner=describe_runner(runner),
            prompt_ids=tuple(ids),
            cached_tokens=cached,
            context_full=not ended and len(new) == room,
        )


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
