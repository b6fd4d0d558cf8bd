"""The `edgemake` command. Each subcommand is `command` in its own module, imported on demand."""

import atexit
import difflib
import gc
import importlib

import click

from edgemake import __version__

_MODULES = {
    "build": "build",
    "check": "check",
    "list": "list_",
    "run": "run",
    "chat": "chat",
    "eval": "evaluate",
    "inspect": "inspect",
    "explain": "explain",
    "sweep": "sweep",
    "import": "import_",
    "init": "init",
    "track": "track",
    "lock": "lock",
    "release": "release",
    "get": "get",
    "publish": "publish",
    "reproduce": "reproduce",
    "diff": "diff",
    "cache": "cache",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        # By default, collecting garbage takes a tenth of a short run, and more at its exit.
        gc.set_threshold(100_000, 20, 20)
        atexit.register(gc.freeze)
        command: click.Command = importlib.import_module(
            f"edgemake.cli.{_MODULES[cmd_name]}"
        ).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each command's whole first sentence, where click would cut it at the line's end."""
        commands = {name: self.get_command(ctx, name) for name in _MODULES}
        with formatter.section("Commands"):
            formatter.write_dl([(n, c.get_short_help_str(200)) for n, c in commands.items() if c])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and (near := difflib.get_close_matches(args[0], _MODULES, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="edgemake")
def main() -> None:
    """Build, verify and release on-device models from YAML recipes."""
