import click

from edgemake.cli.output import print_problems, prints
from edgemake.commands.release.project import Initialized, init


def _grouped(names: tuple[str, ...]) -> str:
    return ", ".join(dict.fromkeys("".join(name.partition("/")[:2]) for name in names))


def _show(result: Initialized) -> None:
    print_problems(result.problems)
    click.echo(f"{result.root} is an edgemake project")
    for title, names in (("added", result.created), ("left as it was", result.kept)):
        if names:
            click.echo(f"  {title}: {_grouped(names)}")
    click.echo("next: for each recipes/NAME.yaml, run `edgemake track NAME` and `dvc repro`")


@click.command()
@click.argument("folder", default=".")
@click.option(
    "--remote",
    metavar="URL",
    help="Where DVC stores the models' files, such as a folder or s3://BUCKET.",
)
@click.option("--repair", is_flag=True, help="Replace links to DVC's cache with copies.")
@prints(_show)
def command(folder: str, remote: str | None, repair: bool) -> Initialized:
    """Set up a folder as a project that can make releases.

    This adds git, DVC, conf/, recipes/ and edgemake.lock to FOLDER, which is the current folder by
    default. It overwrites nothing.
    """
    return init(folder, remote=remote, repair=repair)
