from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import print_problems, prints, short_path
from edgemake.commands.evaluate import Evaluated, evaluate
from edgemake.commands.tasks import TaskEvaluated
from edgemake.evaluate.grading import MATCHES
from edgemake.evaluate.metrics import (
    AGREEMENT,
    ANSWER_KL,
    COMPARED,
    EXACT_MATCH,
    KL,
    MEMORY,
    PERPLEXITY,
    PREFILL,
    SIZE,
    SPEED,
    TOP1,
    Metric,
)
from edgemake.recipe.schema.evaluation import Eval

_MOST_WRONG = 10
_ROWS = (
    ("size", SIZE, " MB"),
    ("exact match", EXACT_MATCH, ""),
    ("agreement", AGREEMENT, ""),
    ("answer KL", ANSWER_KL, " nats a token"),
    *((metric.title.lower().replace("wer", "WER"), metric, "") for metric in COMPARED),
    ("perplexity", PERPLEXITY, ""),
    ("KL", KL, " nats a token"),
    ("top-1 agreement", TOP1, ""),
    ("load", Metric("load_seconds", "Load", 2), " s"),
    ("prefill", PREFILL, " tokens a second"),
    ("decode", SPEED, " tokens a second"),
    ("peak memory", MEMORY, " MB"),
)


def _rows(done: Evaluated) -> Iterator[tuple[str, str]]:
    quality, speed = done.quality, done.speed
    found = {"size_mb": done.size_mb, **vars(quality), **(vars(speed) if speed else {})}
    found = {name: value for name, value in found.items() if value is not None}
    for title, metric, unit in _ROWS:
        if metric.name in found:
            yield title, metric.beside_float(found) + unit
    for task, figures in done.tasks.items():
        both = {**figures, **{f"float_{k}": v for k, v in done.float_tasks.get(task, {}).items()}}
        for name, value in figures.items():
            if not name.endswith("_error"):
                text = Metric(name, name, 3).beside_float(both)
                yield f"{task} {name}", str(value) if name == "examples" else text
    if done.examples:
        yield "examples", f"{done.examples}: {quality.examples}, by {quality.match} match"
    yield "text", f"{done.text or 'the bundled one'}: {done.method}"
    yield "scored on", quality.scored_on
    if speed:
        yield "timed on" if speed.load_seconds is not None else "speed", speed.measured_on


def _show_wrong(done: Evaluated | TaskEvaluated) -> None:
    wrong = sorted((a for a in done.answers if not a.right), key=lambda a: not a.float_right)
    for each in wrong[:_MOST_WRONG]:
        lost = " (the float model is right)" * bool(each.float_right)
        click.echo(
            f"{done.examples}:{each.line}: {each.answer!r:.70}, not {each.wanted!r:.70}{lost}"
        )
    if len(wrong) > _MOST_WRONG:
        click.echo(f"and {len(wrong) - _MOST_WRONG} more wrong answers; --json has them all")


def _show_task(done: TaskEvaluated) -> None:
    found = {"size_mb": done.size_mb, **done.quality, **(vars(done.speed) if done.speed else {})}
    rows = [
        (t, m.beside_float(found) + unit) for t, m, unit in _ROWS if found.get(m.name) is not None
    ]
    if "examples" in found:
        rows.append(("examples", f"{done.examples or 'the bundled ones'}: {found['examples']}"))
    if "sentences" in found:
        rows.append(("text", f"{done.text or 'the bundled one'}: {found['sentences']} sentences"))
    rows += [("cut", f"{found['cut_texts']} texts, at the limit")] * bool(found["cut_texts"])
    click.echo(f"{short_path(done.model)} ({done.task})")
    for name, value in (*rows, ("scored on", found["scored_on"])):
        click.echo(f"  {name:15}  {value}")
    _show_wrong(done)


def _show(done: Evaluated | TaskEvaluated) -> None:
    print_problems(done.problems)
    if isinstance(done, TaskEvaluated):
        _show_task(done)
        return
    click.echo(f"{short_path(done.model)} ({done.signature})")
    rows = list(_rows(done))
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        click.echo(f"  {name:{width}}  {value}")
    _show_wrong(done)


@click.command("eval")
@click.argument("artifact")
@click.option("--examples", type=Path, metavar="FILE", help="JSONL of questions and answers.")
@click.option(
    "--match", type=click.Choice(list(MATCHES)), default=Eval.match, help="What is a right answer."
)
@click.option("--template/--no-template", default=True, help='Make each "prompt" a user\'s turn.')
@click.option("--max-new-tokens", type=int, metavar="N", help="The most tokens of an answer.")
@click.option("--text", type=Path, metavar="FILE", help="Plain text or JSONL. [default: bundled]")
@click.option("--tokens", default=Eval.tokens, show_default=True, help="How much of it to score.")
@click.option("--window", default=Eval.window, show_default=True, help="Tokens in each window.")
@click.option("--tokenizer", type=Path, metavar="PATH", help="A tokenizer's file or folder.")
@click.option("--reference", metavar="SOURCE", help="The float checkpoint, or its recipe, for KL.")
@click.option("--speed/--no-speed", default=True, help="Time the file. [default: speed]")
@click.option(
    "--tasks", multiple=True, metavar="A,B", help="lm-eval tasks: names, task files or folders."
)
@click.option("--limit", type=int, metavar="N", help="The most examples of each task.")
@prints(_show)
def command(artifact: str, tasks: tuple[str, ...], **options: Any) -> Evaluated | TaskEvaluated:
    """Measure the quality and speed of an artifact, or of any language model's .pte or .bin."""
    parts = ([each] if Path(each).exists() else each.split(",") for each in tasks)
    return evaluate(artifact, tasks=[n.strip() for p in parts for n in p if n.strip()], **options)
