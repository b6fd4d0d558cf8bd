import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import prints
from edgemake.cli.run import generation_options, streaming
from edgemake.commands.run import Session
from edgemake.errors import InputError, Problem
from edgemake.runtime.native import do_without_torch
from edgemake.runtime.session import ContextFullError, Generated
from edgemake.text import printable
from edgemake.tokenizer.conversations import Message, conversation

_RESET, _TOOL = "/reset", "/tool"


@dataclass(frozen=True)
class Chatted:
    messages: list[Message]
    turns: list[Generated]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # Bytes that are not UTF-8 reach the session, which names them.
        lines = (line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer)
        yield from (line.rstrip("\r\n") for line in lines)
        return
    click.echo(f"[{_RESET} starts again; Ctrl-C stops an answer; Ctrl-D ends]", err=True)
    with suppress(click.Abort):
        while True:
            yield click.prompt(">", "", prompt_suffix=" ", show_default=False, err=True)


def _complain(problem: Problem) -> None:
    if not sys.stdin.isatty():
        raise InputError(problem) from None
    click.echo(problem, err=True)


def _answer(session: Session, pieces: Iterator[str]) -> list[Generated]:
    """On a terminal the conversation goes on after a full context, or an answer that is stopped."""
    write, done = streaming(), []
    try:
        for piece in pieces:
            write(piece)
        done = [session.last] if session.last else []
    except ContextFullError as error:
        message = f"the context is full: {error.problems[0].message}"
        fix = f"start again with {_RESET}, or build with a larger export.context_length"
        _complain(Problem(message, fix))
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    write("\n")
    if done and done[0].stop == "length":
        why = f"the context is full; {_RESET} starts again" if done[0].context_full else None
        click.echo(f"[{why or 'cut at --max-new-tokens'}]", err=True)
    for call in session.open_calls if done else ():
        name = printable(call["function"]["name"])
        click.echo(f"[calls {name}: give its result as {_TOOL} RESULT]", err=True)
    return done


@click.command("chat")
@click.argument("artifact")
@generation_options(max_new_tokens=512)
@prints(lambda done: None)
def command(artifact: str, system: str | None, messages: Path | None, **options: Any) -> Chatted:
    """Chat with a built model, in the terminal or through a pipe.

    ARTIFACT is the folder that a build wrote, its model file, or the name of its recipe. Each
    line is one turn. The line /reset starts a new conversation, and /tool RESULT answers the
    model's tool call.
    """
    start, turns, results = conversation(system, messages), [], list[str]()
    do_without_torch()
    options["template_args"] = {**start.arguments, **options["template_args"]}
    session = Session(artifact, **options)
    session.messages = opening = start.messages or session.messages
    # A mistake shows before any typing.
    session.prompt_ids([*opening, {"role": "user", "content": "?"}])
    for line in filter(str.strip, _lines()):
        word, _, rest = line.strip().partition(" ")
        if word == _TOOL and len(results := [*results, rest]) < len(session.open_calls):
            continue
        if line.strip() == _RESET:
            session.messages = opening
        elif word == _TOOL and session.open_calls:
            turns += _answer(session, session.reply(*results))
        elif results:
            message = (
                f"{len(session.open_calls)} tool calls need a result, and you gave {len(results)}"
            )
            _complain(Problem(message, f"give one {_TOOL} line for each call that the model makes"))
        else:
            turns += _answer(session, session.say(line))
        results = []
    return Chatted(session.messages, turns)
