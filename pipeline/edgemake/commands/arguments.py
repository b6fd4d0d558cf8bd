"""Turns a wrong argument of the Python API into an InputError that names it."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from edgemake.errors import InputError, Problem, refuse

F = TypeVar("F", bound=Callable[..., Any])


def _mistyped(hints: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[Problem]:
    from pydantic import TypeAdapter, ValidationError

    for name, value in given.items():
        try:
            adapter: Any = TypeAdapter(list[hints[name]], config={"arbitrary_types_allowed": True})  # type: ignore[valid-type]
            adapter.validate_python([value], strict=True)
        except ValidationError:
            wanted = inspect.formatannotation(hints[name])
            yield Problem(f"{name} cannot be {value!r:.60}", f"give a value of type {wanted}")


def checking_arguments(function: F) -> F:
    """One text counts as a list of one. Types are looked at only once a call has failed, so a
    value that works, such as numpy's integer, is never refused."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*positional: Any, **named: Any) -> Any:
        try:
            call = signature.bind(*positional, **named)
        except TypeError as error:
            fix = f"its arguments are {', '.join(signature.parameters).removeprefix('self, ')}"
            raise refuse(f"{function.__qualname__}: {error}", fix) from None
        hints = typing.get_type_hints(function)
        given = {name: value for name, value in call.arguments.items() if name in hints}
        for name, value in given.items():
            if hints[name] == Sequence[str] and isinstance(value, str):
                call.arguments[name] = given[name] = [value]
        try:
            return function(*call.args, **call.kwargs)
        except (TypeError, AttributeError, ValueError) as error:
            if problems := list(_mistyped(hints, given)):
                raise InputError(*problems) from error
            raise

    return cast(F, checked)
