import click

from edgemake.cli.output import prints, repo_option, trust_code
from edgemake.commands.release.reproduce import Reproduced, reproduce


def _show(result: Reproduced) -> None:
    click.echo(f"reproduced {result.name}@{result.version}: the bytes match")
    for name, digest in result.files.items():
        click.echo(f"  {digest}  {name}")
    if result.kept:
        click.echo(
            f"taken from the release, as calibration differs between CPUs: {', '.join(result.kept)}"
        )


@click.command()
@click.argument("release", metavar="NAME@VERSION")
@repo_option
@trust_code
@prints(_show)
def command(release: str, repo: str | None, trust_code: bool) -> Reproduced:
    """Build a release again from an empty cache, and check that the bytes are the same."""
    return reproduce(release, repo=repo, trust_code=trust_code)
