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
@click.option(
    "--name",
    help="The recipe's name. [default: the name of the exporter's output, or of the checkpoint]",
)
@click.option("--force", is_flag=True, help="Replace an existing recipe of the same name.")
@click.option("--dry-run", is_flag=True, help="Print the recipe, and write nothing.")
@prints(_show)
def command(arguments: tuple[str, ...], name: str | None, force: bool, dry_run: bool) -> Imported:
    """Write a recipe from the options of ExecuTorch's own exporter.

    ARGS are the arguments that you gave export_llama, or the path of a config for export_llm.
    """
    return import_recipe(arguments, name=name, force=force, dry_run=dry_run)
