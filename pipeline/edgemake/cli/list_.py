import click

from edgemake.cli.output import prints, short_path
from edgemake.commands.listing import Listing, list_choices
from edgemake.recipe.project import bundled_folder, find_root


def _show(listing: Listing) -> None:
    page = click.HelpFormatter()
    bundled = bundled_folder() / "recipes" if find_root() != bundled_folder() else None
    with page.section("Recipes"):
        page.write_dl(
            (name, "bundled" if path.parent == bundled else str(short_path(path)))
            for name, path in listing.recipes.items()
        )
    with page.section("Groups"):
        page.write_dl((group, ", ".join(options)) for group, options in listing.groups.items())
    for title, names in (("Families", listing.families), ("Backends", listing.backends)):
        with page.section(title):
            page.write_text(", ".join(names))
    click.echo(page.getvalue(), nl=False)


@click.command("list")
@prints(_show)
def command() -> Listing:
    """List the recipes, groups, model families and backends."""
    return list_choices()
