"""DVC as a library: one way to open a repository, and its failures as edgemake's errors."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from edgemake.engine.digests import digest_file
from edgemake.engine.disk import replacing
from edgemake.errors import EdgemakeError, Problem
from edgemake.recipe.schema.source import without_secrets


def _causes(error: BaseException | None) -> str:
    lines: list[str] = []
    while error is not None and len(lines) < 3:
        line = without_secrets(str(error)).strip() or type(error).__name__
        if line not in lines:
            lines.append(line)
        error = error.__cause__
    return "\n".join(lines)


@contextmanager
def explained(message: str, fix: str, key: str | None = None) -> Iterator[None]:
    """Keep DVC off stdout, and turn whatever it or a remote's client raises into one error."""
    from dvc.ui import ui  # importing dvc also sets up the loggers that are silenced below

    loggers = [logging.getLogger(name) for name in ("dvc", "dvc_data", "dvc_objects")]
    levels = [logger.level for logger in loggers]
    spinners, was_quiet = ui.error_console, ui.error_console.quiet
    if not os.environ.get("EDGEMAKE_VERBOSE"):
        spinners.quiet = True
        for logger in loggers:
            logger.setLevel(logging.CRITICAL + 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except EdgemakeError:
        raise
    except Exception as error:
        raise EdgemakeError(Problem(message, fix, _causes(error), key)) from None
    finally:
        spinners.quiet = was_quiet
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def opened(folder: Path, message: str, fix: str, key: str | None = None) -> Iterator[Any]:
    """The DVC repository around `folder`. DVC reads targets from the current folder."""
    with explained(message, fix, key), chdir(folder):
        from dvc.repo import Repo

        with Repo() as repo:
            yield repo


def copy_checked(tree: Any, name: str, destination: Path, key: str) -> None:
    """Copy a file out of a DVCFileSystem. It appears whole, and only if its MD5 is right."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    expected = tree.info(name).get("md5")  # a file that git keeps has none
    with replacing(destination) as partial:
        tree.get_file(name, str(partial))
        if expected and digest_file(partial, "md5") != expected:
            message = f"{name.lstrip('/')} is damaged in its DVC remote"
            fix = f"delete object {expected} there, and push it again from a good copy"
            raise EdgemakeError(Problem(message, fix, key=key))
