import click

from edgemake.build.stages import Built
from edgemake.cli import build
from edgemake.cli.completion import complete_recipe
from edgemake.cli.output import print_problems, prints
from edgemake.commands.release.track import Tracked, build_tracked, track


def _show(result: Tracked | Built) -> None:
    if isinstance(result, Built):
        return build.show(result)
    print_problems(result.problems)
    for name in result.copied:
        click.echo(f"copied {name} into the project")
    for name in result.added:
        click.echo(f"added {name} to DVC")
    state = "written to" if result.changed else "up to date in"
    return click.echo(f"stage {result.stage} is {state} dvc.yaml; `dvc repro` builds it")


@click.command()
@click.argument("name", shell_complete=complete_recipe)
@click.option(
    "--build",
    "run",
    is_flag=True,
    help="Build the recipe as `dvc repro` does, which requires the versions in edgemake.lock.",
)
@prints(_show)
def command(name: str, run: bool) -> Tracked | Built:
    """Put a recipe under DVC, so that its model can be released.

    This adds a stage for the recipe NAME to dvc.yaml, and adds a local checkpoint to DVC. After
    that, `dvc repro` builds the model.
    """
    return build_tracked(name) if run else track(name)
