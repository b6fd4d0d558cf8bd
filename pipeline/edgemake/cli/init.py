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
@click.option("--remote", metavar="URL", help="DVC's default remote: a folder, s3://BUCKET, ...")
@click.option("--repair", is_flag=True, help="Turn links to DVC's cache into copies.")
@prints(_show)
def command(folder: str, remote: str | None, repair: bool) -> Initialized:
    """Make a folder a project, with git, DVC, conf/ and recipes/. Nothing is overwritten."""
    return init(folder, remote=remote, repair=repair)
