"""What every command shares: the --json and --verbose flags, and how results and errors print."""

import dataclasses
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import click

from edgemake.errors import EdgemakeError, Problem, refuse
from edgemake.recipe.project import shown

R = TypeVar("R")
trust_code = click.option(
    "--trust-code",
    is_flag=True,
    help="Run the Python code, such as plugins, that came from another project.",
)
repo_option = click.option(
    "--repo", metavar="URL", help="The git repository that has the release. [default: this project]"
)


def plain_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def short_path(path: Path) -> Path:
    return Path(shown(path))


def print_problems(problems: Iterable[Problem]) -> None:
    for problem in problems:
        click.echo(str(problem), err=True)


def _fail(error: EdgemakeError, as_json: bool) -> None:
    print_problems(error.problems)
    if as_json:
        failure = {"exit_status": error.exit_status, "problems": error.problems}
        click.echo(json.dumps(failure, indent=2, default=plain_data))
    sys.exit(error.exit_status)


def _require_folder() -> None:
    """Python's own error for a deleted current folder names no path."""
    try:
        Path.cwd()
    except FileNotFoundError:
        fix = 'go to a folder that exists; if it was replaced, run cd "$PWD"'
        raise refuse("the current folder has been deleted", fix) from None


def prints(show: Callable[[R], None]) -> Callable[[Callable[..., R]], Callable[..., None]]:
    """Make a function that returns data into a command body: `show` prints it, or --json does.

    A result with an `exit_status` attribute sets the exit status.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @click.option("-v", "--verbose", is_flag=True, help="Show the libraries' own output.")
        @functools.wraps(function)
        def body(as_json: bool, verbose: bool, **arguments: Any) -> None:
            if verbose:
                os.environ["EDGEMAKE_VERBOSE"] = "1"
            elif not os.environ.get("EDGEMAKE_VERBOSE"):
                os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
                logging.captureWarnings(True)
                logging.disable(logging.WARNING)
            try:
                _require_folder()
                result = function(**arguments)
            except EdgemakeError as error:
                return _fail(error, as_json)
            except OSError as error:
                if verbose:
                    raise
                problem = Problem(
                    error.strerror or str(error),
                    where=error.filename and os.fsdecode(error.filename),
                    fix="check that path, its permissions and the free disk space, then try again",
                )
                return _fail(EdgemakeError(problem), as_json)
            if as_json:
                click.echo(json.dumps(result, indent=2, default=plain_data))
            else:
                show(result)
            sys.exit(getattr(result, "exit_status", 0))

        return body

    return decorate
