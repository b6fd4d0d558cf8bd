import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgemake.build.unchanged import LastBuild
from edgemake.cli.completion import complete_override, complete_recipe
from edgemake.cli.output import plain_data, print_problems, prints, short_path
from edgemake.engine.disk import format_size
from edgemake.errors import InputError, Problem
from edgemake.evaluate.metrics import KL, PERPLEXITY, of_own_task
from edgemake.observed import observing
from edgemake.recipe.yaml_file import dump_yaml

if TYPE_CHECKING:
    from edgemake.build.stages import Built
    from edgemake.commands.multirun import Multirun


def show(built: "Built") -> None:
    print_problems(built.problems)
    for name, target in built.targets.items():
        click.echo(f"target {name}:")
        _show_artifact(target)
    if not built.targets:
        _show_artifact(built)


def _show_artifact(built: "Built") -> None:
    if built.manifest is None or built.metrics is None:
        for report in built.stages:
            title = f"{report.stage} {report.label}"
            click.echo(f"{report.status:7} {title:32} {'; '.join(report.reasons)}".rstrip())
        return
    verified = built.manifest["verified"]
    facts = [
        f"{size:.1f} MB" if (size := built.metrics["size_mb"]) >= 0.05 else format_size(size * 1e6)
    ]
    titles = {each: each.name for each in of_own_task(built.metrics)}
    facts += [
        f"{title} {metric.text(built.metrics)}"
        for metric, title in (titles | {KL: "KL", PERPLEXITY: "perplexity"}).items()
        if metric.name in built.metrics
    ]
    if built.metrics.get("probe"):
        count = built.metrics.get("scored_tokens")
        size = f"{count} tokens" if count else f"{built.metrics['examples']} examples"
        facts[-1] += f" on a probe of {size}"
    elif "scored_tokens" in built.metrics:
        facts[-1] += f" on {built.metrics['scored_tokens']} tokens"
    if verified:
        facts.append(
            f"verified on {verified['ran_on']}" if verified["ran_on"] else "checked, but not run"
        )
    ran = sum(report.status == "ran" for report in built.stages)
    click.echo(f"{short_path(built.model)}: {', '.join(facts)}")
    for name, metrics in built.metrics.get("adapters", {}).items():
        own = built.manifest["adapters"][name]
        facts = [f"{built.manifest['outputs'][own['model_file']]['bytes'] / 1e6:.1f} MB more"]
        facts += [f"KL {KL.text(metrics)}"] if KL.name in metrics else []
        facts += ["verified"] if own["verified"] else []
        click.echo(f"{short_path(built.out / own['model_file'])}: {', '.join(facts)}")
    click.echo(f"{ran} of {len(built.stages)} stages ran" if ran else "every stage was cached")
    if "scored_on" in built.metrics:
        click.echo(f"  scored on: {built.metrics['scored_on']}")
    for key in ("checks", "not_checked") if verified else ():
        for sentence in verified[key]:
            click.echo(f"  {'checked' if key == 'checks' else 'not checked'}: {sentence}")


class _Replayed(dict[str, Any]):
    """An unchanged build's result as --json gives it, with what is `printed` on the two streams."""

    def __init__(self, result: dict[str, Any], *printed: str) -> None:
        super().__init__(result)
        self.printed = printed


def _all_cached(built: "Built") -> "Built":
    stages = tuple(replace(each, status="cached", seconds=0.0) for each in built.stages)
    targets = {name: _all_cached(each) for name, each in built.targets.items()}
    return replace(built, stages=stages, targets=targets)


def _build(recipe: str | None, overrides: tuple[str, ...], out: Path | None) -> "Built | _Replayed":
    last = LastBuild(recipe, overrides, out)
    if answer := last.recall():
        return _Replayed(*answer)
    from edgemake.build.publish import with_targets
    from edgemake.build.stages import build
    from edgemake.recipe.compose import compose

    with observing() as trace:
        composed, built = compose(recipe, overrides), build(recipe, overrides, out=out)
    with redirect_stdout(io.StringIO()) as said, redirect_stderr(io.StringIO()) as warned:
        show(again := _all_cached(built))
    answer = json.loads(json.dumps(again, default=plain_data)), said.getvalue(), warned.getvalue()
    files = [built.out / name for name in with_targets(built.targets)(built.out)]
    last.remember(trace, composed, files, answer)
    return built


def _show(result: "Built | Multirun | dict[str, Any]") -> None:
    if isinstance(result, _Replayed):
        click.echo(result.printed[1], nl=False, err=True)
        return click.echo(result.printed[0], nl=False)
    if isinstance(result, dict):
        return click.echo(dump_yaml(result), nl=False)
    from edgemake.build.stages import Built

    if isinstance(result, Built):
        return show(result)
    for number, job in enumerate(result.jobs):
        click.echo(f"#{number}: {job.label}{'' if job.built else ' failed'}")
        print_problems(job.problems)
        if job.built:
            show(job.built)
    return None


@click.command("build")
@click.argument("recipe", required=False, shell_complete=complete_recipe)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=complete_override)
@click.option(
    "--out", type=Path, metavar="DIR", help="The output folder. [default: artifacts/NAME]"
)
@click.option("--dry-run", is_flag=True, help="Say which stages would run, and why.")
@click.option(
    "-m",
    "--multirun",
    is_flag=True,
    help="Build every combination of KEY=A,B, each into a folder of multirun/NAME.",
)
@click.option("-c", "--cfg", type=click.Choice(["job"]), help="Print the composed recipe instead.")
@click.option("--resolve", is_flag=True, help="With --cfg, fill in each ${reference}.")
@prints(_show)
def command(
    recipe: str | None,
    overrides: tuple[str, ...],
    out: Path | None,
    dry_run: bool,
    multirun: bool,
    cfg: str | None,
    resolve: bool,
) -> "Built | Multirun | dict[str, Any]":
    """Build a recipe, given by name or path, into a verified artifact."""
    if resolve and not cfg:
        raise InputError(Problem("--resolve only changes what --cfg prints", "add --cfg job"))
    if cfg and multirun:
        raise InputError(Problem("--cfg prints one recipe", "remove -m, and give one value a key"))
    if cfg:
        from edgemake.recipe.compose import compose

        composed = compose(recipe, overrides)
        print_problems(composed.notes)
        return composed.job(resolve)
    if multirun:
        from edgemake.commands.multirun import multirun as build_each

        return build_each(recipe, overrides, out=out, dry_run=dry_run)
    if dry_run:
        from edgemake.build.stages import build

        return build(recipe, overrides, out=out, dry_run=True)
    return _build(recipe, overrides, out)
