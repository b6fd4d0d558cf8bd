import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import print_problems, prints, trust_code
from edgemake.commands.run import run
from edgemake.results import Result
from edgemake.runtime.native import do_without_torch


def _template_args(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for key, equals, text in (item.partition("=") for item in given):
        if not equals:
            raise click.BadParameter(
                f"{key!r} has no value; write KEY=VALUE, such as enable_thinking=false"
            )
        try:
            found[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            found[key] = text
    return found


def generation_options(max_new_tokens: int) -> Callable[[Any], Any]:
    """What `run` and `chat` share."""
    options = [
        click.option(
            "--system",
            metavar="TEXT",
            help="The system prompt of a chat. [default: the one that the gated examples share]",
        ),
        click.option(
            "--messages", type=Path, metavar="FILE", help="The conversation so far, as JSON."
        ),
        click.option(
            "--tools", type=Path, metavar="FILE", help="Tools that the model may call, as JSON."
        ),
        click.option(
            "--template-arg",
            "template_args",
            multiple=True,
            metavar="KEY=VALUE",
            callback=_template_args,
            help="Set a variable of the chat template, such as enable_thinking=false. "
            "VALUE is JSON or text. May be repeated.",
        ),
        click.option(
            "--max-new-tokens",
            default=max_new_tokens,
            show_default=True,
            help="Stop after this many tokens.",
        ),
        click.option(
            "--temperature",
            default=0.0,
            show_default=True,
            help="How randomly to sample, from 0 to 1. At 0, the likeliest token is always taken.",
        ),
        click.option(
            "--top-p",
            default=1.0,
            help="Sample only the likeliest tokens that add up to this probability.",
        ),
        click.option("--seed", type=int, help="A seed, to make sampling repeatable."),
        click.option(
            "--tokenizer",
            type=Path,
            metavar="FILE",
            help="Use this tokenizer, not the artifact's own.",
        ),
        trust_code,
    ]

    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def streaming() -> Callable[[str], None]:
    """Prints text as it comes, unless stdout is for --json."""
    quiet = click.get_current_context().params["as_json"]
    return lambda text: None if quiet else click.echo(text, nl=False)


def _show(done: Result) -> None:
    print_problems(getattr(done, "problems", ()))
    click.echo("\n".join(done.lines()))
    if remark := done.remark():
        click.echo(f"[{remark}]", err=True)


@click.command("run")
@click.argument("artifact")
@click.option(
    "--prompt", help="The text to continue, answer, classify or embed, or the query for a reranker."
)
@click.option(
    "--document",
    "documents",
    multiple=True,
    help="A text for a reranker to score. May be repeated.",
)
@click.option(
    "--role",
    metavar="NAME",
    help="Which of an embedding model's prompts to put before the text, such as query.",
)
@click.option("--audio", type=Path, metavar="FILE", help="An audio file to transcribe.")
@click.option(
    "--image",
    "images",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="A picture to classify, embed or ask about.",
)
@click.option(
    "--inputs",
    type=Path,
    metavar="FILE",
    help="For a model of plain tensors: an .npz file with an array for each input.",
)
@click.option(
    "--chat", is_flag=True, help="Answer the prompt as a chat message, rather than continue it."
)
@generation_options(max_new_tokens=128)
@prints(_show)
def command(artifact: str, prompt: str | None, **options: Any) -> Any:
    """Run a built model on one input.

    ARTIFACT is the folder that a build wrote, its model file, or the name of its recipe.
    """
    do_without_torch()
    return run(artifact, prompt, on_text=streaming(), **options)
