import click

from edgemake.cli.output import prints, repo_option
from edgemake.commands.release.get import Got, get
from edgemake.recipe.project import shown


def _show(result: Got) -> None:
    checked = f"{len(result.files)} files match their checksums"
    click.echo(f"{result.name}@{result.version} is in {shown(result.out)}; {checked}")


@click.command()
@click.argument("release", metavar="NAME@VERSION")
@repo_option
@click.option("--out", metavar="DIR", help="The output folder. [default: artifacts/NAME@VERSION]")
@click.option("--target", metavar="NAME", help="Fetch only this target's files.")
@prints(_show)
def command(release: str, repo: str | None, out: str | None, target: str | None) -> Got:
    """Download a release, and check its files against their checksums.

    VERSION may be `latest`.
    """
    return get(release, repo=repo, out=out, target=target)
