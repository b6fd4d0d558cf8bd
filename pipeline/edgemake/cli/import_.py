"""`edgemake import`."""

import click

from edgemake.cli.output import print_problems, prints, short_path
from edgemake.commands.importer.importing import Imported, import_recipe


def _show(imported: Imported) -> None:
    print_problems((*imported.not_honoured, *imported.differences))
    if imported.written:
        click.echo(f"wrote {short_path(imported.path)}; next: edgemake check {imported.name}")
    else:
        click.echo(imported.text, nl=False)


@click.command("import")
@click.argument("arguments", nargs=-1, metavar="-- ARGS...")
@click.option("--name", help="The recipe's name. [default: the output's or the checkpoint's]")
@click.option("--force", is_flag=True, help="Replace a recipe of that name.")
@click.option("--dry-run", is_flag=True, help="Print the recipe, and write nothing.")
@prints(_show)
def command(arguments: tuple[str, ...], name: str | None, force: bool, dry_run: bool) -> Imported:
    """Turn an export_llama command line or an export_llm config into a recipe."""
    return import_recipe(arguments, name=name, force=force, dry_run=dry_run)
