import click

from edgemake.build import stages
from edgemake.cli.completion import complete_override, complete_recipe
from edgemake.cli.output import print_problems, prints
from edgemake.engine.disk import format_size


def _show(report: stages.CheckReport) -> None:
    print_problems(report.problems)
    click.echo(f"{report.name} can be built\n  model   {report.summary}")
    if adapters := report.recipe["source"]["adapters"]:
        files = ", ".join(f"{name}.pte" for name in adapters)
        click.echo(f"  also    {files}, whose LoRA weights are not in the sizes below")
    for name, target in (report.targets or {"": report}).items():
        _show_target(f"{name}: " if name else "", target)


def _show_target(title: str, report: stages.CheckReport) -> None:
    recipe = report.recipe
    reads_text = "inputs" not in report.model or "input_ids" in str(report.model["inputs"])
    context = f", context {recipe['export']['context_length']}" * reads_text
    # Only lowering a traced model shows what its activations take.
    about = "at least" if "inputs" in report.model else "about"
    click.echo(
        f"  target  {title}{recipe['backend']['name']}, quant {recipe['quant']['scheme']}, "
        f"{recipe['export']['dtype']}{context}\n"
        f"  expect  a file of {format_size(report.file_bytes)}, and {about} "
        f"{format_size(report.runtime_memory_bytes)} of memory to run it"
    )
    if report.why_scheme:
        click.echo(f"  quant   auto chose {recipe['quant']['scheme']}: {report.why_scheme}")


@click.command("check")
@click.argument("recipe", required=False, shell_complete=complete_recipe)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=complete_override)
@prints(_show)
def command(recipe: str | None, overrides: tuple[str, ...]) -> stages.CheckReport:
    """Check a recipe without building it, and estimate the model's size and memory.

    RECIPE is a name from `edgemake list`, or the path of a YAML file. Each KEY=VALUE overrides one
    of its keys, as in quant=8da4w.
    """
    return stages.check(recipe, overrides)
