"""Results that print in a few lines, as a notebook shows them."""

import dataclasses
import reprlib
from collections.abc import Iterator
from typing import Any

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxdict, _SHORT.maxstring, _SHORT.maxother = 2, 6, 200, 120


def brief(value: Any) -> str:
    """A dataclass's repr, without the end of each long field."""
    shown = (field.name for field in dataclasses.fields(value) if field.repr)
    fields = (f"{name}={_SHORT.repr(getattr(value, name))}" for name in shown)
    return f"{type(value).__name__}({', '.join(fields)})"


class Brief:
    """The base of a dataclass whose repr is `brief`."""

    def __init_subclass__(cls) -> None:
        # `dataclass` keeps a repr only if the class itself has it.
        cls.__repr__ = brief  # type: ignore[method-assign]


class Result(Brief):
    """What `run` returns. A task's subclass is a frozen dataclass, whose fields `--json` prints."""

    def lines(self) -> Iterator[str]:
        """For a terminal."""
        raise NotImplementedError

    def remark(self) -> str | None:
        """For a terminal, beside the lines."""
        return "the text was cut at its limit" if getattr(self, "cut", False) else None
