from pathlib import Path

import click

from edgemake.build import stages
from edgemake.cli.output import print_problems, prints, short_path


def show(built: stages.Built) -> None:
    print_problems(built.problems)
    if built.manifest is None or built.metrics is None:
        for report in built.stages:
            title = f"{report.stage} {report.label}"
            click.echo(f"{report.status:7} {title:32} {'; '.join(report.reasons)}".rstrip())
        return
    verified = built.manifest["verified"]
    facts = [f"{built.metrics['size_mb']:.1f} MB"]
    facts += [
        f"{name} {built.metrics[key]:.4g}"
        for key, name in (("kl", "KL"), ("perplexity", "perplexity"))
        if key in built.metrics
    ]
    if verified:
        facts.append(
            f"verified on {verified['ran_on']}" if verified["ran_on"] else "checked, but not run"
        )
    ran = sum(report.status == "ran" for report in built.stages)
    click.echo(f"{short_path(built.model)}: {', '.join(facts)}")
    click.echo(f"{ran} of {len(built.stages)} stages ran" if ran else "every stage was cached")
    if "scored_on" in built.metrics:
        click.echo(f"  scored on: {built.metrics['scored_on']}")
    for key in ("checks", "not_checked") if verified else ():
        for sentence in verified[key]:
            click.echo(f"  {'checked' if key == 'checks' else 'not checked'}: {sentence}")


@click.command("build")
@click.argument("recipe", required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--out", type=Path, metavar="DIR", help="The output folder. [default: artifacts/NAME]"
)
@click.option("--dry-run", is_flag=True, help="Say which stages would run, and why.")
@prints(show)
def command(
    recipe: str | None, overrides: tuple[str, ...], out: Path | None, dry_run: bool
) -> stages.Built:
    """Build a recipe, given by name or path, into a verified artifact."""
    return stages.build(recipe, overrides, out=out, dry_run=dry_run)
