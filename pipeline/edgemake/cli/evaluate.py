from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import print_problems, prints, short_path
from edgemake.commands.evaluate import Evaluated, evaluate
from edgemake.recipe.schema.evaluation import Eval


def _figure(value: Any, error: Any = None, unit: str = "") -> str:
    text = f"{value:.4g}" if isinstance(value, float) and value < 1e4 else f"{value:.0f}"
    return text + (f" ± {float(f'{error:.2g}'):g}" if error is not None else "") + unit


def _rows(done: Evaluated) -> Iterator[tuple[str, str]]:
    quality, speed = done.quality, done.speed
    yield "size", _figure(done.size_mb, unit=" MB")
    yield "perplexity", _figure(quality.perplexity, quality.perplexity_error)
    if quality.kl is not None:
        yield "float perplexity", _figure(quality.float_perplexity, quality.float_perplexity_error)
        yield "KL", _figure(quality.kl, quality.kl_error, " nats a token")
        yield "top-1 agreement", _figure(quality.top1, quality.top1_error)
    if speed and speed.load_seconds is not None:
        rate = " tokens a second"
        yield "load", _figure(speed.load_seconds, unit=" s")
        yield "prefill", _figure(speed.prefill_tokens_per_s, speed.prefill_tokens_per_s_error, rate)
        yield "decode", _figure(speed.decode_tokens_per_s, speed.decode_tokens_per_s_error, rate)
        yield "peak memory", _figure(speed.peak_memory_mb, unit=" MB")
    for task, figures in done.tasks.items():
        for name, value in figures.items():
            if not name.endswith("_error"):
                yield f"{task} {name}", _figure(value, figures.get(f"{name}_error"))
    yield "text", f"{done.text or 'the bundled one'}: {done.method}"
    yield "scored on", quality.scored_on
    if speed:
        yield "timed on" if speed.load_seconds is not None else "speed", speed.measured_on


def _show(done: Evaluated) -> None:
    print_problems(done.problems)
    click.echo(f"{short_path(done.model)} ({done.signature})")
    rows = list(_rows(done))
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        click.echo(f"  {name:{width}}  {value}")


@click.command("eval")
@click.argument("artifact")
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
def command(artifact: str, tasks: tuple[str, ...], **options: Any) -> Evaluated:
    """Measure the quality and speed of an artifact, or of any language model's .pte or .bin."""
    parts = ([each] if Path(each).exists() else each.split(",") for each in tasks)
    return evaluate(artifact, tasks=[n.strip() for p in parts for n in p if n.strip()], **options)
