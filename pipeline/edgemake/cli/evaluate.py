from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import print_problems, prints, short_path, trust_code
from edgemake.commands.evaluate import evaluate
from edgemake.evaluate.grading import MATCHES
from edgemake.recipe.schema.evaluation import Eval
from edgemake.tasks.common.artifact import Report

_MOST_WRONG = 10


def _show_wrong(done: Report) -> None:
    wrong = sorted((a for a in done.answers if not a.right), key=lambda a: not a.float_right)
    for each in wrong[:_MOST_WRONG]:
        lost = " (the float model is right)" * bool(each.float_right)
        click.echo(f"{done.examples}:{each.line}: {each.prompt!r:.70}")
        click.echo(f"  answered {each.answer!r:.70}, expected {each.wanted!r:.70}{lost}")
    if len(wrong) > _MOST_WRONG:
        click.echo(f"and {len(wrong) - _MOST_WRONG} more wrong answers; --json has them all")


def _show(done: Report) -> None:
    print_problems(done.problems)
    click.echo(f"{short_path(done.model)} ({done.kind})")
    rows = list(done.rows())
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        click.echo(f"  {name:{width}}  {value}")
    _show_wrong(done)


@click.command("eval")
@click.argument("artifact")
@click.option(
    "--examples", type=Path, metavar="FILE", help="Your own inputs, with the right answers."
)
@click.option(
    "--match",
    type=click.Choice(list(MATCHES)),
    default=Eval.match,
    help="How the model's answer must match the right answer. [default: exact]",
)
@click.option(
    "--template/--no-template",
    default=True,
    help="Whether to put an example's plain prompt through the chat template. [default: template]",
)
@click.option("--max-new-tokens", type=int, metavar="N", help="Cut each answer after N tokens.")
@click.option(
    "--text",
    type=Path,
    metavar="FILE",
    help="The text to score, as plain text or JSONL. [default: a bundled text]",
)
@click.option(
    "--tokens", default=Eval.tokens, show_default=True, help="How many tokens of the text to score."
)
@click.option(
    "--window",
    default=Eval.window,
    show_default=True,
    help="Score the text in separate windows of this many tokens.",
)
@click.option(
    "--tokenizer",
    type=Path,
    metavar="PATH",
    help="The tokenizer's file or folder, for a model that comes without one.",
)
@click.option(
    "--reference",
    metavar="SOURCE",
    help="The float checkpoint to compare with, or its recipe. [default: the artifact's source]",
)
@click.option("--speed/--no-speed", default=True, help="Whether to time the file. [default: speed]")
@click.option(
    "--device", metavar="ADDRESS", help="Time the file on this device: ssh://HOST or adb://SERIAL."
)
@click.option(
    "--tasks",
    multiple=True,
    metavar="A,B",
    help="Also run these lm-eval tasks, given as names, task files or folders.",
)
@click.option("--limit", type=int, metavar="N", help="Use at most N examples of each lm-eval task.")
@trust_code
@prints(_show)
def command(artifact: str, tasks: tuple[str, ...], **options: Any) -> Report:
    """Measure the quality and the speed of a built model.

    ARTIFACT is the folder that a build wrote, its model file, or the name of its recipe. It
    may also be a language model's .pte or .bin file that another tool made.
    """
    parts = ([each] if Path(each).exists() else each.split(",") for each in tasks)
    return evaluate(artifact, tasks=[n.strip() for p in parts for n in p if n.strip()], **options)
