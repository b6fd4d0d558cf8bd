"""`edgemake cache`."""

import click

from edgemake.cli.output import prints
from edgemake.engine.cache import CacheReport, cache
from edgemake.engine.disk import format_size


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def _show(report: CacheReport) -> None:
    if report.removed_entries:
        verb = "would remove" if report.dry_run else "removed"
        size = format_size(report.removed_bytes)
        click.echo(f"{verb} {_entries(report.removed_entries)}, {size}, leaving:")
    elif any(map(click.get_current_context().params.get, ("trim_to", "older_than", "clear"))):
        click.echo("nothing to remove")
    click.echo(f"{report.root}: {_entries(report.entries)}, {format_size(report.bytes)}")
    for usage in report.stages:
        click.echo(f"  {usage.stage:<14}{usage.entries:>6}{format_size(usage.bytes):>12}")
    if report.in_use:
        click.echo(f"kept {_entries(report.in_use)} in use by a running build or a recent download")


@click.command("cache")
@click.option(
    "--trim-to",
    metavar="SIZE",
    help="Remove the least recently used entries until the cache fits this size, such as 10GB.",
)
@click.option(
    "--older-than",
    metavar="AGE",
    help="Remove the entries that were not used for this long, such as 30d or 12h.",
)
@click.option("--clear", is_flag=True, help="Remove every entry that is not in use.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@prints(_show)
def command(trim_to: str | None, older_than: str | None, clear: bool, dry_run: bool) -> CacheReport:
    """Show the size of the build cache, or remove entries from it."""
    return cache(trim_to=trim_to, older_than=older_than, clear=clear, dry_run=dry_run)
