"""What edgemake says when something is wrong, and the exit status that goes with it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

REPORT = "report this as a fault in edgemake, with the recipe"


@dataclass(frozen=True)
class Problem:
    """One error, warning or note.

    `key` is the recipe key at fault, and `where` is a file, or a file and a line.
    """

    message: str
    fix: str | None = None
    detail: str | None = None
    key: str | None = None
    where: str | None = None
    severity: Literal["error", "warning", "note"] = "error"

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message}"]
        if self.where:
            lines.append(f"  --> {self.where}")
        if self.detail:
            lines.extend(f"  {line}" for line in self.detail.splitlines())
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)


class EdgemakeError(Exception):
    """A failure with a known cause. It is printed without a traceback."""

    exit_status = 1

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InputError(EdgemakeError):
    """A bad recipe, argument or input file."""

    exit_status = 2


class VerificationError(EdgemakeError):
    """An artifact failed its verification or a gate."""

    exit_status = 3


def refuse(
    message: str, fix: str, detail: str | None = None, key: str | None = None, where: object = None
) -> InputError:
    """The error for one problem with the user's input."""
    return InputError(Problem(message, fix, detail, key, str(where) if where else None))


def fail(message: str, fix: str = REPORT, detail: str | None = None) -> NoReturn:
    raise VerificationError(Problem(f"verification failed: {message}", fix, detail))


@contextmanager
def placed(where: object = None, key: str | None = None) -> Iterator[None]:
    """Points the block's problems at a recipe key, and at a file or line if they name none."""
    try:
        yield
    except InputError as error:
        place = str(where) if where else None
        found = (replace(p, where=p.where or place, key=key or p.key) for p in error.problems)
        raise InputError(*found) from None


def install_extra(extra: str) -> str:
    """By path, since the name edgemake on the public index is not this project's."""
    return f"run `pip install '.[{extra}]'` in edgemake's clone"


def raise_errors(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Raise all of `problems` at once if any is an error; else return them."""
    found = tuple(problems)
    if any(problem.severity == "error" for problem in found):
        raise InputError(*found)
    return found
