import click

from edgemake.cli.output import prints, trust_code
from edgemake.commands.release.reproduce import Reproduced, reproduce


def _show(result: Reproduced) -> None:
    click.echo(f"reproduced {result.name}@{result.version}: the bytes match")
    for name, digest in result.files.items():
        click.echo(f"  {digest}  {name}")
    if result.kept:
        click.echo(f"calibrated, so taken from the release: {', '.join(result.kept)}")


@click.command()
@click.argument("release", metavar="NAME@VERSION")
@click.option("--repo", metavar="URL", help="The git repository; by default, the one here.")
@trust_code
@prints(_show)
def command(release: str, repo: str | None, trust_code: bool) -> Reproduced:
    """Rebuild a release from an empty cache, and compare the bytes."""
    return reproduce(release, repo=repo, trust_code=trust_code)
