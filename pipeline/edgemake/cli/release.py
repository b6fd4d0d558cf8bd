import click

from edgemake.cli.completion import complete_recipe
from edgemake.cli.output import print_problems, prints
from edgemake.commands.release.create import Released, release
from edgemake.commands.release.push import Pushed, push_releases, verify_releases
from edgemake.commands.release.registry import Listed, list_releases
from edgemake.evaluate.metrics import COMPARED
from edgemake.recipe.project import shown

Result = Released | Pushed | tuple[Listed, ...]
_LISTED_METRICS = ("size_mb", "exact_match", "kl", "perplexity", *(m.name for m in COMPARED))


def _show_pushed(pushed: Pushed) -> None:
    print_problems(pushed.problems)
    click.echo(f"the DVC remote has {', '.join(pushed.releases)} ({pushed.uploaded} objects sent)")
    if pushed.tags:
        click.echo(f"pushed {', '.join(pushed.tags)} to git")


def _show(result: Result) -> None:
    if isinstance(result, Pushed):
        _show_pushed(result)
    elif isinstance(result, Released):
        print_problems(result.problems)
        click.echo(f"tagged {result.commit[:12]} as {result.tag}; card: {shown(result.card)}")
        if result.pushed:
            _show_pushed(result.pushed)
        else:
            click.echo("to share the release, run `edgemake release --push`")
    elif not result:
        click.echo("no releases")
    else:
        width = max(len(f"{each.name}@{each.version}") for each in result)
        for each in result:
            parts = {
                n: m for n, m in each.metrics.items() if isinstance(m, dict) and "size_mb" in m
            }
            figures = [f"{target} {m['size_mb']:.4g} MB" for target, m in parts.items()] or [
                f"{n} {each.metrics[n]:.4g}" for n in _LISTED_METRICS if n in each.metrics
            ]
            title = f"{each.name}@{each.version}".ljust(width)
            click.echo("  ".join([title, each.date, each.commit[:12], *figures]))


@click.command()
@click.argument("name", required=False, shell_complete=complete_recipe)
@click.argument("version", required=False)
@click.option(
    "--push",
    is_flag=True,
    help="Push the files to the DVC remote, then the commit and the tag to git.",
)
@click.option(
    "--list",
    "listing",
    is_flag=True,
    help="List the releases. This is the default without VERSION.",
)
@click.option(
    "--verify",
    is_flag=True,
    help="Check the files in the DVC remote. With --push, also repair them.",
)
@click.option(
    "--allow-unrun",
    is_flag=True,
    help="Release a file that this machine could not run, such as a Core ML file on Linux.",
)
@click.option("--repo", metavar="URL", help="List the releases of another repository.")
@prints(_show)
def command(
    name: str | None,
    version: str | None,
    push: bool,
    listing: bool,
    verify: bool,
    allow_unrun: bool,
    repo: str | None,
) -> Result:
    """Give a built model a version, or list and push the releases.

    NAME is a recipe that `edgemake track` has put under DVC, and VERSION is a version such as
    1.0.0. Without VERSION, the command lists the releases, or pushes or verifies all of them.
    """
    if name and "@" in name and not version:
        raise click.UsageError(
            f"put a space between the name and the version: {name.replace('@', ' ')}"
        )
    if (listing or repo) and (version or push or verify):
        raise click.UsageError("--list and --repo cannot be used with VERSION, --push or --verify")
    if (version and verify) or (allow_unrun and not version):
        raise click.UsageError("give a VERSION with --allow-unrun, and no VERSION with --verify")
    if name and version:
        return release(name, version, push=push, allow_unrun=allow_unrun)
    if push:
        return push_releases(name, verify=verify)
    return verify_releases(name) if verify else list_releases(name, repo=repo)
