"""An artifact that is loaded once, and then continues prompts or holds a conversation."""

import itertools
import json
import time
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, Problem, refuse
from edgemake.results import Result
from edgemake.runtime.generate import Sampling, decode
from edgemake.runtime.open import Runner, describe_runner, open_runner, running
from edgemake.tokenizer.conversations import (
    LONGEST_EXAMPLE,
    Chat,
    Message,
    read_call,
    read_messages,
)
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.tool_calls import Call, Parser, Reply, call_parser, numbered

Prompt = str | Sequence[Message] | Chat


@dataclass(frozen=True)
class Generated(Result):
    """The text that a language model wrote.

    `stop` is "eos" or "length". `context_full` is true if the text stopped because the context was
    full. `prompt_ids` are all the ids that the model had read before it wrote, and the first
    `cached_tokens` of them were still in its cache from the call before. `runner` says what
    computed the text.

    `tool_calls` are the calls in the text, in transformers' form. It is None if there are no tools,
    or if the chat template writes calls in an unknown format.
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
    tool_calls: tuple[Call, ...] | None = None

    def lines(self) -> Iterator[str]:
        """The text was printed as it came."""
        yield ""

    def remark(self) -> str:
        speed = f" at {self.decode_tokens_per_s:.0f} a second" if self.decode_tokens_per_s else ""
        full = "; the context is full" if self.context_full else ""
        return f"{self.new_tokens} tokens{speed}, by {self.runner}{full}"


class ContextFullError(InputError):
    """The prompt leaves no room for an answer."""


class Conversation:
    """Keeps the model's cache from call to call, and prefills only what a prompt adds to it.

    `say`, `reply` and `stream` yield text in whole characters. When they end, `last` describes
    the call. One that is resumed after a later one has begun raises InputError. `messages` is the
    conversation so far, which the caller may change between calls.
    """

    def __init__(
        self,
        model: Path,
        manifest: Mapping[str, Any],
        tokenizer: str | Path | None,
        sampling: Sampling,
        max_new_tokens: int,
        arguments: Mapping[str, Any],
    ) -> None:
        if not (tokenizer or manifest["tokenizer_file"]):
            raise refuse(f"{model.parent} has no tokenizer", "name a tokenizer with --tokenizer")
        if not (path := Path(tokenizer or model.with_name(manifest["tokenizer_file"]))).is_file():
            raise refuse(
                f"there is no tokenizer at {path}", "build or fetch it, or correct the path"
            )
        self._model, self._manifest = model, manifest
        self.tokenizer = load_tokenizer(path)
        self.context_length: int = manifest["recipe"]["export"]["context_length"]
        self.messages: list[Message] = []
        self.last: Generated | None = None
        self._limit, self._choose = max_new_tokens, sampling.chooser()
        self._arguments, self._now = arguments, datetime.now()
        self._format = manifest.get("prompt") or {}
        # The gated examples' arguments belong to the artifact's own chat template.
        self._gated_arguments = {} if tokenizer else self._format.get("template_args", {})
        self._content = ""  # of the last reply, beside its tool calls
        self._streams = 0
        self._runner: Runner | None = None
        self._held: list[int] = []

    @cached_property
    def _parse(self) -> Parser | None:
        with suppress(InputError):  # then the text is all there is
            return call_parser(self.tokenizer)
        return None

    def _chat(self, prompt: Sequence[Message] | Chat) -> Chat:
        chat = prompt if isinstance(prompt, Chat) else Chat([*prompt])
        arguments = {**self._gated_arguments, **chat.arguments, **self._arguments}
        return Chat(read_messages(chat.messages), arguments)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """A plain text's ids, or a conversation's up to where the assistant answers."""
        if isinstance(prompt, str):
            if self._arguments:
                message = "tools and template arguments have no effect on a plain prompt"
                raise refuse(message, "add --chat, or leave them out")
            text = prompt
        elif (chat := self._chat(prompt)).messages[-1]["role"] == "assistant":
            fix = "end them with the user's turn, or with a tool's reply"
            raise refuse("these messages leave the assistant nothing to answer", fix)
        else:
            text = self.tokenizer.chat(chat.messages, True, chat.arguments, self._now)
        if len(text) > LONGEST_EXAMPLE:
            message = f"the prompt has over {LONGEST_EXAMPLE:,} characters"
            raise ContextFullError(Problem(message, "shorten it"))
        if text.encode(errors="replace").decode() != text:
            raise refuse("the prompt is not valid UTF-8", "write it in UTF-8")
        if form := self._format.get("unicode_form"):
            text = unicodedata.normalize(form, text)
        ids = self.tokenizer.encode(text)
        return self.tokenizer.opened(ids) if ids and isinstance(prompt, str) else ids

    def say(self, text: str) -> Iterator[str]:
        """Send the user's next turn, and yield the answer in pieces.

        The turn is added to `messages`, and so is as much of the answer as was written.
        """
        return self._answer([_message("user", text)])

    @property
    def open_calls(self) -> list[Call]:
        """The tool calls that `messages` end in."""
        return [*(self.messages[-1].get("tool_calls") or ())] if self.messages else []

    def reply(self, *results: Any) -> Iterator[str]:
        """Give the model a result for each of `open_calls`, and yield its answer in pieces.

        A result is a text, or any value that can be written as JSON.
        """
        calls = numbered([read_call(each) for each in self.open_calls])
        if not calls or len(results) != len(calls):
            message = (
                f"the number of results is {len(results)}, and of open tool calls {len(calls)}"
            )
            raise refuse(message, "give one reply to each call, in their order")
        heads = ({"name": each["function"]["name"], "tool_call_id": each["id"]} for each in calls)
        pairs = zip(heads, results, strict=True)
        return self._answer([{**_message("tool", _as_text(r)), **head} for head, r in pairs])

    def _answer(self, turns: Sequence[Message]) -> Iterator[str]:
        asked, answer = [*self.messages, *turns], ""
        for piece in self.stream(asked):
            answer += piece
            self.messages = [*asked, _message("assistant", answer)]
            yield piece
        assert self.last
        calls = {"tool_calls": [*self.last.tool_calls]} if self.last.tool_calls else {}
        self.messages = [*asked, {**_message("assistant", self._content), **calls}]

    def generate(self, prompt: Prompt) -> Generated:
        """Do the same as `stream`, but return the whole result at once."""
        for _ in self.stream(prompt):
            pass
        assert self.last
        return self.last

    def stream(self, prompt: Prompt) -> Iterator[str]:
        """Continue a text or answer a conversation, in pieces. This does not change `messages`."""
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
        self._streams = own = self._streams + 1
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
            if self._streams != own:
                message = "this stream is stale: its session has started another call since"
                raise refuse(message, "finish each stream first, or use two sessions")
        ended, reply = new[-1] in eos_ids, Reply(text, [])
        tools = None if isinstance(prompt, str) else self._chat(prompt).arguments.get("tools")
        if (parse := self._parse if tools else None) and ended:
            reply = parse(text, self.tokenizer.decode(ids), tools)
        self._content = reply.content
        self.last = Generated(
            text=text,
            prompt_tokens=len(ids),
            new_tokens=len(new),
            stop="eos" if ended else "length",
            decode_tokens_per_s=(len(new) - 1) / seconds if len(new) > 1 and seconds else None,
            runner=describe_runner(runner),
            prompt_ids=tuple(ids),
            cached_tokens=cached,
            context_full=not ended and len(new) == room,
            tool_calls=tuple(numbered(reply.calls)) if parse else None,
        )


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
