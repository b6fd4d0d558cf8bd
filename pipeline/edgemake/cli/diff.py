import click

from edgemake.cli.output import prints, repo_option
from edgemake.commands.release.changes import Change
from edgemake.commands.release.diff import Diff, diff
from edgemake.evaluate.metrics import is_standard_error


def _ratio(change: Change) -> str:
    numbers = all(isinstance(value, int | float) for value in (change.before, change.after))
    return f" ({change.after / change.before - 1:+.1%})" if numbers and change.before else ""


def _show(result: Diff) -> None:
    verdict = "the same bytes" if result.same_bytes else "different bytes"
    click.echo(f"{result.before} -> {result.after}: {verdict}")
    for section in ("recipe", "inputs", "toolchain", "outputs", "size"):
        found = getattr(result, section)
        click.echo(f"{section}:" if found else f"{section}: same")
        for change in found:
            click.echo(f"  {change}{_ratio(change) if section == 'size' else ''}")
    figures = [change for change in result.metrics if not is_standard_error(change.key)]
    if not figures:
        click.echo("metrics: same")
    for title, tie in (("metrics:", False), ("metrics that are the same within the error:", True)):
        if found := [change for change in figures if change.within_error == tie]:
            click.echo(title)
        for change in found:
            click.echo(f"  {change}{'' if tie else _ratio(change)}")


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@repo_option
@prints(_show)
def command(before: str, after: str, repo: str | None) -> Diff:
    """Show how two models differ in their recipes, files and metrics.

    A and B are each a release, written as NAME@VERSION, or an artifact's folder.
    """
    return diff(before, after, repo=repo)
