"""The kinds of value in a JSON config, read as people write them: "4" is 4."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


def as_number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_flag(value: Any) -> bool | None:
    words = {"true": True, "false": False, "1": True, "0": False}
    return words.get(str(value).strip().lower()) if isinstance(value, int | str) else None


def _whole(value: Any, least: int) -> int | None:
    number = as_number(value)
    return (
        int(number) if number is not None and number % 1 == 0 and least <= number < 2**31 else None
    )


def _positive(value: Any) -> float | None:
    number = as_number(value)
    return number if number is not None and 1e-30 < number < 1e30 else None


def _text(value: Any) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _list_of(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read_list(value: Any) -> tuple[Any, ...] | None:
        items = tuple(map(read, value if isinstance(value, list | tuple) else [value]))
        return None if None in items else items

    return read_list


@dataclass(frozen=True)
class Kind:
    wanted: str
    read: Callable[[Any], Any]  # None for a value that is not of this kind


COUNT = Kind("a whole number above 0", lambda value: _whole(value, 1))
INDEX = Kind("a whole number", lambda value: _whole(value, 0))
NUMBER = Kind("a number above 0", _positive)
FLAG = Kind("true or false", as_flag)
TEXT = Kind("text", _text)
IDS = Kind("a token id or a list of them", _list_of(INDEX.read))
NUMBERS = Kind("a list of numbers above 0", _list_of(_positive))
TEXTS = Kind("a list of names", _list_of(_text))
FLAGS = Kind("a list of 0 and 1", _list_of(as_flag))
AMOUNT = Kind("a number, 0 or more", lambda v: 0.0 if as_number(v) == 0 else _positive(v))
AMOUNTS = Kind("a list of numbers, 0 or more", _list_of(AMOUNT.read))


def one_of(words: Mapping[str, str]) -> Kind:
    """A word, or a class's path that ends in one, as what it stands for."""
    wanted = f"one of {', '.join(words)}, as edgemake does not implement others"
    return Kind(wanted, lambda value: words.get((_text(value) or "").rpartition(".")[2]))


def _labels(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, Mapping):
        by_id = {_whole(key, 0): label for key, label in value.items()}
        value = [by_id.get(at) for at in range(len(value))]
    named = isinstance(value, list | tuple) and all(isinstance(x, str | int) for x in value)
    return tuple(map(str, value)) if named else None


LABELS = Kind("a list of labels, or one for each id from 0", _labels)
