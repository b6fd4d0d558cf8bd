"""The errors that readers of a checkpoint's files share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from edgemake.errors import InputError, Problem, refuse


def truncated(name: str, size: int, needed: int | None = None) -> InputError:
    lacks = f"needs at least {needed:,}" if needed else "its end is missing"
    return refuse(
        f"{name} is truncated: it has {size:,} bytes, and {lacks}",
        "download or copy it again, and check that the disk is not full",
    )


def damaged(name: str, cause: str) -> InputError:
    return refuse(f"{name} is damaged: {cause}", "download or save it again")


def some(names: Sequence[str], most: int = 4) -> str:
    """The first few of a list that may be long."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def first_lines(lines: Sequence[str], most: int = 10) -> str:
    """As `some`, with a line for each."""
    return "\n".join([*lines[:most], *[f"and {len(lines) - most} more"] * (len(lines) > most)])


@contextmanager
def reading() -> Iterator[None]:
    """Turn a file that cannot be read into an InputError."""
    try:
        yield
    except OSError as error:
        message = f"cannot read {error.filename or 'the checkpoint'}: {error.strerror}"
        raise refuse(message, "check that the file is there and may be read") from error


@contextmanager
def collect(problems: list[Problem]) -> Iterator[None]:
    """Note what the block raises and carry on, so that one run reports every problem."""
    try:
        with reading():
            yield
    except InputError as error:
        problems.extend(error.problems)
