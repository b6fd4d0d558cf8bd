from pathlib import Path
from typing import Any

import click

from edgemake.cli.completion import complete_override, complete_recipe
from edgemake.cli.output import prints, short_path
from edgemake.commands.sweep.results import Swept
from edgemake.commands.sweep.sweeping import sweep
from edgemake.commands.sweep.table import methods, tabulate, verdict
from edgemake.text import printable


def show(swept: Swept) -> None:
    table = tabulate(swept)
    rows = [table.titles, *([printable(cell.text) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, remark in rows:
        click.echo("  ".join([*map(str.rjust, cells, widths), remark]).rstrip())
    if swept.out is None:
        counts = ", ".join(f"{count} {stage}" for stage, count in swept.stages.items())
        click.echo(f"\nStages that may run: {counts or 'none'}")
        return
    click.echo("\n* is on the Pareto front of size, quality and speed. ± is one standard error.")
    if any(title.endswith("rank") for title in table.titles):
        click.echo("A rank with = is a tie: the difference is within the error.")
    for sentence in methods(swept):
        click.echo(printable(sentence))
    click.echo(f"\n{printable(verdict(swept))}")
    if swept.recipe_file:
        click.echo(f"Recipe: {short_path(swept.recipe_file)}")
    click.echo(f"Report: {short_path(swept.out / 'report.html')}")


@click.command("sweep")
@click.argument("recipe", required=False, shell_complete=complete_recipe)
@click.argument("overrides", nargs=-1, metavar="[KEY=A,B]...", shell_complete=complete_override)
@click.option("--out", type=Path, metavar="DIR", help="The output folder. [default: sweeps/NAME]")
@click.option(
    "--where",
    multiple=True,
    metavar="LIMIT",
    help="A limit that the chosen point must meet, such as 'size_mb<=100'. May be repeated.",
)
@click.option(
    "--best",
    metavar="METRIC",
    help="The metric to choose by. [default: the task's own, such as kl]",
)
@click.option("--save", metavar="NAME", help="Also write the chosen point as recipes/NAME.yaml.")
@click.option(
    "--device",
    metavar="ADDRESS",
    help="Time the points on this device: ssh://HOST or adb://SERIAL.",
)
@click.option(
    "--all",
    "build_all",
    is_flag=True,
    help="Also build the points that are sure to miss a --where limit on size.",
)
@click.option("--dry-run", is_flag=True, help="List the points; estimate the work and the disk.")
@prints(show)
def command(recipe: str | None, overrides: tuple[str, ...], **options: Any) -> Swept:
    """Build and compare every combination of some settings, and choose the best."""
    return sweep(recipe, overrides, **options)
