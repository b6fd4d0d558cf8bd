"""`run`: give an artifact of any task an input."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, overload

from edgemake.build.plugins import opening
from edgemake.commands.arguments import checking_arguments
from edgemake.engine.store import Store
from edgemake.errors import Problem, raise_errors, refuse
from edgemake.formats.manifest import read_artifact
from edgemake.plugins.code import blaming
from edgemake.results import Result
from edgemake.runtime.open import running
from edgemake.runtime.session import Conversation, Prompt
from edgemake.tasks import task_in
from edgemake.tasks.common.artifact import Artifact
from edgemake.tasks.common.model import Request
from edgemake.tasks.common.task import Task
from edgemake.tokenizer.conversations import Tools, conversation, read_tools

_FLAGS = {
    "documents": "document",
    "images": "image",
    "template_args": "template-arg",
    "template": "no-template",
}
# The arguments of `run` that a session keeps. The others are those of one call.
_OF_SESSION = (
    *("system", "max_new_tokens", "temperature", "top_p", "seed"),
    *("template_args", "tokenizer", "tools"),
)


def refuse_options(task: Task, given: Iterable[str]) -> None:
    """`given` are the arguments that the caller set, by their names in Python."""
    flags = (_FLAGS.get(name, name.replace("_", "-")) for name in given if name not in task.OPTIONS)
    raise_errors(Problem(f"--{each} does not apply to {task.TITLE}", "remove it") for each in flags)


def _several(name: str, value: Any, *kinds: type) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if wrong := [each for each in values if not isinstance(each, kinds)]:
        wanted = "a text" if kinds == (str,) else "a file's path"
        raise refuse(f"{name} cannot be of type {type(wrong[0]).__name__}", f"give {wanted}")
    return values


class Session(Conversation):
    """An artifact of any task, loaded once. `run` gives it an input.

    A text model's session also holds a conversation, with `say`, `stream` and `generate`.
    `tools` are JSON schemas of functions, or a file of them. A chat has the system prompt, the
    tools and the template arguments that all of the artifact's gated examples shared, unless you
    give your own. `trust_code` lets a plugin's task run though the artifact was built elsewhere.
    """

    @checking_arguments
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
        tools: Tools | str | Path | None = None,
        trust_code: bool = False,
    ) -> None:
        self._path, described = read_artifact(artifact)
        with opening(described, self._path, Store(), trust_code):
            self._task = task_in(described)
        values = system, max_new_tokens, temperature, top_p, seed, template_args or None, tokenizer
        options: dict[str, Any] = dict(zip(_OF_SESSION, (*values, tools), strict=True))
        self._request = self._checked(Request(**options))
        sampling, arguments = self._request.sampling, dict(template_args or {})
        if max_new_tokens < 1:
            raise refuse(f"cannot generate {max_new_tokens} tokens", "ask for at least one token")
        self._system = (described.get("prompt") or {}).get("system") if system is None else system
        self._subject: Any = self
        if self._task.CONVERSES:
            if tools := tools or arguments.get("tools"):
                arguments["tools"] = read_tools(tools)
            super().__init__(self._path, described, tokenizer, sampling, max_new_tokens, arguments)
        else:
            self._subject = Artifact(self._path, described).load(self._task)
        self.messages = conversation(self._system, None).messages

    def _checked(self, request: Request) -> Request:
        changed = (f.name for f in fields(request) if _differs(getattr(request, f.name), f.default))
        refuse_options(self._task, (name for name in changed if name != "on_text"))
        return request

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Give the token ids of a text, or of a conversation up to where the assistant answers."""

        if not self._task.CONVERSES:
            message = f"{self._path.parent} is {self._task.TITLE}, not a text model"
            raise refuse(message, "use `edgemake run`, or the session's `run`")
        return super().prompt_ids(prompt)

    @overload
    def run(self, prompt: str | None = None, **inputs: Any) -> Result: ...
    @overload
    def run(self, prompt: list[str] | tuple[str, ...], **inputs: Any) -> list[Result]: ...
    def run(self, prompt: Any = None, **inputs: Any) -> Result | list[Result]:
        """Run the model. `inputs` are the same as for the function `run`.

        A list of prompts gives a list of results.
        """
        if unknown := inputs.keys() - ({each.name for each in fields(Request)} - {*_OF_SESSION}):
            raise refuse(f"run has no argument {min(unknown)}", "remove it, or give it to Session")
        if isinstance(prompt, list | tuple):
            return [self.run(each, **inputs) for each in _several("prompt", prompt, str)]
        request = replace(self._request, prompt=prompt, **inputs)
        _several("prompt", () if prompt is None else prompt, str)
        audio = _several("audio", () if request.audio is None else [request.audio], str, Path)
        request = replace(
            request,
            documents=_several("documents", request.documents, str),
            images=tuple(map(Path, _several("images", request.images, str, Path))),
            audio=Path(*audio) if audio else None,
        )
        request = self._checked(request)
        is_chat = request.chat or request.tools is not None or not self._task.CONVERSES
        if is_chat and request.messages is None:
            request = replace(request, system=self._system)
        # A conversation's text is printed while it runs.
        with nullcontext() if self._task.CONVERSES else running(self._path), blaming():
            return self._task.run(self._subject, request)


def _differs(value: Any, default: Any) -> bool:
    return value is not None if default is None else bool(value != default)


@overload
def run(artifact: str | Path, prompt: str | None = None, **options: Any) -> Result: ...
@overload
def run(
    artifact: str | Path, prompt: list[str] | tuple[str, ...], **options: Any
) -> list[Result]: ...
def run(artifact: str | Path, prompt: Any = None, **options: Any) -> Result | list[Result]:
    """Run an artifact on `prompt`, or on each of a list of prompts.

    The options are those of `Session`, and these inputs, each for the tasks that take it:

    - `chat`, `system`, `messages` or `tools` make the prompt the user's next turn, and `on_text`
      gets the text as it is written. The result is a `Generated`.
    - `role` names an embedding model's prompt, and gives `Embedded`.
    - `documents` are what a reranker scores, and give `Scored`.
    - `audio` is a file for a speech model, and gives a `Transcript`.
    - `images` are files for a model that takes pictures.
    - `inputs` is an .npz file, or its arrays by name, for a model of plain tensors.
    """
    kept = {name: options.pop(name) for name in (*_OF_SESSION, "trust_code") if name in options}
    done: Result | list[Result] = Session(artifact, **kept).run(prompt, **options)
    return done
