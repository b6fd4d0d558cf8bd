"""`run`: generate text from an artifact."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgemake.commands.tasks import find_task_artifact
from edgemake.errors import InputError, Problem
from edgemake.formats.manifest import find_artifact, read_manifest
from edgemake.runtime.generate import Sampling
from edgemake.runtime.session import Generated, Message, Session, check_sampling
from edgemake.tasks.common.protocol import Request
from edgemake.tokenizer.text import is_chat, read_chat

__all__ = ["Generated", "conversation", "run"]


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


def run(
    artifact: str | Path,
    prompt: str | None = None,
    *,
    chat: bool = False,
    system: str | None = None,
    messages: Sequence[Message] | str | Path | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    template_args: Mapping[str, Any] | None = None,
    tokenizer: str | Path | None = None,
    on_text: Callable[[str], None] = lambda text: None,
    documents: Sequence[str] = (),
    role: str | None = None,
    audio: str | Path | None = None,
    images: Sequence[str | Path] | str | Path = (),
) -> Any:
    """Continue `prompt`. With `chat`, `system` or `messages`, answer it as the user's next turn.

    `on_text` gets the text as it is written, and the result is a `Generated`. An embedding model
    gives `Embedded` instead, for a text of that `role`; a reranker `Scored`, for the `documents`;
    a speech model a `Transcript` of the file `audio`; one that looks `Described`, for `images`.
    """
    if found := find_task_artifact(artifact):
        found.refuse_options(
            chat=chat,
            system=system is not None,
            messages=messages is not None,
            max_new_tokens=max_new_tokens != 128,
            temperature=bool(temperature),
            top_p=top_p != 1,
            seed=seed is not None,
            template_arg=bool(template_args),
            tokenizer=tokenizer is not None,
            prompt=prompt is not None,
            document=bool(documents),
            role=role is not None,
            audio=audio is not None,
            image=bool(images),
        )
        texts = (documents,) if isinstance(documents, str) else tuple(documents)
        files = [images] if isinstance(images, str | Path) else [*images, *filter(None, [audio])]
        check_sampling(sampling := Sampling(temperature, top_p, seed), max_new_tokens)
        media, turns = tuple(map(Path, files)), conversation(system, messages)
        return found.run(Request(prompt, texts, role, media, turns, max_new_tokens, sampling))
    if audio is not None or images:
        read_manifest(find_artifact(artifact))  # one that is not there is the first thing to tell
        kind = "--image is for models of images" if images else "--audio is for speech models"
        message = f"{kind}, not {artifact}"
        raise InputError(Problem(message, "remove it, or name such an artifact"))
    if documents or role:
        message = f"--document and --role are for rerankers and embedding models, not {artifact}"
        raise InputError(Problem(message, "remove them, or name such an artifact"))
    if prompt is None and messages is None:
        raise InputError(
            Problem("there is nothing to generate from", "give --prompt or --messages")
        )
    asked = conversation(system, messages)
    asked += [] if prompt is None else [{"role": "user", "content": prompt}]
    plain = not chat and system is None and messages is None
    session = Session(
        artifact,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        template_args=template_args,
        tokenizer=tokenizer,
    )
    for piece in session.stream(prompt or "" if plain else asked):
        on_text(piece)
    assert session.last
    return session.last
