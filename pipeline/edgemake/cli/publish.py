from typing import Any

import click

from edgemake.cli.output import print_problems, prints, repo_option
from edgemake.commands.release.hub import Published, publish
from edgemake.engine.disk import format_size


def _show(result: Published) -> None:
    print_problems(result.problems)
    for name, size in result.files.items():
        click.echo(f"{format_size(size):>10}  {name}")
    done = f"is commit {result.commit[:12]} of" if result.commit else "would go to"
    click.echo(f"{result.name}@{result.version} {done} {result.repository}, tagged {result.tag}")


@click.command()
@click.argument("release", metavar="NAME@VERSION")
@click.argument("destination", metavar="hf://ORG/REPO[/FOLDER]")
@repo_option
@click.option(
    "--license",
    metavar="ID",
    help="The licence for the model card, such as apache-2.0. [default: the base model's]",
)
@click.option("--private", is_flag=True, help="Create the repository as a private one.")
@click.option("--dry-run", is_flag=True, help="List the files, and upload nothing.")
@prints(_show)
def command(release: str, destination: str, **options: Any) -> Published:
    """Upload a release to the Hugging Face hub, as one tagged commit."""
    return publish(release, destination, **options)
