import click

from edgemake.cli.completion import complete_recipe
from edgemake.cli.output import prints
from edgemake.commands.release.lock import Locked, lock, move_pins
from edgemake.recipe.project import shown


def _show(result: Locked) -> None:
    click.echo(f"{shown(result.path)} {'is updated' if result.changes else 'is up to date'}")
    for change in result.changes:
        click.echo(f"  {change}")


@click.command()
@click.option(
    "--source", is_flag=True, help="Instead, pin RECIPE's sources to their newest commits."
)
@click.argument(
    "words", nargs=-1, metavar="[RECIPE] [KEY=VALUE]...", shell_complete=complete_recipe
)
@prints(_show)
def command(source: bool, words: tuple[str, ...]) -> Locked:
    """Write the installed versions of edgemake and its libraries into edgemake.lock."""
    if source != bool(words):
        raise click.UsageError("give both --source and a RECIPE, or neither")
    return move_pins(words[0], words[1:]) if source else lock()
