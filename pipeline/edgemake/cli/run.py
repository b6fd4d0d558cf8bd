from pathlib import Path

import click

from edgemake.cli.output import prints
from edgemake.commands.run import Generated, run


def _show(done: Generated) -> None:
    click.echo(done.text)
    speed = f" at {done.decode_tokens_per_s:.0f} a second" if done.decode_tokens_per_s else ""
    click.echo(f"[{done.new_tokens} tokens{speed}, by {done.runner}]", err=True)


@click.command("run")
@click.argument("artifact")
@click.option("--prompt", required=True, help="The text to continue, or with --chat to answer.")
@click.option("--chat", is_flag=True, help="Wrap the prompt in the model's chat template.")
@click.option("--max-new-tokens", default=128, show_default=True)
@click.option("--temperature", default=0.0, show_default=True, help="0 to 1; 0 is greedy.")
@click.option("--tokenizer", type=Path, metavar="FILE", help="Instead of the artifact's own.")
@prints(_show)
def command(
    artifact: str,
    prompt: str,
    chat: bool,
    max_new_tokens: int,
    temperature: float,
    tokenizer: Path | None,
) -> Generated:
    """Generate text from an artifact: its folder, its model file or its recipe's name."""
    return run(
        artifact,
        prompt,
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        tokenizer=tokenizer,
    )
